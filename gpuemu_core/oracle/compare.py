"""Comparing outputs with a problem's reference, under a budget."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import Kind
from gpuemu_core.model.severity import PATTERN
from gpuemu_core.model.verdict import Comparison, Element, Verdict, failed, inconclusive
from gpuemu_core.oracle import doubts, excuses, gauge
from gpuemu_core.oracle.budget import ROUNDS, clip
from gpuemu_core.oracle.evidence import Evidence, error_of, scores
from gpuemu_core.oracle.lean import find_lean
from gpuemu_core.oracle.other_forms import OTHER_FORMS
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.shortcuts import GROSS, GROSS_ELEMENTS, plainly_right, wild_limits

_FIRST_ROUNDS = 2  # After these, gross errors fail without the remaining ones.
_MEASURING_ROUNDS = 8


@dataclass(frozen=True)
class Tolerance:
    """Overrides of the budget. With `atol` or `rtol`, the rule is `atol + rtol·|r|` and nothing is probed."""

    atol: float | None = None
    rtol: float | None = None
    scale: float = 1.0  # multiplies the budget that the oracle works out
    replay_scale: float = 1.0  # the same for the kernel's float64 replay
    # Any finite error passes, and `details` gives its size after a fixed number of probes.
    measuring: bool = False
    quick: int = 0  # only so many rounds of probes: enough to confirm a pass, never on its own to accuse
    sums_drift: bool = True  # False leaves out the room for a long sum, as a float64 replay does
    is_brief: bool = False  # A failure only repeats an earlier one, and needs no diagnosis.
    is_live: bool = False  # An error of scale fails, even within every element's budget.
    has_jumps: bool = True  # False lets an element at a jump lie anywhere between its sides.
    gauges: bool = False  # A pass says how near it is to failing, which takes more probes.

    @property
    def is_plain(self) -> bool:
        return replace(self, is_live=False, is_brief=False, has_jumps=True, gauges=False) == Tolerance()

    @property
    def is_explicit(self) -> bool:
        return self.atol is not None or self.rtol is not None


def compare(
    problem: Problem,
    outputs: Sequence[np.ndarray],
    precision: Precision,
    tolerance: Tolerance | None = None,
    output_dtypes: Sequence[str] | None = None,
) -> Verdict:
    """`outputs` must have the reference's shapes. `output_dtypes` is for outputs that are held wider."""
    with np.errstate(all="ignore"):
        names = list(output_dtypes or [output.dtype.name for output in outputs])
        tolerance = tolerance or Tolerance()
        precision = precision if tolerance.sums_drift else replace(precision, drift=0)
        uses_budget = tolerance.scale >= 1 and not (tolerance.is_explicit or tolerance.measuring)

        @functools.cache
        def evidence() -> Evidence:
            seen = Evidence(problem, outputs, names, precision)
            seen.budget.widened = max(1.0, tolerance.scale)
            return seen

        verdict = plainly_right(problem, outputs, names, precision) if uses_budget else None
        verdict = _verdict(evidence(), tolerance) if verdict is None else verdict
        if verdict.ok and tolerance.gauges:
            with contextlib.suppress(MemoryError):  # The pass stands without its figure.
                seen, is_given = evidence(), tolerance.is_explicit
                used = gauge.tolerance_used(seen) if is_given else gauge.budget_used(seen, tolerance.scale)
                return verdict.noting(budget_used=used)
        return verdict


def scores_of(comparison: Comparison) -> np.ndarray:
    """Each element's error as a multiple of its budget. Above 1 is wrong."""
    with np.errstate(all="ignore"):
        actual = clip(comparison.actual, comparison.actual.dtype.name)
        return scores(
            error_of(actual, comparison.expected, np.isfinite(comparison.budget)), comparison.budget
        )


def rejudge(comparison: Comparison) -> Verdict:
    """The verdict that a stored comparison gives, with no reference at hand."""
    if (found := scores_of(comparison)).max(initial=0) > 1:
        return _failure(comparison, found)
    return inconclusive("the stored output shows no error beyond its budget")


