"""Scaling an input's values, and planting chosen ones among them. Only exactly rounded arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.model.domains import Between, Domain, inward

_PLANTED_SHARE = 0.25


def adjusted(
    values: np.ndarray, domain: Domain, dtype: str, rng: Rng, spread: float | None, planted: Sequence[float]
) -> np.ndarray:
    """`spread` is the root mean square to scale to. The domain's bounds and the dtype's range still hold."""
    bounds = domain if isinstance(domain, Between) else Between()
    wide, is_float = np.asarray(values, np.float64), dtypes.is_float(dtype)
    finite = np.isfinite(wide)
    if spread and wide[finite].any():
        # fsum is exact, where the order of numpy's sum follows the CPU.
        wide = wide * (spread / math.sqrt(math.fsum(np.square(wide[finite]).tolist()) / finite.sum()))
    if planted:
        chosen = np.asarray(planted, np.float64)[rng.integers(0, len(planted) - 1, wide.shape)]
        wide = np.where(finite & (rng.uniform(wide.shape) < _PLANTED_SHARE), chosen, wide)
    if not is_float:
        limits = np.iinfo(dtypes.to_numpy(dtype))
        low, high = np.ceil(max(bounds.low, limits.min)), np.floor(min(bounds.high, limits.max))
        return np.asarray(np.clip(np.rint(wide), low, high)).astype(np.int64)
    top = dtypes.largest(dtype) / 2
    low, high = max(inward(bounds.low, dtype, 1), -top), min(inward(bounds.high, dtype, -1), top)
    return np.where(finite, np.clip(wide, low, high), wide)
