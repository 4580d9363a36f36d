"""One mutant: its campaign's first failure, explained; and the table of them all."""

from __future__ import annotations

import functools
import math
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from benchmarks import studies
from benchmarks.mutation import rows as mutation_rows
from benchmarks.mutation.mutants import Mutant, NotRun
from benchmarks.mutation.study import EVERY_SUBJECT
from gpuemu_core.causes.source import line_at
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.fuzz.explaining import inquire
from gpuemu_core.fuzz.worker import ACTIONS
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.explanation import Inquiry, Line
from gpuemu_core.model.options import Options
from gpuemu_core.model.trace import Place
from gpuemu_core.store.failures import Store

SHOWN = 3
TARGET = 0.8


@functools.cache
def killed() -> dict[str, dict[str, Any]]:
    rows = mutation_rows.read(mutation_rows.COMMITTED)[1]
    return {name: row for name, row in rows.items() if row.get("outcome") == "killed"}


@functools.cache
def _mutants(subject: str) -> dict[str, Mutant]:
    return {mutant.id: mutant for mutant in EVERY_SUBJECT[subject].mutants()}


def mutant_named(name: str) -> Mutant:
    return _mutants(name.partition(" ")[0])[name]


def explained(mutant: Mutant, seed: int) -> tuple[Inquiry | None, float]:
    """What `gpuemu explain` does with the campaign's first failure, in this process, and its CPU seconds."""
    subject, failures = EVERY_SUBJECT[mutant.subject], list[CaseResult]()
    options = Options(seed=seed, framework="torch", device="emulated", grad=mutant.kernel in subject.backward)
    with tempfile.TemporaryDirectory() as folder, subject.holding(mutant):
        campaign = Campaign(subject.wrapper, subject.op, options, store=Store(Path(folder)))
        drive(
            campaign,
            lambda case: failures.extend([case] * (case.status == "fail")),
            lambda: "killed" if failures else None,
        )
        if not failures:
            raise NotRun("survived")
        started = time.process_time()
        found = inquire(
            lambda action, argument: ACTIONS[action](campaign, argument, None),
            campaign.header,
            Path(str(failures[0].stored)),
        )
    return found, time.process_time() - started


def work(name: str, seed: int) -> studies.Row:
    mutant = mutant_named(name)
    subject = EVERY_SUBJECT[mutant.subject]
    try:
        found, seconds = explained(mutant, seed)
    except NotRun as reason:
        return {"outcome": str(reason)}
    file, first = subject.place(mutant.kernel)
    original = subject.source(mutant.kernel).split("\n")
    pairs = enumerate(zip(original, mutant.source.split("\n"), strict=True), first)
    changed = {number for number, (old, new) in pairs if old != new}

    def is_in(numbers: Collection[int]) -> Callable[[Line], bool]:
        def holds(line: Line) -> bool:
            is_here = PurePath(line.file).name == PurePath(file).name
            return is_here and any(line.line <= number <= line.last for number in numbers)

        return holds

    suspects = [each.line for each in found.traced.causes.suspects] if found else []
    chain = [each.line for each in found.traced.causes.chain] if found else []
    return {
        "outcome": "explained",
        "kind": found and found.found.kind,
        "rank": _rank(suspects, is_in(changed)),
        "rank_of_site": _rank(suspects, is_in([mutant.line])),
        "chance": _chance(
            len({line_at(Place(file, each)) for each in changed}), subject.statements(mutant.kernel)
        ),
        "chance_in_chain": _chance(sum(map(is_in(changed), chain)), len(chain)),
        "explaining": round(seconds, 1),
    }


def _rank(suspects: Sequence[Line], is_mutated: Callable[[Line], bool]) -> int | None:
    return next((number for number, line in enumerate(suspects, 1) if is_mutated(line)), None)


def _chance(right: int, lines: int) -> float:
    """That some of the right lines are among so many as are shown, picked at random."""
    picked = min(SHOWN, lines)
    return round(1 - math.comb(max(lines - right, 0), picked) / math.comb(lines, picked), 4)


def is_hit(row: studies.Row, key: str = "rank", within: int = SHOWN) -> bool:
    return row[key] is not None and row[key] <= within


def tables(rows: Mapping[str, studies.Row]) -> dict[str, str]:
    """`rows` are by mutant. One that fails and is not explained counts as a miss."""
    rows = {name: row for name, row in rows.items() if row["outcome"] == "explained"}

    def line(label: str, is_in: Callable[[str], object]) -> list[object]:
        some = [row for name, row in rows.items() if is_in(name)]

        def percent(figure: Callable[[studies.Row], float]) -> str:
            return f"{math.floor(100 * sum(map(figure, some)) / len(some))}%" if some else "–"

        hits = [is_hit, functools.partial(is_hit, within=1), functools.partial(is_hit, key="rank_of_site")]
        chances = [lambda row: row["chance"], lambda row: row["chance_in_chain"]]
        return [label, len(some), *map(percent, [*hits, *chances])]

    def held_out(language: str) -> Callable[[str], object]:
        return lambda name: killed()[name]["held_out"] and killed()[name]["language"] == language

    operators = sorted({name.split(" ")[2].partition("(")[0] for name in rows})
    heading = [
        "Mutants",
        "Count",
        "In the first three",
        "First",
        "Its first line",
        "Chance",
        "Chance in the chain",
    ]
    lines = [
        line("All", bool),
        line("Tuned on", lambda name: not killed()[name]["held_out"]),
        line("Held out, Triton", held_out("Triton")),
        line("Held out, CUDA", held_out("CUDA")),
        *(line(f"`{each}`", functools.partial(_is_by, each)) for each in operators),
    ]
    return {"suspects": studies.table(heading, lines)}


def _is_by(operator: str, name: str) -> bool:
    return f" {operator}(" in name