def _verdict(seen: Evidence, tolerance: Tolerance) -> Verdict:
    def fits(rounds: range) -> bool:
        for _ in seen.budget.grow(rounds, seen.unfit):
            seen.limits = excuses.calibrated.apply(seen, tolerance.scale)
            if not seen.unfit():
                return True
        return False

    for rule in excuses.UNJUDGEABLE:
        seen.excuse(rule.name, rule.apply(seen.problem))
    if not any(mask.any() for mask in seen.judged):
        reason = "the reference is not finite anywhere" if seen.excused else "the output is empty"
        if any(mask.all() for mask in seen.problem.skipped):
            reason = "the sampled blocks completed no element"
        return _counted(seen, inconclusive(reason)).needing(*list(seen.excused)[:1])
    if tolerance.is_explicit:
        seen.limits = excuses.given_tolerance.apply(seen, tolerance.atol or 0.0, tolerance.rtol or 0.0)
        return _passed(seen, excuses.given_tolerance.name) if seen.score() <= 1 else _failed(seen)
    if tolerance.is_brief and tolerance.scale == 1 and (limits := wild_limits(seen)) is not None:
        seen.limits = limits
        return _failed(seen)
    if tolerance.quick:
        return _passed(seen) if fits(range(tolerance.quick)) and _holds_candidates(seen) else _failed(seen)
    if tolerance.measuring and (measured := _measured(seen)) is not None:
        return measured
    is_gross = False
    if not fits(range(_FIRST_ROUNDS)):
        seen.excuse(excuses.ties.name, excuses.ties.apply(seen))
        if not (is_gross := _is_gross(seen)):
            fits(range(_FIRST_ROUNDS, ROUNDS))
    for each in excuses.CORNERS if seen.unfit() else ():
        seen.excuse(each.name, each.apply(seen))
    if seen.unfit() and (form := _in_another_form(seen)):
        return _passed(seen, form)
    is_near = not is_gross and seen.unfit() > 0 and excuses.near_miss.apply(seen)
    last_rounds = is_near and fits(range(ROUNDS, 3 * ROUNDS))
    if _holds_candidates(seen) if tolerance.has_jumps else not seen.unfit():
        verdict = _passed(seen).needing(*[excuses.near_miss.name] * last_rounds)
        leaning = _leaning(seen) if verdict.ok and tolerance.scale == 1 else None
        return verdict if leaning is None else leaning
    if is_near and not seen.refuted and _rounding_decides(seen):
        return _unjudged(seen, "rounding alone decides the elements that differ", excuses.near_miss.name)
    return _appeal(seen)


def _rounding_decides(seen: Evidence) -> bool:
    """Where it picks the winner of a softmax, no number of probes is sure to meet every outcome."""
    for index, (error, limit) in enumerate(zip(seen.errors, seen.limits, strict=True)):
        size, unfit = seen.problem.sizes[index], error > limit
        moved = np.broadcast_to(seen.budget.near(index), unfit.shape)[unfit]
        if (moved < size.mean(where=np.isfinite(size)) / 2).any():
            return False
    return True


def _in_another_form(seen: Evidence) -> str | None:
    """The rule, if any, whose form of the function would err so. The limits are then that form's."""
    limits = seen.limits
    for form in OTHER_FORMS if all(map(dtypes.is_float, seen.dtypes)) else ():
        if more := form.apply(seen):
            seen.limits = [limit + each for limit, each in zip(limits, more, strict=True)]
            if not seen.unfit():
                return form.name
            seen.limits = limits
    return None


def _leaning(seen: Evidence) -> Verdict | None:
    if (lean := find_lean(seen)) is None:
        return None
    seen.hold_to(lean.output, lean.mask, lean.limit)
    how = f"{abs(lean.amount):.2g} too {'large' if lean.amount > 0 else 'small'}"
    return _failed(seen).noting(drift=f"as if the result were {how}", scaled=seen.problem.names[lean.output])


def _holds_candidates(seen: Evidence) -> bool:
    """Whether every element fits, once those at a jump are held to the values on its sides."""
    if seen.unfit():
        return False
    if not (seen.precision.replay or seen.problem.is_smooth):
        excuses.hold_to_candidates(seen)
    return not seen.refuted or seen.score() <= 1


def _measured(seen: Evidence) -> Verdict | None:
    """None where an error has no size, as with a NaN or a wrong integer."""
    for _ in seen.budget.grow(range(_MEASURING_ROUNDS)):
        seen.limits = seen.budget.values
    if seen.score() > 1:
        seen.excuse(excuses.subgradient.name, excuses.subgradient.apply(seen))
    if not math.isfinite(score := seen.score()):
        return None
    sizes = [np.where(mask, np.abs(r), 0) for mask, r in zip(seen.judged, seen.budget.expected, strict=True)]
    error, magnitude = (max(float(each.max(initial=0)) for each in all_) for all_ in (seen.errors, sizes))
    return _passed(seen).noting(score=score, error=error, magnitude=magnitude)


def _is_gross(seen: Evidence) -> bool:
    def count(allowance: Sequence[np.ndarray | float]) -> int:
        triples = zip(seen.errors, seen.limits, allowance, strict=True)
        return sum(int((error > GROSS * limit + 2 * more).sum()) for error, limit, more in triples)

    if not all(map(dtypes.is_float, seen.dtypes)) or count([0.0] * len(seen.errors)) < GROSS_ELEMENTS:
        return False
    return count(seen.budget.reach()) >= GROSS_ELEMENTS


