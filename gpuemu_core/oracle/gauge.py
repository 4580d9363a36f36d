"""How near a result that passed is to failing. It never changes a verdict.

A pass's score does not say. A budget grows only until the errors fit, and the output's own last rounding, which
no kernel can avoid, may be nearly all of it. So here the budget is grown further, and that rounding is taken from
both sides: 0 is a correctly rounded result, and 1 is where it stops passing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.oracle import excuses
from gpuemu_core.oracle.budget import ROUNDS, least_error
from gpuemu_core.oracle.candidates import at_jumps
from gpuemu_core.oracle.evidence import Evidence
from gpuemu_core.oracle.lean import find_lean
from gpuemu_core.oracle.other_forms import OTHER_FORMS

_DOUBTFUL, _NEAR = 0.35, 0.5
# Probes only lower the figure, and they take time: so many rounds, while it is above this.
_STAGES = ((1, 0.1), (4, 0.25), (8, _DOUBTFUL), (ROUNDS, _NEAR))


def budget_used(seen: Evidence, scale: float) -> float:
    """`scale` is a calibration's."""
    gauge = _Gauge(seen)
    for rounds, enough in _STAGES:
        for _ in seen.budget.grow(range(rounds)):
            gauge.widen(excuses.calibrated.apply(seen, scale))
            if gauge.used() <= enough:
                break
    if gauge.used() > _DOUBTFUL:
        _allow_what_the_judge_would(gauge, seen, scale)
    lean = find_lean(seen, least=_NEAR) if scale == 1 else None
    return max(gauge.used(), min(lean.excess, 1.0) if lean else 0.0)


def tolerance_used(seen: Evidence) -> float:
    """Of limits that the user gave."""
    return _Gauge(seen).used()


def _allow_what_the_judge_would(gauge: _Gauge, seen: Evidence, scale: float) -> None:
    """The rules that a result meets only once it is over its budget."""
    gauge.leave_out(() if seen.problem.is_smooth else at_jumps(seen))
    for corner in excuses.CORNERS:
        gauge.leave_out(corner.apply(seen))
    limits = seen.limits = excuses.calibrated.apply(seen, scale)
    gauge.widen([limit * excuses.reference_margin(seen) for limit in limits])
    for form in OTHER_FORMS if all(map(dtypes.is_float, seen.dtypes)) else ():
        if gauge.used() > _DOUBTFUL and (more := form.apply(seen)):
            gauge.widen([limit + each for limit, each in zip(limits, more, strict=True)])


class _Gauge:
    """The elements that err by more than their last rounding. An integer is right or wrong, and never near."""

    def __init__(self, seen: Evidence) -> None:
        self._masks: list[np.ndarray] = []
        self._errors: list[np.ndarray] = []
        self._roundings: list[np.ndarray] = []
        self._shares: list[np.ndarray] = []
        is_rounded = seen.precision.rounds_output and not seen.precision.only_sums
        for error, expected, name in zip(seen.errors, seen.budget.expected, seen.dtypes, strict=True):
            rounding = np.full(error.shape, np.inf)
            if dtypes.is_float(name):
                rounding = np.asarray(dtypes.unit(name) * is_rounded * np.abs(expected) + least_error(name))
            self._masks.append(mask := np.asarray(error > rounding))
            self._roundings.append(rounding[mask])
            self._errors.append(error[mask] - rounding[mask])
            self._shares.append(np.ones(np.count_nonzero(mask)))
        self.widen(seen.limits)

    def used(self) -> float:
        return max(float(shares.max(initial=0)) for shares in self._shares)

    def widen(self, limits: Sequence[np.ndarray]) -> None:
        """Each element keeps the widest limit that it has been given."""
        for at, limit in enumerate(limits):
            room = np.broadcast_to(limit, self._masks[at].shape)[self._masks[at]] - self._roundings[at]
            self._shares[at] = np.fmin(self._shares[at], self._errors[at] / np.maximum(room, 0))

    def leave_out(self, masks: Sequence[np.ndarray]) -> None:
        for at, mask in enumerate(masks):
            self._shares[at][mask[self._masks[at]]] = 0
