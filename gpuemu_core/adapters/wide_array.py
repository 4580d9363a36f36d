"""A numpy array that stays in float64 when a reference asks for less, and can jitter what it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.plugin.adapter import Arithmetic

_EXACT_UFUNCS = frozenset(
    [
        "absolute",
        "ceil",
        "conjugate",
        "copysign",
        "fabs",
        "floor",
        "fmax",
        "fmin",
        "heaviside",
        "maximum",
        "minimum",
        "negative",
        "positive",
        "rint",
        "sign",
        "trunc",
        "clip",
    ]
)
# Functions that compute without going through a ufunc.
_INEXACT_FUNCTIONS = frozenset(
    ["convolve", "correlate", "dot", "einsum", "inner", "norm", "tensordot", "vdot"]
)


class WideArray(np.ndarray):
    arithmetic = Arithmetic()

    def __array_finalize__(self, source: Any) -> None:
        self.arithmetic = getattr(source, "arithmetic", self.arithmetic)

    def argsort(self, axis: Any = -1, kind: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("stable") or kind in ("stable", "mergesort"):
            return super().argsort(axis, kind, *args, **kwargs)
        return self._ordered(axis, lambda values: values.argsort(axis, kind, *args, **kwargs))

    def argpartition(self, kth: Any, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
        return self._ordered(axis, lambda values: values.argpartition(kth, axis, *args, **kwargs))

    def _ordered(self, axis: int | None, indices: Callable[[np.ndarray], np.ndarray]) -> Any:
        values = self.view(np.ndarray)
        if self.arithmetic.shuffle is None or not self.ndim:
            return self._rewrap(indices(values), inexact=False)
        length = self.size if axis is None else self.shape[axis]
        order = self.arithmetic.shuffle(length, length)
        if values.dtype == np.float64:
            values = np.where(np.abs(values) < self.arithmetic.underflow, 0, values)
        return self._rewrap(order[indices(values.take(order, axis))], inexact=False)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return super().astype(_widened(dtype), *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        result = getattr(ufunc, method)(*_plain(inputs), **_plain_options(kwargs))
        if self.arithmetic.sees:
            self.arithmetic.sees(max(map(np.size, (*_plain(inputs), result))))
        inexact = ufunc.__name__ not in _EXACT_UFUNCS
        if "out" not in kwargs or len(kwargs["out"]) > 1:
            return kwargs.get("out") or self._rewrap(result, inexact=inexact)
        if inexact and self.arithmetic.jitter and dtypes.is_float(result.dtype):
            result *= self.arithmetic.jitter(result.shape)
        return kwargs["out"][0]

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ in _INEXACT_FUNCTIONS:
            return self._rewrap(func(*_plain(args), **_plain_options(kwargs)), inexact=True)
        options = {**kwargs, "dtype": _widened(kwargs["dtype"])} if "dtype" in kwargs else kwargs
        return self._rewrap(super().__array_function__(func, types, args, options), inexact=False)

    def _rewrap(self, result: Any, *, inexact: bool) -> Any:
        if type(result) in (tuple, list):
            return type(result)(self._rewrap(part, inexact=inexact) for part in result)
        if not isinstance(result, np.ndarray | np.floating):
            return result
        if inexact and self.arithmetic.jitter and dtypes.is_float(result.dtype):
            result = np.asarray(result) * self.arithmetic.jitter(result.shape)
        return as_wide(np.asarray(result), self.arithmetic) if isinstance(result, np.ndarray) else result


def as_wide(values: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    wide = values.view(WideArray)
    wide.arithmetic = arithmetic
    return wide


def _widened(dtype: Any) -> Any:
    return np.float64 if dtype is not None and dtypes.is_differentiable(np.dtype(dtype)) else dtype


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, WideArray) else value


def _plain_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _widened(value) if name == "dtype" else _plain(value) for name, value in options.items()}
