"""The formats of the numbers in device memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class FloatFormat:
    dtype: str  # as numpy and torch name it
    bits: int
    mantissa: int
    min_exponent: int
    largest: float


FLOATS = {
    "f64": FloatFormat("float64", 64, 52, -1022, 1.7976931348623157e308),
    "f32": FloatFormat("float32", 32, 23, -126, 3.4028234663852886e38),
    "f16": FloatFormat("float16", 16, 10, -14, 65504.0),
    "bf16": FloatFormat("bfloat16", 16, 7, -126, 3.3895313892515355e38),
    "f8E4M3FN": FloatFormat("float8_e4m3fn", 8, 3, -6, 448.0),
    "f8E5M2": FloatFormat("float8_e5m2", 8, 2, -14, 57344.0),
}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # takes up to a second, which most CUDA programs can save

    return np.dtype(getattr(ml_dtypes, name, name))
