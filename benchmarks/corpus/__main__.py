"""Measure recall and false alarms on one device, for docs/evidence.md: python -m benchmarks.corpus"""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys

from benchmarks import studies
from benchmarks.corpus import measure, plan, records, report
from benchmarks.corpus.catalogue import ENTRIES
from gpuemu_core.base.files import write_atomically


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=records.PATHS, default="emulated")
    parser.add_argument("--seed", type=int, default=0, help="of each kernel's first campaign")
    parser.add_argument("--campaigns", type=int, default=3, metavar="N", help="for each faulty kernel")
    parser.add_argument(
        "--control-cases", type=int, default=7000, metavar="N", help="at least, over all controls"
    )
    parser.add_argument("--parts", nargs="+", choices=plan.PARTS)
    studies.add_options(parser)
    given = parser.parse_args()
    if given.publish and (given.only or given.parts or min(given.campaigns, given.control_cases) < 1):
        parser.error("--publish needs every kernel and the usual parts")
    entries = [
        entry
        for entry in ENTRIES
        if re.search(given.only, entry.name) and not (given.device == "cuda" and entry.language == "tf")
    ]
    if not entries:
        parser.error(f"no kernel matches {given.only!r}")
    parts = given.parts or plan.USUAL_PARTS[given.device]
    tasks = list(plan.tasks(entries, parts, given.seed, given.campaigns, given.control_cases))
    journal = given.journal or studies.journal_for("corpus", given.device, given.seed)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    rows = studies.run(
        functools.partial(measure.work, given.device), tasks, journal, given.jobs, given.minutes
    )
    is_whole = len(rows) == len(tasks)
    # Asking for fewer cases on a second run must not hide what the first one found.
    record = records.summarise(studies.read_journal(journal) if given.publish else rows, given.seed)
    shown = report.tables({given.device: record})
    print(*(shown[name] for name in (shown if given.only else ("headline", "false alarms"))), sep="\n\n")
    print(f"\nEvery row is in {journal}")
    if given.publish and is_whole:
        write_atomically(records.PATHS[given.device], studies.dumped(record))
        report.render()
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
