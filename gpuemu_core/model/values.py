"""Families of values, each aimed at a kind of bug. Only exactly rounded arithmetic: no libm."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gpuemu_core.base.rng import Rng

Shape = tuple[int, ...]
Family = Callable[[Rng, Shape, str], np.ndarray]

# The ratio of mean to spread that each dtype can hold while the spread still shows.
# Past 256, a square overflows float16.
_LARGE_MEANS = {"float32": (300.0, 1000.0), "float16": (100.0, 300.0), "bfloat16": (96.0, 120.0)}


def _gaussian(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    return rng.choice((1.0, 1.0, 3.0)) * rng.gaussian(shape)


def _uniform(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    return rng.choice((1.0, 10.0)) * (2 * rng.uniform(shape) - 1)


def _negative(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """Padding with 0 wins every maximum."""
    return -np.abs(rng.gaussian(shape)) - rng.choice((0.25, 2.0, 6.0))


def _positive(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """A mean far from the padding's, and sums that only grow."""
    return 0.5 * np.abs(rng.gaussian(shape)) + rng.choice((0.25, 1.0, 3.0))


def _rising(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """Each block's maximum beats the last, so an online softmax must rescale."""
    values: np.ndarray = 0.5 * rng.gaussian(shape)
    height = rng.choice((2.0, 6.0))
    for axis in range(max(len(shape) - 2, 0), len(shape)):
        ramp = np.arange(shape[axis]) * (height / max(shape[axis], 1))
        values = values + ramp.reshape(-1, *[1] * (len(shape) - 1 - axis))
    return values


def _small(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """A variance near eps."""
    return rng.choice((1e-4, 1e-3, 3e-3, 1e-2)) * rng.gaussian(shape)


def _large_mean(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """Overflows `exp` without max subtraction, and cancels in a one-pass variance."""
    mean = rng.choice(_LARGE_MEANS.get(dtype, (100.0,))) * rng.choice((1, 1, -1))
    return mean + rng.choice((0.25, 1.0)) * rng.gaussian(shape)


def _constant(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """Rounding errors all lean one way, and a half accumulator stalls."""
    return np.full(shape, rng.between(0.1, 2.0) * rng.choice((1, 1, -1)))


def _sorted(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    if not shape:
        return rng.gaussian(shape)
    return rng.choice((2.0, -2.0)) * np.sort(rng.gaussian(shape), axis=-1)


def _spikes(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """Outliers, the last element among them, since that is the one that a tail bug drops."""
    values = rng.gaussian(shape)
    spiked = np.asarray(rng.uniform(shape) < 0.01)
    spiked.reshape(-1)[-1:] = True
    return np.where(spiked, values * rng.choice((30.0, 100.0, 300.0)), values)


def _log_wide(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    exponents = rng.integers(-12, 5, shape).astype(np.int32)
    return np.asarray(np.ldexp(rng.gaussian(shape), exponents))


def _ties(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    return rng.choice((1.0, 0.5)) * rng.integers(-3, 3, shape).astype(np.float64)


def _sparse(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    return np.where(holes(rng, shape), 0.0, 2 * rng.gaussian(shape))


def _nan_injected(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """So few that most rows stay judgeable."""
    values = rng.gaussian(shape).reshape(-1)
    rows = math.prod(shape[:-1])
    for _ in range(1 + rng.below(max(1, min(3, rows // 4))) if values.size > 1 else 0):
        values[rng.below(values.size)] = rng.choice((math.nan, math.nan, math.inf, -math.inf))
    return values.reshape(shape)


def _ends(rng: Rng, shape: Shape, dtype: str) -> np.ndarray:
    """The ends of the longest axis carry weight even among 65,537 terms of a sum or a softmax."""
    values = rng.gaussian(shape)
    if values.ndim and values.size:
        np.moveaxis(values, int(np.argmax(shape)), 0)[[0, -1]] += 10
    return values


def holes(rng: Rng, shape: Shape) -> np.ndarray:
    """What a mask hides: a long prefix, a suffix or scattered places, but never a whole row."""
    if not shape or not shape[-1]:
        return np.zeros(shape, bool)
    columns = np.arange(shape[-1])
    kept = rng.integers(0, shape[-1] - 1, (*shape[:-1], 1))
    pattern = rng.choice(("prefix", "prefix", "suffix", "scattered"))
    if pattern == "scattered":
        return np.asarray((rng.uniform(shape) < 0.5) & (columns != kept))
    return np.asarray(columns < kept if pattern == "prefix" else columns > kept)


# A seed names its family by position here: only ever append.
FAMILIES: dict[str, Family] = {
    "gaussian": _gaussian,
    "uniform": _uniform,
    "negative": _negative,
    "positive": _positive,
    "rising": _rising,
    "small": _small,
    "large_mean": _large_mean,
    "constant": _constant,
    "sorted": _sorted,
    "spikes": _spikes,
    "log_wide": _log_wide,
    "ties": _ties,
    "masked": _sparse,  # −Inf instead of 0 where the domain allows it
    "nan_injected": _nan_injected,
    # What shrinking aims for.
    "zeros": lambda rng, shape, dtype: np.zeros(shape),
    "ones": lambda rng, shape, dtype: np.ones(shape),
    "counting": lambda rng, shape, dtype: (np.arange(math.prod(shape)) % 7 + 1.0).reshape(shape),
    # For a campaign's longest cases.
    "ends": _ends,
}
SIMPLEST_FIRST = ("zeros", "ones", "counting", "ties", "gaussian")
ADVERSARIAL = tuple(FAMILIES)[: tuple(FAMILIES).index("nan_injected")]
