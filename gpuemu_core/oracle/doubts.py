"""Reasons why an error beyond the budget may still be a correct kernel's, and so proves nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.oracle.budget import Budget
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem

# A gradient that magnifies rounding error k times this much may be k times over its budget.
_SENSITIVE = 32
_FLOAT16_NORMAL = 2.0**-14


@dataclass(frozen=True)
class Measured:
    """One output beside its budget."""

    dtype: str
    actual: np.ndarray
    error: np.ndarray
    limit: np.ndarray


def doubt(problem: Problem, precision: Precision, budget: Budget, outputs: Sequence[Measured]) -> str | None:
    if precision.replay:
        return None
    # A backward pass recomputes what the forward one rounded, and the mismatch is magnified again.
    if problem.gradient_of and all(
        np.all(each.error <= each.limit * max(1, budget.amplification(index) / _SENSITIVE))
        for index, each in enumerate(outputs)
    ):
        return "the gradient is too sensitive to rounding here"
    in_half = precision.unit >= dtypes.unit("float16")
    pairs = list(zip(outputs, problem.expected, strict=True))
    if any(_overflows(each, right, in_half) for each, right in pairs) and all(
        np.all((each.error <= each.limit) | ~np.isfinite(each.actual)) for each in outputs
    ):
        return "the result overflows its dtype, and steps on infinities give NaN"
    if in_half and all(
        np.all(each.error <= np.maximum(each.limit, _underflow(each, r))) for each, r in pairs
    ):
        return "the errors are below float16's normal range, where its steps underflow"
    return None


def _overflows(output: Measured, expected: np.ndarray, in_half: bool) -> bool:
    """Whether a right result is beyond the format in which the kernel computes it."""
    if output.dtype not in dtypes.DEFAULTS:
        return False
    largest = dtypes.largest(output.dtype if in_half else "float32")
    return bool((np.abs(expected[np.isfinite(expected)]) > largest).any())


def _underflow(output: Measured, expected: np.ndarray) -> float:
    """What any float16 step may lose, if most of the result is that small."""
    tiny = output.dtype == "float16" and 2 * np.sum(np.abs(expected) < _FLOAT16_NORMAL) > expected.size
    return _FLOAT16_NORMAL if tiny else 0.0
