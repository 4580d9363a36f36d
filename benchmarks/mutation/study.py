"""Running the study: each unmutated op first, then its mutants."""

import sys
import time
from collections import Counter

from benchmarks.mutation import rows as row_file
from benchmarks.mutation.mutants import draw, population
from benchmarks.mutation.subjects import SUBJECTS
from benchmarks.mutation.testing import Bench
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.options import Options

# gpuemu's rules were changed after seeing this draw's survivors: how many for each operator, and the seed.
TUNING_DRAW = (55, 0)


def _matching(mutants, text):
    if not (found := [mutant for mutant in mutants if text in mutant.id]):
        raise UsageError(f"no mutant's id contains {text!r}; the ops are {', '.join(SUBJECTS)}")
    return found


def choose(per_operator=None, seed=0, text=""):
    mutants = population(SUBJECTS.values())
    if per_operator is not None and per_operator < 1:
        raise UsageError(f"--per-operator must be at least 1, not {per_operator}")
    return _matching(draw(mutants, per_operator, seed) if per_operator else mutants, text)


def changed_lines(text):
    shown = []
    for mutant in _matching(population(SUBJECTS.values()), text):
        original = SUBJECTS[mutant.subject].jit_function(mutant.kernel).src
        pairs = zip(original.split("\n"), mutant.source.split("\n"), strict=True)
        shown += [mutant.id, *(f"- {old.strip()}\n+ {new.strip()}" for old, new in pairs if old != new)]
    return "\n".join(shown)


def run(path, mutants, iterations):
    """Measure each mutant that `path` has no row for."""
    iterations = Options.parse({"iterations": iterations}).iterations
    measured, tuned_on = row_file.resume(path), {mutant.id for mutant in choose(*TUNING_DRAW)}
    for subject in SUBJECTS.values():
        own = [mutant for mutant in mutants if mutant.subject == subject.name and mutant.id not in measured]
        for grad in (False, True):
            if some := [mutant for mutant in own if (mutant.kernel in subject.backward) == grad]:
                for row in _rows(Bench(subject, grad, iterations), grad, some):
                    row_file.append(path, {**row, "tuning": True} if row["id"] in tuned_on else row)
                    print(row["id"], row.get("outcome") or row["cases"], file=sys.stderr, flush=True)


def _rows(bench, grad, mutants):
    statuses = Counter(case.status for case in bench.unmutated.cases)
    asked = bench.unmutated.header.options["iterations"]
    length = {} if asked == Options.iterations else {"iterations": asked}
    name = bench.subject.name + " with gradients" * grad + f", {asked} cases" * bool(length)
    yield {"id": name, "cases": dict(statuses), **length}
    if bench.unmutated.failed:  # every mutant would look killed
        print(bench.unmutated, file=sys.stderr)
        return
    for mutant in mutants:
        started = time.process_time()
        yield {
            "id": mutant.id,
            **bench.try_mutant(mutant),
            **length,
            "seconds": round(time.process_time() - started, 1),
        }
