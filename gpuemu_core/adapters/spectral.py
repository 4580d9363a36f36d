"""Rounding error of complex arithmetic and Fourier transforms, which is not relative to each real number."""

from __future__ import annotations

import numpy as np

from gpuemu_core.plugin.adapter import Jitter


def spectral_error(jitter: Jitter, values: np.ndarray, *, is_transform: bool) -> np.ndarray:
    """Either part of a complex number errs by its modulus, and a transform's results by their typical size."""
    size = np.where(np.isfinite(values), np.abs(values), 0)
    if is_transform and size.ndim and size.size:
        size = np.maximum(size, np.sqrt(np.square(size).mean()))
    error = size * (jitter(values.shape) - 1)
    return np.asarray(error + 1j * size * (jitter(values.shape) - 1) if values.dtype.kind == "c" else error)
