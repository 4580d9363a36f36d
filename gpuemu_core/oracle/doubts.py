"""Rules by which a case proves nothing. Each gives its reason, or None."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.oracle.evidence import Evidence
from gpuemu_core.oracle.excuses import NATIVE_MARGIN, reference_breaks
from gpuemu_core.oracle.rule import rule

# A gradient that magnifies rounding error k times this much may be k times over its budget.
_SENSITIVE = 32
_FLOAT16_NORMAL = 2.0**-14


@rule("A backward pass recomputes what the forward pass rounded, and magnifies the difference again.")
def sensitive_gradient(seen: Evidence) -> str | None:
    if seen.problem.gradient_of and all(
        np.all(error <= limit * max(1, seen.budget.amplification(index) / _SENSITIVE))
        for index, (error, limit) in enumerate(zip(seen.errors, seen.limits, strict=True))
    ):
        return "the gradient is too sensitive to rounding here"
    return None


@rule("Once a right result overflows the format that the kernel computes in, later steps give NaN.")
def nan_after_overflow(seen: Evidence) -> str | None:
    def overflows(expected: np.ndarray, dtype: str) -> bool:
        largest = dtypes.largest(dtype if seen.precision.in_half else "float32")
        return bool((np.abs(expected[np.isfinite(expected)]) > largest).any())

    results = zip(seen.problem.expected, seen.dtypes, strict=True)
    if any(dtype in dtypes.DEFAULTS and overflows(expected, dtype) for expected, dtype in results) and all(
        np.all((error <= limit) | ~np.isfinite(output))
        for error, limit, output in zip(seen.errors, seen.limits, seen.outputs, strict=True)
    ):
        return "the result overflows its dtype, and steps on infinities give NaN"
    return None


@rule(
    "Where a result or a product of inputs is below float16's normal range, a float16 step may lose that much."
)
def float16_underflow(seen: Evidence) -> str | None:
    problem = seen.problem
    if not seen.precision.in_half or "float16" not in seen.dtypes:
        return None
    least_two = sorted(_usual_size(problem.wide[index]) for index in problem.floats)[:2]
    # A backward pass may spread the product over a row, as a softmax's does, before it adds the row up.
    shares = max((n for x in problem.inputs for n in x.shape), default=1) if problem.gradient_of else 1

    def lost(expected: np.ndarray, dtype: str) -> float:
        if dtype != "float16":
            return 0.0
        if 2 * np.sum(np.abs(expected) < _FLOAT16_NORMAL) > expected.size:
            return _FLOAT16_NORMAL
        # A subnormal step is off by a fixed amount, which grows as the product does on its way to the result.
        gain = _usual_size(expected) / math.prod(least_two) if len(least_two) > 1 else 0.0
        return min(_FLOAT16_NORMAL, shares * gain * dtypes.smallest(dtype))

    losses = map(lost, problem.expected, seen.dtypes)
    if all(
        np.all(error <= np.maximum(limit, loss))
        for error, limit, loss in zip(seen.errors, seen.limits, losses, strict=True)
    ):
        return "the errors are below float16's normal range, where its steps underflow"
    return None


def _usual_size(values: np.ndarray) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if sizes.size else 1.0


OF_A_FAILURE = (sensitive_gradient, nan_after_overflow, float16_underflow)


@rule("The reference's own code misses the budget too, and the kernel is at most four times worse.")
def reference_misses(seen: Evidence) -> str | None:
    if not seen.native:
        return None
    score, own_score = seen.score(), seen.score(seen.native_errors(), floats=True)
    margin = 1 if seen.precision.is_float32 and own_score <= 1 else NATIVE_MARGIN
    misses = reference_breaks.name in seen.excused or min(score, own_score) > 1
    # An integer earns no margin.
    if misses and score <= max(1, margin * own_score) and seen.score(floats=False) <= 1:
        return "the reference itself misses the budget at the kernel's precision"
    return None


@rule("A backward pass that starts from a result that overflowed float16 gives NaN.")
def overflowed_forward(
    verdict: Verdict, inputs: Mapping[str, Any], outputs: Sequence[np.ndarray]
) -> str | None:
    if (
        verdict.kind == "non_finite"
        and verdict.cause != "logic"
        and any(output.dtype == np.float16 and np.isinf(output).any() for output in outputs)
        and all(np.isfinite(value).all() for value in inputs.values() if isinstance(value, np.ndarray))
    ):
        return "the result that the backward pass starts from overflows float16"
    return None


@rule("A case that an output of zeros would pass too shows nothing of the kernel.")
def zeros_would_pass(seen: Evidence) -> str | None:
    ranged = zip(seen.problem.sizes, seen.limits, seen.budget.in_range, strict=True)
    if not seen.excused and any(fits and (size > limit).any() for size, limit, fits in ranged):
        return None
    if seen.score(seen.errors_of([np.zeros_like(expected) for expected in seen.budget.expected])) <= 1:
        return "an output of all zeros would have passed too"
    return None


@rule("The probes would take a reference's randomness for rounding error.")
def random_reference(seen: Evidence) -> str | None:
    if not seen.problem.is_builtin and seen.budget.is_wide() and seen.problem.is_random:
        return "the reference gives other results on a second call"
    return None


@rule("A value that none of the tie-breaks tried gives may be that of one not tried.")
def untried_ties(seen: Evidence) -> str | None:
    return "there are too many ties to tell whether one of them gives this result" if seen.untried else None


OF_A_PASS = (zeros_would_pass, random_reference, untried_ties)
