"""From rows to the committed summaries, and from those to the tables of docs/evidence.md."""

from __future__ import annotations

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.corpus import plan
from benchmarks.corpus.catalogue import BY_NAME, KINDS
from benchmarks.corpus.measure import ABLATIONS, FIXED, Setting
from gpuemu_core.base.files import write_atomically
from gpuemu_core.base.versions import base_versions
from gpuemu_core.store.calibrations import RULES

FORMAT = 1
HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "evidence.md"
RECORDS = {"emulated": HERE / "results" / "emulated.json", "cuda": HERE / "results" / "gpu.json"}
LETTERS = {"pass": ".", "fail": "F", "inconclusive": "?", "rejected": "r"}
RULE_NAMES = {
    "assert_close": "assert_close, default tolerances",
    "allclose": "allclose, loosened",
    "absolute": "p95 × 1.5 of absolute error",
    "normalised": "p95 × 1.5 of normalised error",
    "gpuemu": "gpuemu",
}
_ABLATION_NAMES = {
    "gpuemu": "gpuemu",
    "no replay": "without the float64 replay",
    "no replay, no IR": "without that or precision from the IR",
    "no M": "without the term M",
    "n capped": "with n capped at 16,384",
    "no short cut": "without the short cut for gross errors",
}
# Of "the fault changes the result": which difference between the twins counts, and past how many steps.
_READINGS = {f"{run}, over {steps}": (run, steps) for run in ("by the fault", "as run") for steps in (1, 0)}

Summary = Mapping[str, Any]


def publish(folder: Path, setting: Setting) -> None:
    write_atomically(RECORDS[setting.device], _dump(summarise(folder, setting)))
    render()


def render() -> None:
    from benchmarks.corpus import plots

    if all(path.exists() for path in (*RECORDS.values(), PAGE)):
        emulated, gpu = (json.loads(path.read_text()) for path in RECORDS.values())
        write_atomically(PAGE, filled(PAGE.read_text(), tables(emulated, gpu)))
        plots.draw(emulated, PAGE.parent / "evidence")


def filled(page: str, blocks: Mapping[str, str]) -> str:
    for name, text in blocks.items():
        opening = f"<!-- {name} -->\n"
        page = re.sub(f"{opening}.*?<!-- end -->", f"{opening}{text}\n<!-- end -->", page, flags=re.DOTALL)
    return page


def summarise(folder: Path, setting: Setting) -> Summary:
    campaign, one_shape, strategies, rules = (plan.read_rows(folder, part) for part in plan.PARTS)
    published = [row for rows in campaign.values() for row in rows if "steps" in row]
    subject = setting.subject(BY_NAME["triton_relu_plain"])
    timed = [row["seconds"] for rows in rules.values() for row in rows if "no short cut" in row["seconds"]]
    return {
        "format": FORMAT,
        "seed": setting.seed,
        "device": subject.device_name,
        "versions": {**base_versions(), **subject.adapter.versions()},
        "verdicts": {name: "".join(LETTERS[r["status"]] for r in rows) for name, rows in campaign.items()},
        # A bit for each case that is not the one that the decks dealt.
        "aimed": {
            name: hex(sum(r["aimed"] << at for at, r in enumerate(rows))) for name, rows in campaign.items()
        },
        "findings": {name: _finding(rows) for name, rows in campaign.items()},
        "changed": {
            reading: _failed(row["status"] for row in published if row["steps"][run] > steps)
            for reading, (run, steps) in _READINGS.items()
        },
        "one_shape": {
            name: [rule for rule in FIXED if any(row[rule] == "fail" for row in rows)]
            for name, rows in one_shape.items()
        },
        "rules": {rule: _rates(rules, rule) for rule in (*FIXED, *RULES, *ABLATIONS) if rules},
        "short_cut": {key: round(sum(each[key] for each in timed), 1) for key in ("gpuemu", "no short cut")},
        "strategies": {
            name: {rule: _rates(_only(strategies, name), rule) for rule in ("status", *FIXED)}
            for name in (plan.STRATEGIES if strategies else ())
        },
    }


def _only(rows: Mapping[str, list[plan.Row]], strategy: str) -> dict[str, list[plan.Row]]:
    return {name: [row for row in found if row["strategy"] == strategy] for name, found in rows.items()}


