"""Primitives that work on each element, or along whole axes, by name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Rule = Callable[..., Any]


def _plain(function: Rule) -> Rule:
    """The parameters of these primitives only ask for an accuracy or a sharding."""
    return lambda *operands, **_: function(*operands)


def _special(name: str) -> Rule:
    def rule(*operands: Any, **_: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*operands)

    return rule


def _reduction(ufunc: np.ufunc, start: Callable[[Any], Any] | None = None) -> Rule:
    def rule(x: Any, *, axes: Any, **_: Any) -> Any:
        return ufunc.reduce(x, tuple(axes), x.dtype, **({"initial": start(x.dtype)} if start else {}))

    return rule


def _running(ufunc: np.ufunc) -> Rule:
    def rule(x: Any, *, axis: int, reverse: bool) -> Any:
        if reverse:
            return np.flip(ufunc.accumulate(np.flip(x, axis), axis, x.dtype), axis)
        return ufunc.accumulate(x, axis, x.dtype)

    return rule


def lowest(dtype: Any) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: Any) -> Any:
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    # XLA rounds towards zero, and sets every bit on division by zero.
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _remainder(x: Any, y: Any) -> Any:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _round(x: Any, *, rounding_method: Any) -> Any:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return np.rint(x)
    return np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))


def _shift(ufunc: np.ufunc, kind: str) -> Rule:
    def rule(x: Any, by: Any) -> Any:
        carrier = f"{kind}{x.itemsize}"
        return ufunc(x.astype(carrier), by.astype(carrier)).astype(x.dtype)

    return rule


def _select(which: Any, *cases: Any) -> Any:
    return functools.reduce(
        lambda kept, n: np.where(which == n, cases[n], kept), range(1, len(cases)), cases[0]
    )


def _logistic(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _multiply(x: Any, y: Any, *, out_dtype: Any = None) -> Any:
    widening = out_dtype is not None and x.dtype.kind in "iu"
    return x.astype(out_dtype) * y if widening else x * y


_SELECTING: dict[str, Rule] = {
    "abs": np.abs,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "conj": np.conj,
    "complex": lambda real, imaginary: real + 1j * imaginary,
    "eq": np.equal,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "real": np.real,
    "rem": _remainder,
    "select_n": _select,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "sign": np.sign,
    "xor": np.bitwise_xor,
}
# They select, compare or work on integers, so rounding never changes their results.
EXACT: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _SELECTING.items()},
    "argmax": lambda x, *, axes, **_: np.argmax(x, axes[0]),
    "argmin": lambda x, *, axes, **_: np.argmin(x, axes[0]),
    "cummax": _running(np.maximum),
    "cummin": _running(np.minimum),
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_max": _reduction(np.maximum, lowest),
    "reduce_min": _reduction(np.minimum, highest),
    "reduce_or": _reduction(np.bitwise_or),
    "reduce_xor": _reduction(np.bitwise_xor),
    "round": _round,
}

INEXACT: dict[str, Rule] = {
    **{
        name: _plain(getattr(np, name))
        for name in (
            *("acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh"),
            *(
                "exp",
                "exp2",
                "expm1",
                "log",
                "log2",
                "log1p",
                "pow",
                "sin",
                "sinh",
                "sqrt",
                "square",
                "tan",
                "tanh",
            ),
        )
    },
    "add_any": _plain(np.add),
    "cumlogsumexp": _running(np.logaddexp),
    "cumprod": _running(np.multiply),
    "cumsum": _running(np.add),
    "div": _plain(_divide),
    "erf": _special("erf"),
    "erf_inv": _special("erfinv"),
    "erfc": _special("erfc"),
    "integer_pow": lambda x, *, y: x**y,
    "lgamma": _special("gammaln"),
    "logistic": _plain(_logistic),
    "mul": _multiply,
    "one_minus_square": _plain(lambda x: (1 + x) * (1 - x)),
    "reduce_prod": _reduction(np.multiply),
    "reduce_sum": _reduction(np.add),
    "rsqrt": _plain(lambda x: 1 / np.sqrt(x)),
    "sub": _plain(np.subtract),
}
