"""Rules that let an element be further off than the probes allow, or leave it unjudged."""

from __future__ import annotations

import math

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.oracle.budget import FAINT_STEP, NUDGE, far_slope, ordinary_size
from gpuemu_core.oracle.candidates import Search, at_jumps
from gpuemu_core.oracle.evidence import Evidence, Masks, error_of, overflow
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.rule import rule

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
    return seen.score(floats=False) <= 1 and seen.score() <= reference_margin(seen)


def reference_margin(seen: Evidence) -> float:
    """The score that `like_the_reference` allows."""
    if not seen.native or seen.precision.is_float32:
        return 0.0
    return NATIVE_MARGIN * seen.score(seen.native_errors(), floats=True)


@rule("Kernels clamp or saturate NaN, infinite, huge and tiny inputs in different ways.")
def extreme_inputs(problem: Problem) -> Masks:
    return problem.moved_by_clamping


@rule("Where the reference is NaN, no value is the right one.")
def reference_nan(problem: Problem) -> Masks:
    return [] if problem.is_finite else [np.isnan(expected) for expected in problem.expected]


@rule("A textbook formula can overflow even float64 where a stable kernel does not.")
def reference_overflow(problem: Problem) -> Masks:
    return problem.overflowed


@rule("A run of only some blocks of a grid leaves the other blocks' elements uncomputed.")
def not_sampled(problem: Problem) -> Masks:
    return problem.skipped


UNJUDGEABLE = (not_sampled, extreme_inputs, reference_nan, reference_overflow)


@rule("Where the reference leaves the order of equal values open, a slot may hold what any order gives.")
def ties(seen: Evidence) -> Masks:
    if seen.problem.is_smooth or not seen.ties.sorts:
        return []
    doubtful = [
        error > np.minimum(limit, seen.budget.without_jumps(index, seen.budget.expected[index]))
        for index, (error, limit) in enumerate(zip(seen.errors, seen.limits, strict=True))
    ]
    found = Search(seen, doubtful, within_budget=False).run()
    seen.untried |= any(slots.open.any() for slots in found)
    return [
        slots.explained | slots.open | slots.tied & ~mask for slots, mask in zip(found, doubtful, strict=True)
    ]


@rule("At a tie or a corner of the reference, any subgradient is right.")
def subgradient(seen: Evidence) -> Masks:
    problem, budget, found = seen.problem, seen.budget, []
    # A shake may leave a tie's winner in place, but then its mirror image cannot.
    sides = map(budget.distances, budget.both_ways(FAINT_STEP) if problem.gradient_of else ())
    for index, jumps in enumerate(zip(*filter(None, sides), strict=True)):
        size, point = np.abs(budget.expected[index]), problem.wide[problem.gradient_of[index]]
        jump = np.max(jumps, axis=0)
        jumped = jump > 2.0**-12 * (size + np.nanmean(size) + NUDGE)
        # Of many tied elements, two shakes show two winners. What the others could get is of that size.
        possible = seen.errors[index] <= seen.limits[index] + 4 * jump.max(initial=0)
        found.append(np.isin(point, point[jumped]) & (possible | np.isinf(problem.expected[index])))
    return found


def hold_to_candidates(seen: Evidence) -> None:
    """Take back what a jump or a corner allowed from each element that holds neither side's value."""
    doubtful, budget = at_jumps(seen), seen.budget
    for index, corner in enumerate(seen.excused.get(subgradient.name, ())):
        expected = budget.expected[index]
        actual = overflow.apply(seen.outputs[index], expected, seen.dtypes[index])
        error = error_of(actual, expected, corner & np.isfinite(seen.problem.expected[index]))
        doubtful[index] |= error > seen.limits[index] + budget.without_jumps(index, expected)
    for slots in Search(seen, doubtful, within_budget=True).run() if any(map(np.any, doubtful)) else ():
        seen.untried |= bool(seen.ties.sorts and (slots.open & (slots.changes > 0)).any())
        if slots.refuted.any():
            seen.hold_to(slots.index, slots.refuted, budget.without_jumps(slots.index, slots.expected))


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
