"""Run default campaigns on every faulty kernel and its twin: python -m benchmarks.field_bugs.study"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import studies
from benchmarks.field_bugs import attention, cheats, gating, products, rows
from benchmarks.field_bugs.entry import Bug, Family
from benchmarks.studies import Row, Task
from gpuemu_core.base.files import write_atomically
from gpuemu_core.model.results import Result

PAGE = studies.ROOT / "docs" / "field-bugs.md"
_LISTED = [bug for module in (gating, rows, attention, products, cheats) for bug in module.BUGS]
_KINDS = list(dict.fromkeys(bug.kind for bug in _LISTED))
BUGS = sorted(_LISTED, key=lambda bug: _KINDS.index(bug.kind))
FAMILIES = list({bug.family.name: bug.family for bug in reversed(BUGS)}.values())[::-1]
_BY_NAME: dict[str, Any] = {each.name: each for each in (*BUGS, *FAMILIES)}
_COUNTS = ("passed", "failed", "inconclusive", "rejected")


def run(family: Family, fault: str | None, seed: int, **options: Any) -> Result:
    """A campaign with default options. That of a faulty kernel ends at its first failure."""
    options |= {"seed": seed, "grad": family.grad, "framework": "torch", "device": "emulated"}
    with tempfile.TemporaryDirectory() as store:
        return studies.campaign(
            family.build(fault), family.op, Path(store), until_caught=bool(fault), **options
        )


def caught(bug: Bug, result: Result) -> bool:
    return bool(result.failures) and result.failures[0].kind in bug.symptoms


def named_as_fallback(result: Result) -> bool:
    return any(cheats.FALLBACK_WARNING in warning for warning in result.warnings)


def work(name: str, seed: int) -> Row:
    if isinstance(bug := _BY_NAME[name], Bug):
        result = run(bug.family, bug.fault, seed)
        holds, kind = caught(bug, result), result.failures[0].kind if result.failures else None
        row = {"case": len(result.cases), "kind": kind}
    else:
        result = run(_BY_NAME[name], None, seed)
        holds, row = result.ok, {count: getattr(result, count) for count in _COUNTS}
    return {**row, "holds": holds, "text": "" if holds else str(result), "versions": result.header.versions}


def tables(found: Mapping[Task, Row]) -> dict[str, str]:
    def rows_of(each: Bug | Family) -> list[Row]:
        return [row for (name, _), row in found.items() if name == each.name]

    faults = [_bug_row(bug, rows_of(bug)) for bug in BUGS if rows_of(bug)]
    of_kind = (
        {bug.name: rows_of(bug) for bug in BUGS if bug.kind == kind and rows_of(bug)} for kind in _KINDS
    )
    kinds = [_kind_row(each) for each in of_kind if each]
    twins = [
        [_label(f), *(sum(row[c] for row in rows_of(f)) for c in _COUNTS)] for f in FAMILIES if rows_of(f)
    ]
    campaigns = [row for bug in BUGS for row in rows_of(bug)]
    hits = [row["case"] for row in campaigns if row["holds"]]
    versions = {name: version for row in found.values() for name, version in row["versions"].items()}
    summary = [
        ["Faulty kernels, and correct twins", f"{len(faults)}, {len(twins)}"],
        ["Seeds for the faults", studies.spelt(sorted({seed for _, seed in found}))],
        ["Campaigns that catch the fault", studies.count(len(hits), len(campaigns))],
        ["Latest case that one does so on", max(hits, default="–")],
        ["Cases of twins that fail", studies.count(sum(t[2] for t in twins), sum(sum(t[1:]) for t in twins))],
        ["Libraries", ", ".join(f"{name} {versions.get(name)}" for name in ("torch", "triton"))],
        ["CPU minutes", round(sum(row["seconds"] for row in found.values()) / 60)],
    ]
    headings = ["Kind", "Op", "Fault", "Caught", "Median case", "Latest case", "Reported as"]
    return {
        "summary": studies.table(["", "Emulated sm_90"], summary),
        "kinds": studies.table(["Kind", "Faults", "Such as", "Caught", "Latest case"], kinds),
        "faults": studies.table(headings, faults),
        "twins": studies.table(["Twin", *(count.capitalize() for count in _COUNTS)], twins),
    }


def written_into(page: str, blocks: Mapping[str, str]) -> str:
    """The page has the totals. Each kernel's row is only printed."""
    return studies.filled(page, {name: blocks[name] for name in ("summary", "kinds")})


def _kind_row(by_fault: Mapping[str, list[Row]]) -> list[object]:
    first, found = _BY_NAME[next(iter(by_fault))], [row for each in by_fault.values() for row in each]
    cases = [row["case"] for row in found if row["holds"]]
    return [first.kind, len(by_fault), first.summary, f"{len(cases)}/{len(found)}", max(cases, default="–")]


def _label(family: Family) -> str:
    return f"`{family.name}`" + ("" if isinstance(family.op, str) else " (own `Op`)")


def _bug_row(bug: Bug, found: list[Row]) -> list[object]:
    hits = [row for row in found if row["holds"]]
    cases = [row["case"] for row in hits]
    when = [f"{statistics.median(cases):g}", max(cases)] if hits else ["–", "–"]
    kinds = ", ".join(f"`{kind}`" for kind, _ in Counter(row["kind"] for row in hits).most_common())
    return [bug.kind, _label(bug.family), bug.summary, f"{len(hits)}/{len(found)}", *when, kinds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of each kernel's first campaign")
    parser.add_argument("--campaigns", type=int, default=10, metavar="N", help="for each faulty kernel")
    parser.add_argument("--twin-campaigns", type=int, default=2, metavar="N", help="for each twin")
    studies.add_options(parser)
    given = parser.parse_args()
    bugs = [bug for bug in BUGS if re.search(given.only, bug.name)]
    if not bugs or given.campaigns < 1:
        parser.error(f"nothing to run; the kernels are {', '.join(family.name for family in FAMILIES)}")
    if given.publish and given.only:
        parser.error("--publish needs every kernel")
    twins = dict.fromkeys(bug.family.name for bug in bugs)
    tasks = [(bug.name, given.seed + turn) for bug in bugs for turn in range(given.campaigns)]
    tasks += [(name, given.seed + turn) for name in twins for turn in range(given.twin_campaigns)]
    found = studies.run(
        work, tasks, given.journal or studies.journal_for("field_bugs"), given.jobs, given.minutes
    )
    blocks = tables(found)
    print(*blocks.values(), sep="\n\n")
    for (name, seed), row in found.items():
        if not row["holds"]:
            print(f"\n{name} on seed {seed} did not end as it should:\n{row['text']}")
    is_whole = len(found) == len(tasks)
    if given.publish and is_whole:
        write_atomically(PAGE, written_into(PAGE.read_text(), blocks))
    return 0 if is_whole and all(row["holds"] for row in found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
