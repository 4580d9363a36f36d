"""Running the study: each unmutated op first, then its mutants."""

import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks.mutation import rows as row_file
from benchmarks.mutation.held_out import HELD_OUT
from benchmarks.mutation.mutants import population
from benchmarks.mutation.subjects import SUBJECTS
from benchmarks.mutation.testing import Bench
from gpuemu_core.base.errors import UsageError

EVERY_SUBJECT = {**SUBJECTS, **HELD_OUT}


def choose(text=""):
    if not (found := [mutant for mutant in population(EVERY_SUBJECT.values()) if text in mutant.id]):
        raise UsageError(f"no mutant's id contains {text!r}; the ops are {', '.join(EVERY_SUBJECT)}")
    return found


def changed_lines(text):
    shown = []
    for mutant in choose(text):
        original = EVERY_SUBJECT[mutant.subject].source(mutant.kernel)
        pairs = zip(original.split("\n"), mutant.source.split("\n"), strict=True)
        shown += [mutant.id, *(f"- {old.strip()}\n+ {new.strip()}" for old, new in pairs if old != new)]
    return "\n".join(shown)


def run(path, mutants, options, jobs=1, unmutated_only=False, trusted=frozenset()):
    """Add a row for each mutant to `path`. One process takes all those that share a campaign."""
    groups = {}
    for mutant in mutants:
        grad = mutant.kernel in EVERY_SUBJECT[mutant.subject].backward
        groups.setdefault((mutant.subject, grad), []).append(mutant)
    tasks = [
        (path, name, grad, [] if unmutated_only else some, options, trusted)
        for (name, grad), some in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    if jobs == 1:
        for task in tasks:
            _measure(*task)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_measure, *zip(*tasks, strict=True)))


def _measure(path, name, grad, mutants, options, trusted):
    subject, started = EVERY_SUBJECT[name], _cpu_seconds()

    def record(row):
        nonlocal started
        before, started = started, _cpu_seconds()
        row_file.append(path, {**row, "seconds": round(started - before, 1)})
        print(row["id"], row.get("outcome") or row["cases"], file=sys.stderr, flush=True)

    bench = Bench(subject, grad, options.iterations, options.seed)
    statuses = Counter(case.status for case in bench.unmutated.cases)
    record({"id": name + " with gradients" * grad, "cases": dict(statuses)})
    if bench.unmutated.failed:  # every mutant would look killed
        print(bench.unmutated, file=sys.stderr)
        return
    facts = {"language": subject.language, "held_out": name in HELD_OUT}
    for mutant in mutants:
        record({"id": mutant.id, **facts, **bench.try_mutant(mutant, is_trusted=mutant.id in trusted)})


def _cpu_seconds():
    """Compilers are child processes."""
    return sum(os.times()[:4])
