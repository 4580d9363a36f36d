"""Run default campaigns on every faulty kernel and its twin.

python -m benchmarks.field_bugs.study [--seeds 10] [--only TEXT]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import Counter

from benchmarks.field_bugs import attention, cheats, gating, products, rows
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.model.options import Options

CASES = 100
_LISTED = [bug for module in (gating, rows, attention, products, cheats) for bug in module.BUGS]
_KINDS = list(dict.fromkeys(bug.kind for bug in _LISTED))
BUGS = sorted(_LISTED, key=lambda bug: _KINDS.index(bug.kind))
FAMILIES = list({bug.family.name: bug.family for bug in reversed(BUGS)}.values())[::-1]


def run(family, fault, seed, cases=CASES):
    """A campaign with default options, up to its first failure."""
    options = Options(iterations=cases, seed=seed, grad=family.grad, framework="torch", device="emulated")
    failures = []
    return drive(
        Campaign(family.build(fault), family.op, options),
        on_case=lambda case: failures.extend([case] * (case.status == "fail")),
        stop=lambda: "a case failed" if failures else None,
    )


def caught(bug, result):
    return bool(result.failures) and result.failures[0].kind in bug.symptoms and len(result.cases) <= CASES


def named_as_fallback(result):
    return any(cheats.FALLBACK_WARNING in warning for warning in result.warnings)


def _label(family):
    return f"`{family.name}`" + ("" if isinstance(family.op, str) else " (own `Op`)")


def _bug_row(bug, seeds):
    results = [run(bug.family, bug.fault, seed) for seed in seeds]
    hits = [result for result in results if caught(bug, result)]
    for seed, result in zip(seeds, results, strict=True):
        if not caught(bug, result):
            print(f"MISSED {bug.name} on seed {seed}:\n{result}", file=sys.stderr)
    counts = [len(result.cases) for result in hits] or [0]
    kinds = ", ".join(f"`{kind}`" for kind, _ in Counter(r.failures[0].kind for r in hits).most_common())
    cells = [bug.kind, _label(bug.family), bug.summary, f"{len(hits)}/{len(seeds)}"]
    return [*cells, f"{statistics.median(counts):g}", max(counts), kinds], len(hits) == len(seeds)


def _twin_row(family, seeds):
    results = [run(family, None, seed) for seed in seeds]
    for seed, result in zip(seeds, results, strict=True):
        if not result.ok:
            print(f"FALSE ALARM on {family.name}, seed {seed}:\n{result}", file=sys.stderr)
    totals = [
        sum(getattr(r, name) for r in results) for name in ("passed", "failed", "inconclusive", "rejected")
    ]
    return [_label(family), *totals], all(result.ok for result in results)


def _table(headings, found):
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    held = True
    for cells, ok in found:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        held &= ok
    print()
    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="campaigns for each kernel")
    parser.add_argument("--only", default="", help="only kernels whose name holds this text")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    bugs = [bug for bug in BUGS if arguments.only in bug.name]
    if not bugs or not seeds:
        parser.error(f"nothing to run; the kernels are {', '.join(family.name for family in FAMILIES)}")
    families = [family for family in FAMILIES if family.name in {bug.family.name for bug in bugs}]
    with tempfile.TemporaryDirectory() as os.environ["GPUEMU_DIR"]:
        headings = ["Kind", "Op", "Fault", "Caught", "Median case", "Latest case", "Reported as"]
        held = _table(headings, (_bug_row(bug, seeds) for bug in bugs))
        headings = ["Twin", "Passed", "Failed", "Inconclusive", "Rejected"]
        held &= _table(headings, (_twin_row(family, seeds) for family in families))
        named = sum(named_as_fallback(run(cheats.CHEAT, cheats.FALLBACK, seed, cases=10)) for seed in seeds)
    print(
        f"Falling back on torch was named on {named}/{len(seeds)} seeds. {time.process_time():.0f} s of CPU."
    )
    return 0 if held and named == len(seeds) else 1


if __name__ == "__main__":
    sys.exit(main())
