"""Outputs beside their reference and budget: what the rules look at, and which of them were needed."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.oracle.budget import Budget, clip
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.rule import rule
from gpuemu_core.oracle.ties import TieBreaks

Masks = Sequence[np.ndarray]  # one for each output, or none at all


@rule("A result beyond its dtype's range may be infinite or saturated.")
def overflow(actual: np.ndarray, expected: np.ndarray, dtype: str) -> np.ndarray:
    actual = clip(actual, dtype)
    if dtype != "float8_e4m3fn":
        return actual
    # The format has no infinity: a cast that does not saturate overflows to NaN.
    return np.where(np.isnan(actual) & (np.abs(expected) >= dtypes.largest(dtype)), expected, actual)


class Evidence:
    """Each list has one entry for each output. An excused element has no error."""

    def __init__(
        self, problem: Problem, outputs: Sequence[np.ndarray], names: Sequence[str], precision: Precision
    ) -> None:
        self.problem, self.outputs, self.dtypes, self.precision = problem, outputs, names, precision
        self.budget = Budget(problem, names, precision)
        self.judged = [np.ones(expected.shape, bool) for expected in problem.expected]
        self.errors = self.errors_of(outputs)
        self.limits: Sequence[np.ndarray] = self.budget.values
        self.excused: dict[str, Masks] = {}
        self.refuted = False  # some element at a jump holds the value of neither side
        self.untried = False  # some element is tied in more ways than were tried, and none gave its value

    def errors_of(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._error_of(index, output) for index, output in enumerate(outputs)]

    def _error_of(self, index: int, output: np.ndarray) -> np.ndarray:
        expected, judged = self.budget.expected[index], self.judged[index]
        if (error := self.budget.plain_distance(index, output)) is None:
            return error_of(overflow.apply(output, expected, self.dtypes[index]), expected, judged)
        return error if judged.all() else np.where(judged, error, 0.0)

    def unfit(self) -> int:
        """How many elements are beyond their limits."""
        pairs = zip(self.errors, self.limits, strict=True)
        return sum(int(np.count_nonzero(error > limit)) for error, limit in pairs)

    def score(self, errors: Sequence[np.ndarray] | None = None, *, floats: bool | None = None) -> float:
        """The largest error as a multiple of its limit; with `floats`, in that sort of output alone."""
        triples = zip(errors or self.errors, self.limits, self.dtypes, strict=True)
        return max(
            (
                float(np.fmax.reduce(error / limit, axis=None, initial=0))
                for error, limit, dtype in triples
                if floats in (None, dtypes.is_float(dtype))
            ),
            default=0.0,
        )

    def excuse(self, name: str, masks: Masks) -> None:
        if any(mask.any() for mask in masks):
            self.excused[name] = masks
            self.judged = [judged & ~mask for judged, mask in zip(self.judged, masks, strict=True)]
            self.errors = [np.where(mask, 0.0, error) for error, mask in zip(self.errors, masks, strict=True)]

    def hold_to(self, index: int, mask: np.ndarray, limit: np.ndarray) -> None:
        """Judge these elements after all, and by this limit."""
        self.refuted, self.judged[index] = True, self.judged[index] | mask
        self.errors = self.errors_of(self.outputs)
        self.limits = [
            np.where(mask, limit, old) if at == index else old for at, old in enumerate(self.limits)
        ]

    @functools.cached_property
    def ties(self) -> TieBreaks:
        return TieBreaks(self.problem, self.budget.jitter().underflow)

    @functools.cached_property
    def native(self) -> list[np.ndarray]:
        """What the reference's own code gives at the kernel's precision; empty if that is not known."""
        if self.precision.replay:
            return []
        return self.problem.at_working_precision(in_float32=self.precision.is_float32)

    def native_errors(self) -> list[np.ndarray]:
        return self.errors_of(
            [
                values.astype(dtypes.to_numpy(name)) if dtypes.is_differentiable(name) else values
                for values, name in zip(self.native, self.dtypes, strict=False)
            ]
        )

    def needed_excuses(self) -> Iterator[str]:
        """For each element that is beyond its limit as it stands, the first rule that excused it."""
        for index, (output, expected) in enumerate(zip(self.outputs, self.problem.expected, strict=True)):
            if not self.excused and (self.budget.in_range[index] or not dtypes.is_float(self.dtypes[index])):
                continue
            beyond = (output != expected) & ~(error_of(output, expected, True) <= self.limits[index])
            for name, masks in self.excused.items():
                if (beyond & masks[index]).any():
                    yield name
                beyond &= ~masks[index]
            if (beyond & (self.errors[index] <= self.limits[index])).any():
                yield overflow.name


def error_of(actual: np.ndarray, expected: np.ndarray, judged: np.ndarray | bool) -> np.ndarray:
    error = np.abs(actual.astype(np.float64, copy=False) - expected)
    if not dtypes.is_float(actual.dtype) and not dtypes.is_float(expected.dtype):
        error = np.maximum(error, actual != expected)  # Past 2^53, float64 cannot tell integers apart.
    error = np.asarray(np.fmin(error, np.inf))  # fmin turns NaN into infinity
    return error if np.all(judged) else np.where(judged, error, 0.0)


def scores(error: np.ndarray, limit: np.ndarray) -> np.ndarray:
    return np.asarray(np.fmax(error / limit, 0.0))  # fmax turns the NaN of 0/0 into 0
