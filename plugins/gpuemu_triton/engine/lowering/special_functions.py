"""The libdevice functions that the C library lacks, on one number at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np


def _special(name: str, x: float) -> float:
    import scipy.special  # It is slow to load, and few kernels need it.

    if x == 0 and name in ("erfinv", "i1"):  # SciPy drops the sign of zero.
        return x
    if name in ("i0", "i1"):  # Its own overflow early, and give NaN at infinity.
        root = float(np.exp(abs(x) / 2))
        limit = math.copysign(math.inf, 1 if name == "i0" else x)
        return limit if math.isinf(root) else float(getattr(scipy.special, f"{name}e")(x)) * root * root
    return float(getattr(scipy.special, name)(x))


_IN_SCIPY = {"normcdfinv": "ndtri", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"}
FUNCTIONS: dict[str, Callable[..., float]] = {
    name: functools.partial(_special, _IN_SCIPY.get(name, name))
    for name in ("erfinv", "erfcinv", "erfcx", *_IN_SCIPY)
}


def _root(x: Any) -> Any:
    """For a Fraction: so close to the square root that no float lies between them."""
    if not isinstance(x, Fraction):
        return np.sqrt(x)
    scaled = x.numerator * x.denominator << 256
    below = math.isqrt(scaled)
    return Fraction(2 * below + (below * below != scaled), x.denominator << 129)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "sqrt": _root,
    "fma": lambda a, b, c: a * b + c,
    "convert": lambda x: x,
}


def directed(operation: str, direction: str, double: bool, modulus: int | None) -> Callable[..., float]:
    """The operation rounded toward zero ("z"), down ("d") or up ("u"). `modulus` makes integers unsigned."""
    dtype: Any = np.float64 if double else np.float32
    compute, largest = _OPERATIONS[operation], Fraction(float(np.finfo(dtype).max))

    def function(*numbers: Any) -> float:
        numbers = tuple(number % modulus if modulus else number for number in numbers)
        try:
            exact = compute(*map(Fraction, numbers))
        except (ValueError, OverflowError, ZeroDivisionError):  # the result is infinite, NaN or zero
            exact = 0
        if exact == 0:
            if direction == "d" and operation in ("add", "sub", "fma"):  # a sum that cancels is -0
                first, *middle, last = map(np.float64, numbers)
                return -float(compute(-first, *middle, -last))
            return float(compute(*map(np.float64, numbers)))
        upward = direction == "u" or (direction == "z" and exact < 0)
        nearest = dtype(float(max(-largest, min(exact, largest))))
        if Fraction(float(nearest)) != exact and (Fraction(float(nearest)) < exact) == upward:
            nearest = np.nextafter(nearest, dtype(math.inf if upward else -math.inf))
        return float(nearest)

    return function
