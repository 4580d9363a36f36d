"""Rules that let an element be further off than the probes allow, or leave it unjudged."""

from __future__ import annotations

import math

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.oracle.budget import NUDGE, far_slope, ordinary_size
from gpuemu_core.oracle.evidence import Evidence, Masks
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.rule import rule
from gpuemu_core.oracle.ties import tie_breaks

# How much worse than the reference's own code, at the same precision, a kernel may be.
NATIVE_MARGIN = 4
_NEAR = 2


@rule("The user's `atol` and `rtol` replace the budget.")
def given_tolerance(seen: Evidence, atol: float, rtol: float) -> list[np.ndarray]:
    return [
        np.asarray((atol + rtol * np.abs(expected)) * dtypes.is_float(name))
        for name, expected in zip(seen.dtypes, seen.budget.expected, strict=True)
    ]


@rule("A calibration scales the budget to fit kernels that the user trusts.")
def calibrated(seen: Evidence, scale: float) -> list[np.ndarray]:
    return seen.budget.values if scale == 1 else [values * scale for values in seen.budget.values]


@rule("Half steps take the reference far from linear, so an error within twice its budget earns more probes.")
def near_miss(seen: Evidence) -> bool:
    return seen.precision.in_half and seen.score() < _NEAR


@rule("A kernel not known to compute in float32 may err four times as much as the reference's own code.")
def like_the_reference(seen: Evidence) -> bool:
    if not seen.native or seen.precision.is_float32 or seen.score(floats=False) > 1:
        return False
    return seen.score() <= NATIVE_MARGIN * seen.score(seen.native_errors(), floats=True)


@rule("Kernels clamp or saturate NaN, infinite, huge and tiny inputs in different ways.")
def extreme_inputs(problem: Problem) -> Masks:
    return problem.moved_by_clamping


@rule("Where the reference is NaN, no value is the right one.")
def reference_nan(problem: Problem) -> Masks:
    return [np.isnan(expected) for expected in problem.expected]


@rule("A textbook formula can overflow even float64 where a stable kernel does not.")
def reference_overflow(problem: Problem) -> Masks:
    return problem.overflowed


UNJUDGEABLE = (extreme_inputs, reference_nan, reference_overflow)


@rule("Where the reference leaves the order of equal values open, any order is right.")
def ties(seen: Evidence) -> Masks:
    return tie_breaks(seen.problem, seen.outputs, seen.budget.jitter)


@rule("At a tie or a corner of the reference, any subgradient is right.")
def subgradient(seen: Evidence) -> Masks:
    problem, budget = seen.problem, seen.budget
    found = [np.zeros(expected.shape, bool) for expected in budget.expected]
    # A shake may leave a tie's winner in place, but then its mirror image cannot.
    for inputs in budget.both_ways(2.0**-34) if problem.gradient_of else ():
        for index, jump in enumerate(budget.distances(inputs)):
            expected, point = budget.expected[index], problem.wide[problem.gradient_of[index]]
            jumped = jump > 2.0**-12 * (np.abs(expected) + np.nanmean(np.abs(expected)) + NUDGE)
            found[index] |= np.isin(point, point[jumped])
    return found


@rule("Where the reference is zero at every probe, a kernel's terms may cancel to a rounding error.")
def residue(seen: Evidence) -> Masks:
    """As in a divergence over one class, or the gradient of a first gate taken as a running sum of x·dx."""
    problem, budget, found = seen.problem, seen.budget, []
    products = [problem.wide[at] * r for at, r in zip(problem.gradient_of, budget.expected, strict=False)]
    flowing = math.sqrt(sum(np.square(each).sum(where=np.isfinite(each)) for each in products))
    for expected, terms, error, name in zip(
        budget.expected, budget.terms, seen.errors, seen.dtypes, strict=True
    ):
        zero = (expected == 0) & (terms[far_slope.name] == 0) & (terms[ordinary_size.name] == 0)
        level = max(flowing, math.prod(problem.magnitudes.values()) if zero.all() else 0)
        # Whatever is left must be small beside the output's other elements, or it is a leak.
        others = np.abs(expected[(expected != 0) & np.isfinite(expected)])
        left = min(budget.delta * level, others.mean() / 4 if others.size else math.inf)
        found.append(np.asarray(error < zero * dtypes.is_float(name) * left))
    return found


CORNERS = (subgradient, residue)


@rule("Where the reference's own code gives NaN or infinity at the kernel's precision, so may the kernel.")
def reference_breaks(seen: Evidence) -> Masks:
    triples = zip(seen.native, seen.native_errors(), seen.limits, strict=False)
    return [~np.isfinite(own) & (error > limit) for own, error, limit in triples]


@rule("An integer may be the very one that the reference's own code gives at the kernel's precision.")
def rounded_integer(seen: Evidence) -> Masks:
    return [
        np.asarray((output == own) & (own != expected) & (not dtypes.is_float(name)))
        for own, output, expected, name in zip(
            seen.native, seen.outputs, seen.budget.expected, seen.dtypes, strict=False
        )
    ]


OF_THE_REFERENCE = (reference_breaks, rounded_integer)
