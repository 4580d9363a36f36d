"""The libdevice functions that the C library lacks, on one number at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from statistics import NormalDist
from typing import Any

import numpy as np

_ASYMPTOTIC = 25.0  # from here on, the asymptotic series below reach float64's precision


def _normcdfinv(p: float) -> float:
    if 0 < p < 1:
        return NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


def _erfcinv(q: float) -> float:
    return -_normcdfinv(q / 2) / math.sqrt(2)


def _erfinv(y: float) -> float:
    x = math.copysign(_erfcinv(1 - abs(y)), y)
    if abs(y) < 0.5:  # 1 - y lost digits, which a step of Newton's method restores
        x -= (math.erf(x) - y) * math.sqrt(math.pi) / 2 * math.exp(x * x)
    return x


def _series(ratio: Callable[[int], float], terms: int) -> float:
    total = term = 1.0
    for k in range(1, terms):
        term *= ratio(k)
        total += term
    return total


def _erfcx(x: float) -> float:
    if x >= _ASYMPTOTIC:
        return _series(lambda k: (1 - 2 * k) / (2 * x * x), 10) / (x * math.sqrt(math.pi))
    return float(np.exp(x * x)) * math.erfc(x)


def _bessel_i(order: int, x: float) -> float:
    size = abs(x)
    if size < _ASYMPTOTIC:
        return (x / 2) ** order * _series(lambda k: x * x / (4 * k * (k + order)), 60)
    tail = _series(lambda k: ((2 * k - 1) ** 2 - 4 * order) / (8 * k * size), 24)
    root = float(np.exp(size / 2))
    value = size if math.isinf(size) else root / math.sqrt(2 * math.pi * size) * tail * root
    return math.copysign(value, x) if order else value


FUNCTIONS: dict[str, Callable[..., float]] = {
    "erfinv": _erfinv,
    "erfcinv": _erfcinv,
    "erfcx": _erfcx,
    "normcdfinv": _normcdfinv,
    "cyl_bessel_i0": lambda x: _bessel_i(0, x),
    "cyl_bessel_i1": lambda x: _bessel_i(1, x),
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
