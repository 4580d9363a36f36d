"""One campaign of the study, and the tables that its rows make."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import gpuemu
from benchmarks import studies
from benchmarks.rare_faults import faults
from benchmarks.rare_faults.faults import HALVES, Fault
from benchmarks.studies import Row, Task
from gpuemu_core.adapters.detect import detect_framework
from gpuemu_core.base.files import write_atomically

RUNS = ("default", "blind", "twin")
PAGE = studies.ROOT / "docs" / "rare-faults.md"
RESULTS = faults.HERE / "results"

Record = Mapping[str, Any]


def _device(fault: Fault) -> str:
    return "cpu" if detect_framework(fault.faulty()) == "numpy" else "emulated"


def has_witness(fault: Fault) -> bool:
    """Whether its witness fails the faulty kernel. If it does not pass the right one, this raises."""
    case = gpuemu.Case(fault.op, **fault.witness)
    gpuemu.assert_valid(fault.right(), case, device=_device(fault))
    try:
        gpuemu.assert_valid(fault.faulty(), case, device=_device(fault))
    except gpuemu.ValidationError as error:
        return error.verdict is not None and error.verdict.status == "fail"
    return False


def work(half: str, name: str, run: str, seed: int) -> Row:
    fault = faults.load(half)[name]
    if run == "witness":
        return {"holds": has_witness(fault)}
    result = studies.campaign(
        fault.right() if run == "twin" else fault.faulty(),
        fault.op,
        studies.WORK / "rare_faults" / name / run,
        until_caught=run != "twin",
        seed=seed,
        device=_device(fault),
        strategy="blind" if run == "blind" else None,
    )
    statuses = [case.status for case in result.cases]
    return {
        "cases": len(statuses),
        "passed": result.passed,
        "failed": result.failed,
        "first": statuses.index("fail") + 1 if result.failed else None,
        "failure": str(result.failures[0]) if result.failed else None,
    }


def summarise(rows: Mapping[Task, Row]) -> Record:
    """For each fault, the case that each campaign caught it on, or None; and its twin's counts."""
    found: dict[str, dict[str, list[Any]]] = {}
    for (_, name, run, _), row in rows.items():
        if run in RUNS:
            kept = [row["cases"], row["passed"], row["failed"]] if run == "twin" else row["first"]
            found.setdefault(name, {each: [] for each in (*RUNS, "lengths")})[run].append(kept)
            found[name]["lengths"] += [row["cases"]] * (run == "default" and not row["failed"])
    return {"seeds": sorted({seed for *_, run, seed in rows if run in RUNS}), "faults": found}


def published() -> dict[str, Record]:
    paths = {half: RESULTS / f"{folder}.json" for half, folder in HALVES.items()}
    return {half: json.loads(path.read_text()) for half, path in paths.items() if path.exists()}


def publish(half: str, record: Record) -> None:
    write_atomically(RESULTS / f"{HALVES[half]}.json", studies.dumped(record))
    write_atomically(PAGE, written_into(PAGE.read_text(), published()))


def written_into(page: str, records: Mapping[str, Record]) -> str:
    """Of the tuning half, the page has only the totals."""
    return studies.filled(page, {name: text for name, text in tables(records).items() if name != "tuning"})


def tables(records: Mapping[str, Record]) -> dict[str, str]:
    headline = zip(_HEADLINES, *map(_headline, records.values()), strict=True)
    return {
        "headline": studies.table(["", *(f"{half.capitalize()} half" for half in records)], headline),
        **{half: _each_fault(half, record) for half, record in records.items()},
    }


_HEADLINES = (
    "Seeds",
    "Default campaigns that catch the fault",
    "Blind campaigns that catch it",
    "Faults that every default campaign catches",
    "Case that a default campaign catches it on: median, latest",
    "Cases of the longest default campaign that misses",
    "Cases that fail on the right twins",
    "Cases of the right twins that are judged",
)


def _caught(firsts: Sequence[int | None]) -> tuple[int, int]:
    return sum(map(bool, firsts)), len(firsts)


def _headline(record: Record) -> list[str]:
    each = record["faults"].values()
    default, blind, twin, lengths = ([x for runs in each for x in runs[run]] for run in (*RUNS, "lengths"))
    cases, passed, failed = (sum(counts[at] for counts in twin) for at in range(3))
    hits = list(filter(None, default))
    return [
        studies.spelt(record["seeds"]),
        studies.share(*_caught(default)),
        studies.share(*_caught(blind)),
        studies.count(*_caught([all(runs["default"]) for runs in each if runs["default"]])),
        f"{statistics.median(hits):g}, {max(hits)}" if hits else "–",
        str(max(lengths, default="–")),
        studies.count(failed, cases),
        studies.share(passed + failed, cases),
    ]


def _each_fault(half: str, record: Record) -> str:
    def row(fault: Fault, runs: Mapping[str, list[Any]]) -> list[str]:
        hits = list(filter(None, runs["default"]))
        caught = (studies.count(*_caught(runs[run])) for run in RUNS[:2])
        median = f"{statistics.median(hits):g}" if hits else "–"
        return [fault.kind, f"`{fault.source.name}`", fault.summary, *caught, median]

    rows = (row(faults.load(half)[name], runs) for name, runs in record["faults"].items())
    return studies.table(["Kind", "Kernel", "Fault", "Default", "Blind", "Median case"], rows)
