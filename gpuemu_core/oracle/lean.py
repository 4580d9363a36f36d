"""A small error that most elements of a float32 result share. A budget is for the worst element, not the usual one."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.dtypes import FLOAT32_UNIT
from gpuemu_core.oracle.evidence import Evidence
from gpuemu_core.oracle.excuses import NATIVE_MARGIN
from gpuemu_core.oracle.precision import REPLAY_FLOOR

# What constants written to five decimals cost: 0.69315 for ln 2 is 68 roundings off, and 0.79788 for √(2/π) is 96.
_OUTER_CONSTANT, _INNER_CONSTANT = 80 * FLOAT32_UNIT, 100 * FLOAT32_UNIT
_WELL_CONDITIONED = 2.0**-14  # an element's budget, as a share of its size
_USUAL_SHARE = 1 / 8  # of its budget: more than the usual element of a right result needs
_FEWEST = 32  # distinct elements
_ROUNDS = 8
_STEP = 2.0**-20


@dataclass(frozen=True)
class Lean:
    output: int
    mask: np.ndarray
    limit: np.ndarray
    amount: float  # the usual relative error
    excess: float  # the error that half of the elements reach, as a multiple of what they may share


def find_lean(seen: Evidence, least: float = 1.0) -> Lean | None:
    """Whether half of the well-conditioned elements err the same way, by more than rounding or a short constant.

    With `least` below 1, by that share of it.
    """
    problem, precision = seen.problem, seen.precision
    is_fine = precision.unit == (REPLAY_FLOOR if precision.replay else FLOAT32_UNIT)
    if not is_fine or problem.is_deep or problem.skipped:
        return None
    found = (_lean_of(seen, index, least) for index, name in enumerate(seen.dtypes) if name == "float32")
    return next(filter(None, found), None)


def _lean_of(seen: Evidence, index: int, least: float) -> Lean | None:
    problem, budget, size = seen.problem, seen.budget, seen.problem.sizes[index]
    limit = (_OUTER_CONSTANT + budget.sum_error) * size
    if np.count_nonzero(seen.errors[index] > least * limit) < _FEWEST:
        return None
    expected = budget.expected[index]
    relative = (dtypes.widen(seen.outputs[index]) - expected) / expected

    def leaning(limit: np.ndarray) -> tuple[np.ndarray, float] | None:
        limit = np.maximum(limit, _USUAL_SHARE * budget.values[index])
        kept = seen.judged[index] & (budget.values[index] < _WELL_CONDITIONED * size)
        beyond = kept & (seen.errors[index] > least * limit)
        mask = max(beyond & (relative > 0), beyond & (relative < 0), key=np.count_nonzero)
        if np.count_nonzero(mask) < (needed := max(_FEWEST, math.ceil(np.count_nonzero(kept) / 2))):
            return None
        return mask, float(np.sort(seen.errors[index][mask] / limit[mask])[-needed])

    if leaning(limit) is None:
        return None
    for _ in budget.grow(range(_ROUNDS)):
        pass
    moved = problem.probe(
        [x * (1 + _STEP) if at in problem.curved else x for at, x in enumerate(problem.wide)]
    )
    if not moved:
        return None
    slope = np.abs(moved[index] - expected) / _STEP
    limit = np.maximum(limit, _INNER_CONSTANT * slope + budget.sum_error * size)
    if own := problem.at_working_precision(in_float32=True):
        limit = np.maximum(limit, NATIVE_MARGIN * np.abs(own[index] - expected))
    if (found := leaning(limit)) is None:
        return None
    mask, excess = found
    # Equal values round alike, and an approximation such as tanh.approx errs alike on close ones.
    values = np.unique(size[mask])
    if values.size < _FEWEST or values[-values.size // 10] < 2 * values[values.size // 10]:
        return None
    return Lean(index, mask, limit, float(np.median(relative[mask])), excess)
