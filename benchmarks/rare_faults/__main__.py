"""Run campaigns on one half of the rare faults: python -m benchmarks.rare_faults"""

from __future__ import annotations

import argparse
import re
import sys

from benchmarks import studies
from benchmarks.rare_faults import faults, study


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=faults.HALVES, default="tuning")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="the twins run on the first")
    runs = (*study.RUNS, "witness")
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs)
    studies.add_options(parser)
    given = parser.parse_args()
    names = [name for name in faults.load(given.half) if re.search(given.only, name)]
    if not names:
        parser.error(f"no fault of the {given.half} half matches {given.only!r}")
    if given.publish and (given.only or set(given.runs) != set(runs)):
        parser.error("--publish needs every fault and every run")
    tasks = [
        (given.half, name, run, seed)
        for name in names
        for run in given.runs
        for seed in (given.seeds if run in ("default", "blind") else given.seeds[:1])
    ]
    journal = given.journal or studies.journal_for("rare_faults")
    rows = studies.run(study.work, tasks, journal, given.jobs, given.minutes)
    record = study.summarise(rows)
    print(*study.tables({given.half: record}).values(), sep="\n\n")
    alarms = [(task, row) for task, row in rows.items() if task[2] == "twin" and row["failed"]]
    for (_, name, _, seed), row in alarms:
        print(f"\nFalse alarm on the twin of {name}, campaign {seed}:\n{row['failure']}")
    if unproven := [task[1] for task, row in rows.items() if task[2] == "witness" and not row["holds"]]:
        print(f"\nThese pass their witnesses: {', '.join(unproven)}")
    is_sound = len(rows) == len(tasks) and not unproven
    if given.publish and is_sound:
        study.publish(given.half, record)
    return 0 if is_sound and not alarms else 1


if __name__ == "__main__":
    sys.exit(main())
