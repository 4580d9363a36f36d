"""Rewrites docs/evidence.md from the records, and prints each kernel's figures: python -m benchmarks.corpus.report"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from benchmarks import studies
from benchmarks.corpus import records
from benchmarks.corpus.catalogue import BY_NAME, ENTRIES, KINDS
from benchmarks.corpus.plan import FIXED
from benchmarks.corpus.records import Record
from benchmarks.studies import count, share, table
from gpuemu_core.base.files import write_atomically

PAGE = studies.ROOT / "docs" / "evidence.md"
_RULES = {"assert_close": "`assert_close`, default tolerances", "allclose": "`allclose`, loosened"}
_LIBRARIES = ("torch", "triton", "jax", "tensorflow")
_SHOWN_ALARMS = 20
_NOT_MEASURED = "Not measured."
_BY_KERNEL = ("faults", "controls")  # too long for the page, so printed


def render() -> None:
    write_atomically(PAGE, written_into(PAGE.read_text(), records.published()))


def written_into(page: str, found: Mapping[str, Record]) -> str:
    return studies.filled(
        page, {name: text for name, text in tables(found).items() if name not in _BY_KERNEL}
    )


def tables(found: Mapping[str, Record]) -> dict[str, str]:
    runs, faulty = list(found.values()), sum(bool(entry.fault) for entry in ENTRIES)
    ops = len({entry.family for entry in ENTRIES})
    measured = {
        "headline": _headlines,
        "false alarms": _alarms,
        "one shape": _one_shape,
        "rules": _rules,
        "agreement": _agreement,
        "faults": _faults,
        "controls": _controls,
    }
    return {
        "size": f"The corpus holds {len(ENTRIES) - faulty} correct kernels and {faulty} faulty twins, over {ops} ops.",
        **{name: (runs and make(runs)) or _NOT_MEASURED for name, make in measured.items()},
    }


def _label(run: Record) -> str:
    return str(run["place"]).removeprefix("cuda ").replace("emulated", "Emulated")


def _failing(campaigns: Iterable[str]) -> tuple[int, int]:
    letters = "".join(campaigns)
    return letters.count("F"), len(letters)


def _caught(campaigns: Sequence[str]) -> tuple[int, int]:
    return sum("F" in letters for letters in campaigns), len(campaigns)


def _headline(run: Record) -> dict[str, str]:
    def of(*kinds: str) -> list[str]:
        return [each for name, all_ in run["faults"].items() if BY_NAME[name].fault in kinds for each in all_]

    every = of(*KINDS)
    firsts = [letters.index("F") + 1 for letters in every if "F" in letters]
    always = [all("F" in letters for letters in each) for each in run["faults"].values()]
    controls = sum(map(Counter, run["controls"].values()), Counter())
    cases = controls.total() - controls["campaigns"]
    return {
        "Recall per campaign: those on a faulty kernel that fail": share(*_caught(every)),
        "Recall per case: all cases of faulty kernels that fail": share(*_failing(every)),
        **{f"... of the {kind} faults": share(*_failing(of(kind))) for kind in KINDS},
        "Faulty kernels that every campaign catches": count(sum(always), len(always)),
        "First failing case: median, latest": f"{statistics.median(firsts):g}, {max(firsts)}"
        if firsts
        else "–",
        "False alarms: cases of correct kernels that fail": count(controls["F"], cases),
        "Cases of correct kernels that are judged": share(controls["."] + controls["F"], cases),
        "First seed": str(run["seed"]),
        "Libraries": ", ".join(f"{n} {run['versions'][n]}" for n in _LIBRARIES if n in run["versions"]),
        "CPU minutes for this page": str(run["cpu_minutes"]),
    }


def _headlines(runs: Sequence[Record]) -> str:
    columns = [_headline(run) for run in runs]
    return table(["", *map(_label, runs)], ([name, *(each[name] for each in columns)] for name in columns[0]))


def _alarms(runs: Sequence[Record]) -> str:
    rows = [
        [_label(run), *key.split()[:3], alarm["kind"], " ".join(alarm["message"].split())]
        for run in runs
        for key, alarm in run["alarms"].items()
    ]
    if not rows:
        return "No case of a correct kernel failed under gpuemu's own budget."
    more = f"\n\nThe records hold {len(rows) - _SHOWN_ALARMS} more." * (len(rows) > _SHOWN_ALARMS)
    return table(["Device", "Kernel", "Campaign", "Seed", "Kind", "Message"], rows[:_SHOWN_ALARMS]) + more


def _one_shape(runs: Sequence[Record]) -> str:
    def failed(run: Record, rule: str, faulty: bool) -> str:
        hits = [
            rule in rules for name, rules in run["one_shape"].items() if bool(BY_NAME[name].fault) == faulty
        ]
        return count(sum(hits), len(hits))

    rows = [
        [_label(run), label, failed(run, rule, True), failed(run, rule, False)]
        for run in runs
        for rule, label in _RULES.items()
        if run["one_shape"]
    ]
    return table(["Device", "Test", "Faulty kernels failed", "Correct kernels failed"], rows) if rows else ""


def _shared(run: Record) -> dict[tuple[str, str], str]:
    """The letter of each case, by its kernel and its mark."""
    return {(name, case[:-1]): case[-1] for name, cases in run["shared"].items() for case in cases.split()}


def _rules(runs: Sequence[Record]) -> str:
    def row(run: Record, label: str, letters: Mapping[str, str]) -> list[str]:
        failing = [_failing(v for n, v in letters.items() if BY_NAME[n].fault == k) for k in (*KINDS, None)]
        return [_label(run), label, *(share(*each) for each in failing[:-1]), count(*failing[-1])]

    rows = []
    for run in runs:
        for rule in FIXED if run["fixed"] else ():
            rows.append(row(run, _RULES[rule], {n: each.get(rule, "") for n, each in run["fixed"].items()}))
        if own := {
            name: "".join(case[-1] for case in cases.split()) for name, cases in run["shared"].items()
        }:
            rows.append(row(run, "gpuemu's budget", own))
    heading = ["Device", "Rule", *(f"{kind.capitalize()} faults" for kind in KINDS), "False alarms"]
    return table(heading, rows) if rows else ""


def _agreement(runs: Sequence[Record]) -> str:
    if len(runs) < 2:
        return ""
    emulated, gpu = map(_shared, runs)
    both = {key: (letter == "F", gpu[key] == "F") for key, letter in emulated.items() if key in gpu}
    cases = Counter(both.values())

    def commonest(pair: tuple[bool, bool]) -> str:
        names = Counter(name for (name, _), each in both.items() if each == pair).most_common(3)
        return ", ".join(f"{name} ({times})" for name, times in names)

    verdicts = {
        name: ["F" in "".join(run["faults"].get(name) or run["controls"].get(name)) for run in runs]
        for name in BY_NAME
        if all(name in run["faults"] or name in run["controls"] for run in runs)
    }
    differ = [name for name, (one, other) in verdicts.items() if one != other]
    rows = [
        ["Kernels that fail on both or on neither", count(len(verdicts) - len(differ), len(verdicts)), ""],
        ["Kernels that fail on one only", len(differ), ", ".join(differ)],
        [
            "Cases that fail on both or on neither",
            count(cases[True, True] + cases[False, False], len(both)),
            "",
        ],
        ["Cases that fail only emulated", cases[True, False], commonest((True, False))],
        ["Cases that fail only on the GPU", cases[False, True], commonest((False, True))],
    ]
    return table(["", _label(runs[1]), "Mostly in"], rows)


def _faults(runs: Sequence[Record]) -> str:
    rows = []
    for name, entry in BY_NAME.items():
        if any(campaigns := [run["faults"].get(name, []) for run in runs]):
            cells = [cell for each in campaigns for cell in (count(*_caught(each)), share(*_failing(each)))]
            finding = next(filter(None, (run["findings"].get(name) for run in runs)), "–")
            rows.append([name, entry.fault, *cells, finding])
    columns = [f"{_label(run)}: {what}" for run in runs for what in ("campaigns", "cases")]
    return table(["Kernel", "Kind", *columns, "Reported as"], rows)


def _controls(runs: Sequence[Record]) -> str:
    def cells(counts: Counter[str]) -> list[str]:
        cases = counts.total() - counts["campaigns"]
        return [count(counts["F"], cases), share(counts["."] + counts["F"], cases).partition(" ")[0]]

    rows = [
        [name, *(cell for run in runs for cell in cells(Counter(run["controls"].get(name, {}))))]
        for name in BY_NAME
        if any(name in run["controls"] for run in runs)
    ]
    return table(
        ["Kernel", *(f"{_label(run)}: {what}" for run in runs for what in ("failed", "judged"))], rows
    )


if __name__ == "__main__":
    render()
    print(*map(tables(records.published()).get, _BY_KERNEL), sep="\n\n")