def _finding(rows: Sequence[plan.Row]) -> str:
    """The commonest kind of failure, with the commonest cause if one was named."""
    failures = [row for row in rows if row["status"] == "fail"]
    counts = (Counter(row[key] for row in failures if row[key]) for key in ("kind", "cause"))
    return ", ".join(count.most_common(1)[0][0] for count in counts if count)


def _failed(statuses: Iterable[str]) -> tuple[int, int]:
    counts = Counter(statuses)
    return counts["fail"], counts.total()


def _rates(rows: Mapping[str, list[plan.Row]], rule: str) -> dict[str, tuple[int, int]]:
    """Failed and all cases: for each kind of fault, for all faults, and for the controls."""
    groups = {**{kind: [kind] for kind in KINDS}, "faults": KINDS, "controls": [None]}
    return {
        group: _failed(row[rule] for name in rows if BY_NAME[name].fault in kinds for row in rows[name])
        for group, kinds in groups.items()
    }


def _dump(summary: Summary) -> str:
    """One line per kernel or rule, so that a change reads well in a diff."""

    def block(value: Any) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n }"

    return "{\n" + ",\n".join(f' "{key}": {block(value)}' for key, value in summary.items()) + "\n}\n"


def tables(emulated: Summary, gpu: Summary | None) -> dict[str, str]:
    runs = [emulated, *([gpu] if gpu else [])]
    headline = zip(_HEADLINES, *map(_headline, runs), strict=True)
    by_kind = ["Published faults", "Subtle faults", "Other faults", "False alarms"]

    def rule_rows(names: Mapping[str, str]) -> list[list[str]]:
        found = {label: emulated["rules"][rule] for rule, label in names.items() if rule in emulated["rules"]}
        return [[k, *(_percent(v[kind]) for kind in KINDS), _count(v["controls"])] for k, v in found.items()]

    strategies = [
        [name, *(cell for r in by.values() for cell in (_percent(r["faults"]), _count(r["controls"])))]
        for name, by in emulated["strategies"].items()
    ]
    columns = [f"{rule} {what}" for rule in ("gpuemu", *FIXED) for what in ("recall", "false alarms")]
    seconds = emulated["short_cut"]
    return {
        "headline": _table(["", *(_label(run) for run in runs)], headline),
        "one shape": _one_shape(emulated),
        "rules": _table(["Rule", *by_kind], rule_rows(RULE_NAMES)),
        "parts": _table(["Oracle", *by_kind], rule_rows(_ABLATION_NAMES))
        + f"\n\nJudging the failing cases takes {seconds['gpuemu']} s of CPU with the short cut, "
        + f"and {seconds['no short cut']} s without.",
        "strategies": _table(["Strategy", *columns], strategies),
        "agreement": _agreement(emulated, gpu) if gpu else "",
        "faults": _faults(emulated, gpu),
        "controls": _controls(emulated, gpu),
    }


_HEADLINES = (
    "Faulty kernels caught within 100 cases",
    "Cases until caught: median, worst",
    "Recall on published faults, where the fault moves an element by more than one step of its dtype",
    "... where it changes any bit",
    "... where the twins' outputs, rounding and all, differ by more than one step",
    "... where they differ in any bit",
    "... over all cases",
    "False alarms on controls",
    "Control cases judged",
)


def _label(run: Summary) -> str:
    return f"Emulated {run['device']}" if run["device"].startswith("sm_") else str(run["device"])


def _headline(run: Summary) -> list[str]:
    def verdicts(*kinds: str | None) -> list[str]:
        return [letters for name, letters in run["verdicts"].items() if BY_NAME[name].fault in kinds]

    firsts = [letters.index("F") + 1 for letters in verdicts(*KINDS) if "F" in letters]
    published, controls = "".join(verdicts("published")), "".join(verdicts(None))
    changed = [run["changed"].get(reading, (0, 0)) for reading in _READINGS]
    return [
        _count((len(firsts), len(verdicts(*KINDS)))),
        f"{statistics.median(firsts):g}, {max(firsts)}" if firsts else "",
        *(f"{_percent(pair)} of {pair[1]:,}" if pair[1] else "–" for pair in changed),
        f"{_percent((published.count('F'), len(published)))} of {len(published):,}",
        _count((controls.count("F"), len(controls))),
        _percent((controls.count(".") + controls.count("F"), len(controls))),
    ]


