"""Show what each of the oracle's rules earns: python -m benchmarks.ablation [--publish]

Exits 1 if a right kernel fails, or a rule earns nothing.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from benchmarks import studies
from benchmarks.ablation import study
from gpuemu_core.oracle.rules import RULES

PAGE = studies.ROOT / "docs" / "evidence.md"
# They also compare Triton's two engines, inside a launch, where this study cannot take them out.
_NOT_REACHED = ("like_the_emulator", "unsteady")
_HEADING = (
    "Rule",
    "Cases that name it",
    "Right cases that fail without it",
    "…that go unjudged",
    "Wrong cases that pass or escape without it",
    "…that it excuses",
)


def effects(rows: Sequence[studies.Row], rule: str) -> list[int]:
    """The columns of the table."""

    def count(is_right: bool, *endings: str) -> int:
        changes = (row["changes"].get(rule, {}) for row in rows if row["is_right"] == is_right)
        return sum(n for each in changes for change, n in each.items() if change.endswith(endings))

    return [
        count(True, "fail"),
        count(True, "inconclusive"),
        count(False, "pass", "fail to inconclusive"),
        count(False, "fail"),
    ]


def summary(rows: Sequence[studies.Row], seed: int) -> str:
    def total(is_right: bool, *statuses: str) -> int:
        counts = (row["statuses"] for row in rows if row["is_right"] == is_right)
        return sum(
            each.get(status, 0) for each in counts for status in statuses or ("pass", "fail", "inconclusive")
        )

    table = studies.table(
        _HEADING,
        (
            [f"`{rule}`", sum(row["naming"].get(rule, 0) for row in rows), *effects(rows, rule)]
            for rule in RULES
        ),
    )
    return (
        f"On seed {seed}, {len(rows)} kernels give {total(True):,} cases of right kernels "
        f"and {total(False):,} of wrong ones.\nWith every rule, {total(True, 'fail')} of the former fail, "
        f"and {total(False, 'fail'):,} of the latter.\n\n{table}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    studies.add_options(parser)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tasks = [(name, options.seed) for name in study.specimens() if re.search(options.only, name)]
    journal = options.journal or studies.journal_for("ablation", options.seed)
    done = studies.run(study.work, tasks, journal, options.jobs, options.minutes)
    rows = list(done.values())
    print(text := summary(rows, options.seed))
    alarms = [name for (name, _), row in done.items() if row["is_right"] and row["statuses"].get("fail")]
    is_whole = len(done) == len(study.specimens())
    idle = [
        rule for rule in RULES if is_whole and rule not in _NOT_REACHED and not any(effects(rows, rule)[:3])
    ]
    for names, what in ((alarms, "false alarms"), (idle, "rules that earn nothing")):
        if names:
            print(f"{what}: {', '.join(names)}", file=sys.stderr)
    if options.publish:
        if not is_whole:
            parser.error("--publish needs every kernel")
        PAGE.write_text(
            studies.filled(PAGE.read_text(encoding="utf-8"), {"ablation": text}), encoding="utf-8"
        )
    return int(bool(alarms or idle))


if __name__ == "__main__":
    sys.exit(main())
