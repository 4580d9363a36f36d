"""Explain the first failure of each killed mutant: python -m benchmarks.suspects"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from benchmarks import studies
from benchmarks.mutation import rows as mutation_rows
from benchmarks.suspects import study
from gpuemu_core.base.files import write_atomically
from gpuemu_core.explain.text import described
from gpuemu_core.model.explanation import Explanation

RESULTS, PAGE = Path(__file__).with_name("results.json"), studies.ROOT / "docs" / "explain.md"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=mutation_rows.read(mutation_rows.COMMITTED)[0]["seed"])
    parser.add_argument("--half", choices=["tuned-on", "held-out"], help="default: both")
    parser.add_argument("--show", action="store_true", help="print each explanation, and no table")
    studies.add_options(parser)
    given = parser.parse_args()
    names = [
        name
        for name, row in study.killed().items()
        if re.search(given.only, name) and given.half in (None, "held-out" if row["held_out"] else "tuned-on")
    ]
    if not names:
        parser.error(f"no killed mutant matches {given.only!r}")
    if given.publish and (given.only or given.half):
        parser.error("--publish needs every mutant")
    if given.show:
        for name in names:
            if (found := study.explained(study.mutant_named(name), given.seed)[0]) is not None:
                shown = Explanation(
                    found.header,
                    found.found,
                    found.shrunk,
                    ", or with ".join(found.passes),
                    found.traced.causes,
                )
                print(name, described(shown), sep="\n", end="\n\n")
        return 0
    journal = given.journal or studies.journal_for("suspects")
    done = studies.run(study.work, [(name, given.seed) for name in names], journal, given.jobs, given.minutes)
    rows = {name: row for (name, _), row in done.items()}
    print(*study.tables(rows).values(), sep="\n\n")
    if given.publish and len(rows) == len(names):
        write_atomically(RESULTS, studies.dumped({"seed": given.seed, "mutants": rows}))
        write_atomically(PAGE, studies.filled(PAGE.read_text(), study.tables(rows)))
    explained = [row for row in rows.values() if row["outcome"] == "explained"]
    is_met = (
        len(rows) == len(names) and sum(map(study.is_hit, explained)) >= study.TARGET * len(explained) > 0
    )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
