"""Results that depend on how a sort or a top-k orders equal values, where the reference leaves that open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.plugin.adapter import Arithmetic

# A tie of two stays unseen once in 2^32.
_DRAWS = 32


def tie_breaks(
    problem: Problem, outputs: Sequence[np.ndarray], rounding: Callable[[], Arithmetic]
) -> list[np.ndarray]:
    """The elements that another tie-break changes, except indices that no tie-break can give.

    Values that are equal only after `rounding` count as tied too, for integer results.
    """
    rng = Rng(0, "ties")
    sorts: set[tuple[int, int]] = set()

    def shuffle(length: int, kept: int) -> np.ndarray:
        sorts.add((length, kept))
        return np.argsort(rng.uniform((length,)), kind="stable")

    free = [np.zeros(expected.shape, bool) for expected in problem.expected]
    integers = [not dtypes.is_float(expected.dtype) for expected in problem.expected]
    distinct = [is_integer and mask.ndim > 0 for is_integer, mask in zip(integers, free, strict=True)]
    for draw in range(_DRAWS * (1 + any(integers))):
        exact = draw < _DRAWS
        arithmetic = replace(Arithmetic() if exact else rounding(), shuffle=shuffle)
        results = problem.probe(problem.wide, arithmetic)
        if not sorts:
            return []
        for index, result in enumerate(results):
            if exact or integers[index]:
                free[index] |= ~np.isclose(result, problem.expected[index], 2.0**-40, 0, equal_nan=True)
            distinct[index] = distinct[index] and not _repeats(result).any()
    for index, output in enumerate(outputs):
        if integers[index] and _in_range(problem.expected[index], sorts).all():
            free[index] &= _in_range(output, sorts)
        # A selection that masks by value picks one of two equal elements twice.
        if distinct[index] and any(kept == output.shape[-1] for _, kept in sorts):
            free[index] &= ~_repeats(output)
    return free


def _in_range(indices: np.ndarray, sorts: set[tuple[int, int]]) -> np.ndarray:
    return np.asarray((indices >= 0) & (indices < max(length for length, _ in sorts)))


def _repeats(rows: np.ndarray) -> np.ndarray:
    """The elements that have an equal in their row."""
    order = np.argsort(rows, axis=-1)
    ordered = np.take_along_axis(rows, order, -1)
    equal = ordered[..., 1:] == ordered[..., :-1]
    repeated, found = np.zeros(rows.shape, bool), np.empty(rows.shape, bool)
    repeated[..., 1:] |= equal
    repeated[..., :-1] |= equal
    np.put_along_axis(found, order, repeated, -1)
    return found