def _appeal(seen: Evidence) -> Verdict:
    """The probes did not cover the errors. These rules cost more, or prove less."""
    for doubt in () if seen.precision.replay or seen.refuted else doubts.OF_A_FAILURE:
        if reason := doubt.apply(seen):
            return _unjudged(seen, reason, doubt.name)
    for each in excuses.OF_THE_REFERENCE:
        seen.excuse(each.name, each.apply(seen))
    if reason := doubts.reference_misses.apply(seen):
        return _unjudged(seen, reason, doubts.reference_misses.name)
    if (score := seen.score()) <= 1:
        return _passed(seen)
    if excuses.like_the_reference.apply(seen):
        seen.limits = [limit * score for limit in seen.limits]
        return _passed(seen, excuses.like_the_reference.name)
    return _failed(seen)


def _passed(seen: Evidence, widened_by: str = excuses.calibrated.name) -> Verdict:
    """`widened_by` is the rule that set the limits, where they are not the budget."""
    for doubt in doubts.OF_A_PASS:
        if reason := doubt.apply(seen):
            return _unjudged(seen, reason, doubt.name)
    if seen.precision.replay:  # Nobody is shown this verdict, and naming its rules takes time.
        return _counted(seen, Verdict("pass", score=seen.score()))
    needed = list(seen.needed_excuses())
    for index, (error, budget) in enumerate(zip(seen.errors, seen.budget.values, strict=True)):
        if seen.limits is not seen.budget.values and (error > budget).any():
            needed.append(widened_by)
        if widened_by != excuses.given_tolerance.name:
            needed += seen.budget.needed(index, error)
    return _counted(seen, Verdict("pass", score=seen.score())).needing(*needed)


def _unjudged(seen: Evidence, reason: str, rule: str) -> Verdict:
    return _counted(seen, inconclusive(reason)).needing(rule, *seen.needed_excuses())


def _counted(seen: Evidence, verdict: Verdict) -> Verdict:
    swallowed = seen.excused and any(
        (np.isnan(expected) & np.isfinite(output)).any()
        for expected, output in zip(seen.problem.expected, seen.outputs, strict=True)
    )
    return replace(
        verdict,
        total=sum(mask.size for mask in seen.judged),
        judged=sum(int(np.count_nonzero(mask)) for mask in seen.judged),
        warnings=("the kernel returns finite values where the reference is NaN",) if swallowed else (),
    )


def _failed(seen: Evidence) -> Verdict:
    found = list(map(scores, seen.errors, seen.limits))
    index = int(np.argmax([values.max(initial=0) > 1 for values in found]))
    budget = np.where(seen.judged[index], seen.limits[index], np.inf)
    comparison = Comparison(
        seen.problem.names[index], seen.outputs[index], seen.budget.expected[index], budget
    )
    return _failure(comparison, found[index])


def _failure(comparison: Comparison, scores: np.ndarray) -> Verdict:
    wrong = scores > 1
    actual = comparison.actual
    at = tuple(map(int, np.unravel_index(int(np.argmax(scores)), scores.shape)))
    worst = Element(at, float(actual[at]), float(comparison.expected[at]), float(comparison.budget[at]))
    count, score = int(wrong.sum()), float(scores[at])
    kind: Kind = "mismatch"
    digits = ".7g" if dtypes.is_float(actual.dtype) else ".17g"
    summary = f"{count} of {wrong.size} elements wrong"
    if dtypes.is_float(actual.dtype):
        if broken := int((~np.isfinite(actual[wrong])).sum()):
            kind, summary = "non_finite", f"{summary}, {broken} of them NaN or infinite"
        elif math.isfinite(score):
            summary += f", worst {score:.3g}× its budget"
    message = f"{summary}: {comparison.name}{list(at)} is {worst.actual:{digits}}, expected {worst.expected:{digits}}"
    return failed(
        kind,
        message + (f" ± {worst.budget:.2g}" if worst.budget else ""),
        score=score,
        total=wrong.size,
        judged=int(np.isfinite(comparison.budget).sum()),
        wrong=count,
        output=comparison.name,
        worst=worst,
        details=_extent(comparison, wrong),
        comparison=comparison,
    )


def _extent(comparison: Comparison, wrong: np.ndarray) -> dict[str, Any]:
    """What a severity is made from. An element near zero is measured against the output's mean size."""
    sizes = np.abs(comparison.expected.astype(np.float64, copy=False))
    judged = sizes[np.isfinite(comparison.budget) & np.isfinite(sizes)]
    expected = comparison.expected[wrong].astype(np.float64)
    with np.errstate(all="ignore"):
        error = comparison.actual[wrong].astype(np.float64) - expected
        relative = float(
            np.max(np.abs(error) / np.maximum(sizes[wrong], judged.mean() if judged.size else 0), initial=0)
        )
        is_one_sided = any((side > 0).all() or (side < 0).all() for side in (error, error * expected))
    found: dict[str, Any] = {"relative_error": relative} if math.isfinite(relative) else {}
    return found | ({"one_sided": True} if is_one_sided and error.size >= PATTERN else {})
