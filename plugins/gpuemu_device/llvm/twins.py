"""Reading a tensor's float64 twins. numpy's casts to half precision take a hundred times as long on tiny values."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

from gpuemu_device.formats import FLOATS
from gpuemu_device.llvm.builder import Function, Val
from gpuemu_device.llvm.floats import decode, round_to
from gpuemu_device.llvm.jit import Routine

_LANES = 8


def trusted_twins(held: np.ndarray, twins: np.ndarray, dtype: str) -> np.ndarray:
    """Each twin that rounds, by way of float32, to the value held; elsewhere that value. Both are contiguous."""
    result = np.empty(held.shape, np.float64)
    _compiled(dtype)(result.size, result.ctypes.data, held.ctypes.data, twins.ctypes.data)
    return result


@cache
def _compiled(dtype: str) -> Any:
    format = next(name for name, each in FLOATS.items() if each.dtype == dtype)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)(Routine(_choose, 4, (format,)).address())


def _choose(fn: Function, format: str) -> None:
    count, result, held, twins = fn.arguments
    bits, whole = FLOATS[format].bits, count & -_LANES

    def step(index: Val, lanes: int) -> None:
        value = decode((held + index * (bits // 8)).load(f"i{bits}", lanes), format)
        twin = (twins + index * 8).load("double", lanes)
        (result + index * 8).store(
            round_to(twin.to("float"), format).eq(value).select(twin, value.to("double"))
        )

    with fn.loop(whole, _LANES) as index:
        step(index, _LANES)
    with fn.loop(count - whole) as index:
        step(whole + index, 0)
    fn.give(0)