def _one_shape(run: Summary) -> str:
    def row(label: str, flagged: Mapping[str, bool]) -> list[str]:
        groups = (
            [hit for n, hit in flagged.items() if bool(BY_NAME[n].fault) == faulty] for faulty in (1, 0)
        )
        return [label, *(_count((sum(group), len(group))) for group in groups)]

    rows = [
        row(f"{RULE_NAMES[rule]}, one shape", {name: rule in hits for name, hits in run["one_shape"].items()})
        for rule in FIXED
    ]
    rows.append(row("gpuemu fuzz", {name: "F" in letters for name, letters in run["verdicts"].items()}))
    return _table(["Test", "Faulty kernels failed", "Correct kernels failed"], rows)


def _aimed(run: Summary, name: str) -> int:
    return int(run["aimed"][name], 16) if "aimed" in run else 0


def _agreement(emulated: Summary, gpu: Summary) -> str:
    names = [name for name in emulated["verdicts"] if name in gpu["verdicts"]]
    pairs = [(emulated["verdicts"][name], gpu["verdicts"][name]) for name in names]
    unlike = [_aimed(emulated, name) ^ _aimed(gpu, name) for name in names]
    cases = Counter(
        (a == "F", b == "F")
        for (mine, theirs), skipped in zip(pairs, unlike, strict=True)
        for at, (a, b) in enumerate(zip(mine, theirs, strict=False))
        if not skipped >> at & 1
    )
    rows = [
        [
            "Kernels with the same verdict",
            _count((sum(("F" in a) == ("F" in b) for a, b in pairs), len(pairs))),
        ],
        [
            "Cases that fail on both or on neither",
            _count((cases[True, True] + cases[False, False], cases.total())),
        ],
        ["Cases that fail only emulated", f"{cases[True, False]:,}"],
        ["Cases that fail only on the GPU", f"{cases[False, True]:,}"],
    ]
    return _table(["", gpu["device"]], rows)


def _kernels(
    emulated: Summary, gpu: Summary | None, faulty: bool
) -> Iterable[tuple[str, list[str], list[str]]]:
    """Each kernel's name, its verdicts on either device, and what the one-shape tests say of it."""
    for name, entry in BY_NAME.items():
        letters = [run["verdicts"].get(name, "") if run else "" for run in (emulated, gpu)]
        if bool(entry.fault) == faulty and any(letters):
            hits = emulated["one_shape"].get(name)
            yield name, letters, ["–" if hits is None else "fails" if r in hits else "passes" for r in FIXED]


def _faults(emulated: Summary, gpu: Summary | None) -> str:
    def caught(letters: str) -> str:
        if "F" not in letters:
            return "missed" if letters else "–"
        return f"{letters.index('F') + 1}; {_percent((letters.count('F'), len(letters)), 0)}"

    findings = {**(gpu["findings"] if gpu else {}), **emulated["findings"]}
    rows = [
        [name, str(BY_NAME[name].fault), *fixed, *map(caught, letters), findings[name]]
        for name, letters, fixed in _kernels(emulated, gpu, faulty=True)
    ]
    return _table(["Kernel", "Kind", *FIXED, "Emulated", "GPU", "Reported as"], rows)


def _controls(emulated: Summary, gpu: Summary | None) -> str:
    rows = [
        [
            name,
            *fixed,
            *(
                _count((each.count("F"), each.count(".") + each.count("F"))) if each else "–"
                for each in letters
            ),
        ]
        for name, letters, fixed in _kernels(emulated, gpu, faulty=False)
    ]
    return _table(["Kernel", *FIXED, "Emulated", "GPU"], rows)


def _percent(pair: Sequence[int], digits: int = 1) -> str:
    return f"{100 * pair[0] / pair[1]:.{digits}f}%" if pair[1] else "–"


def _count(pair: Sequence[int]) -> str:
    return f"{pair[0]:,} of {pair[1]:,}"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
