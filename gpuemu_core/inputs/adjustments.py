"""Scaling an input's values, and planting chosen ones among them. Only exactly rounded arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.model.domains import Between, Domain, Draw, inward
from gpuemu_core.model.structured import Indices, Lengths, size_of

_SHARES = np.array([0.25, 0.25, 0.02, 0.0, 0.0])  # of a row's elements. At 0 the whole row is moved instead.
_POSITIONS_SHARE = 0.8
_ROW_NOISE = 2.0**-8


def position_limits(domain: Domain | None) -> tuple[str, str] | None:
    """For lengths or indices of which each may be any from the first to the last, these two as expressions."""
    match domain:
        case Lengths(shortest=shortest, longest=longest):
            return str(shortest), str(longest)
        case Indices(below=below, distinct=False):
            return "0", f"({below}) - 1"
    return None


def adjusted(
    values: np.ndarray, domain: Domain, draw: Draw, spread: float | None, planted: Sequence[float]
) -> np.ndarray:
    """`spread` is the root mean square to scale to. The domain's bounds and the dtype's range still hold."""
    dtype, rng = draw.dtype, draw.rng
    if limits := position_limits(domain):
        first, last = (size_of(limit, draw) for limit in limits)
        fitting = np.array([each for each in planted if first <= each <= last], np.int64)
        if not len(fitting):
            return values
        chosen = fitting[rng.integers(0, len(fitting) - 1, values.shape)]
        return np.where(rng.uniform(values.shape) < _POSITIONS_SHARE, chosen, values)
    bounds = domain if isinstance(domain, Between) else Between()
    wide, is_float = np.asarray(values, np.float64), dtypes.is_float(dtype)
    finite = np.isfinite(wide)
    if spread and wide[finite].any():
        # fsum is exact, where the order of numpy's sum follows the CPU.
        wide = wide * (spread / math.sqrt(math.fsum(np.square(wide[finite]).tolist()) / finite.sum()))
    if planted:
        wide = np.where(finite, _with_planted(wide, np.asarray(planted, np.float64), rng), wide)
    if not is_float:
        whole = np.iinfo(dtypes.to_numpy(dtype))
        low, high = np.ceil(max(bounds.low, whole.min)), np.floor(min(bounds.high, whole.max))
        return np.asarray(np.clip(np.rint(wide), low, high)).astype(np.int64)
    top = dtypes.largest(dtype) / 2
    low, high = max(inward(bounds.low, dtype, 1), -top), min(inward(bounds.high, dtype, -1), top)
    return np.where(finite, np.clip(wide, low, high), wide)


def _with_planted(values: np.ndarray, planted: np.ndarray, rng: Rng) -> np.ndarray:
    """Rows differ: a threshold may matter only for one outlier, or only if every element is past it."""
    rows = (*values.shape[:-1], 1)[: values.ndim]
    shares = _SHARES[rng.integers(0, len(_SHARES) - 1, rows)]
    centres, chosen = (planted[rng.integers(0, len(planted) - 1, shape)] for shape in (rows, values.shape))
    scattered = np.where(rng.uniform(values.shape) < shares, chosen, values)
    return np.where(shares > 0, scattered, centres * (1 + _ROW_NOISE * rng.gaussian(values.shape)))
