"""Verdicts that need next to no probes: outputs that are right to rounding, and ones that are nothing like right."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.oracle.budget import least_error, relative_error
from gpuemu_core.oracle.evidence import Evidence
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem

_CHUNK = 2**14  # elements that stay in the cache, and after which a miss costs little
GROSS, GROSS_ELEMENTS = 64, 8
# A float64 run errs only by its constants, and inputs up to this size magnify that to far less than this share.
_MODEST, _WILD_SHARE = 2.0**10, 2.0**-8


def plainly_right(
    problem: Problem, outputs: Sequence[np.ndarray], names: Sequence[str], precision: Precision
) -> Verdict | None:
    """A pass that needs no rule and no probe, in one sweep. None leaves the case open."""
    if problem.skipped:
        return None
    score, is_telling = 0.0, False
    relative = relative_error(precision, precision.unit if precision.replay else precision.summing)
    for output, expected, name in zip(outputs, problem.expected, names, strict=True):
        if not dtypes.is_float(name):
            if dtypes.is_float(expected.dtype) or not np.array_equal(output, expected):
                return None
            is_telling = is_telling or bool(expected.any())
            continue
        share, least = relative + dtypes.unit(name) * precision.rounds_output, least_error(name)
        actual, right = output.reshape(-1), expected.reshape(-1)
        for start in range(0, right.size, _CHUNK):
            wanted = right[start : start + _CHUNK]
            limit = np.abs(wanted, dtype=np.float64)
            top = limit.max()
            limit *= share
            limit += least
            error = dtypes.widen(actual[start : start + _CHUNK]) - wanted
            error /= limit
            worst = float(np.abs(error, out=error).max())
            if not (worst <= 1 and top < dtypes.largest(name) / 2):
                return None
            score, is_telling = max(score, worst), is_telling or top > share * top + least
    if not is_telling or problem.has_extremes:
        return None
    total = sum(output.size for output in outputs)
    return Verdict("pass", score=score, total=total, judged=total)


def wild_limits(seen: Evidence) -> list[np.ndarray] | None:
    """Limits above anything that more probes could earn a float64 run, if many elements are beyond even those."""
    problem, budget = seen.problem, seen.budget
    if not seen.precision.replay or seen.excused or max(problem.magnitudes.values(), default=0) > _MODEST:
        return None

    def are_missed(limits: Sequence[float]) -> bool:
        counts = (np.count_nonzero(error > limit) for error, limit in zip(seen.errors, limits, strict=True))
        return bool(sum(counts) >= GROSS_ELEMENTS)

    limits = [max(_WILD_SHARE, GROSS * budget.delta) * max(1, top) for top in problem.tops]
    if not are_missed(limits):
        return None
    # The most that any element moves stands for all: a single draw may leave one element where it is.
    moves = budget.distances(budget.shaken(budget.delta)) if problem.is_smooth else budget.reach()
    if not moves:
        return None
    gain = GROSS if problem.is_smooth else GROSS / 8
    limits = [limit + gain * float(move.max(initial=0)) for limit, move in zip(limits, moves, strict=True)]
    if not are_missed(limits) or (not problem.is_smooth and seen.ties.sorts):
        return None
    return [np.full(error.shape, limit) for error, limit in zip(seen.errors, limits, strict=True)]
