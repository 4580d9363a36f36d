"""The basic operations, each with the side on which its true result lies."""

from __future__ import annotations

import math

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.arithmetic.reals import Exact


def _two_sum(a: Val, b: Val) -> tuple[Val, Val]:
    """Knuth's: the rounded sum, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def add(a: Val, b: Val) -> Exact:
    a_is_larger = abs(a) >= abs(b)
    large, small = a_is_larger.select(a, b), a_is_larger.select(b, a)
    total = a + b
    return Exact(total, small - (total - large))  # Dekker's, which overflows only if the sum does


def multiply(a: Val, b: Val) -> Exact:
    if a.type == "float":
        return Exact(a.to("double") * b.to("double"))
    product = a * b
    return Exact(product, _side(product, _residual(a, b, a.like(0), product), a, b))


def multiply_add(a: Val, b: Val, c: Val) -> Exact:
    if a.type == "float":
        return Exact(*_two_sum(a.to("double") * b.to("double"), c.to("double")))
    result = a.intrinsic("fma", b, c)
    return Exact(result, _side(result, _residual(a, b, c, result), a, b, c))


def divide(a: Val, b: Val) -> Exact:
    if a.type == "float":  # a double is so much finer that it lands on a float only if that is the answer
        return Exact(a.to("double") / b.to("double"))
    quotient = a / b
    left = _residual(-quotient, b, a, a.like(0))
    return Exact(quotient, b.eq(0).select(0, _side(quotient, (b < 0).select(-left, left), a, b)))


def square_root(a: Val) -> Exact:
    if a.type == "float":
        return Exact(a.to("double").intrinsic("sqrt"))
    root = a.intrinsic("sqrt")
    return Exact(root, _side(root, _residual(-root, root, a, a.like(0)), a, root))


def from_integer(value: Val, signed: bool) -> Exact:
    if value.type != "i64":
        return Exact(value.to("double", signed))
    return Exact(*_two_sum((value & -(1 << 32)).to("double", signed), (value & 0xFFFFFFFF).to("double")))


def _side(result: Val, residual: Val, *operands: Val) -> Val:
    """An infinity overshoots if it comes from finite operands, and is otherwise right."""
    side = (abs(result) < math.inf).select(residual, -result)
    for operand in operands:
        side = (abs(operand) < math.inf).select(side, 0)
    return side


def _residual(a: Val, b: Val, c: Val, result: Val) -> Val:
    """A double with the sign of a * b + c - result, for finite doubles and a result that is near or 0.

    The error of a fused multiply-add can be found exactly (Boldo and Muller) if nothing underflows or
    overflows, so everything is first scaled to bring the product near 1.
    """
    (x, x_exponent), (y, y_exponent) = _normalised(a), _normalised(b)

    def scaled(value: Val) -> Val:
        fraction, exponent = _normalised(value)
        # Further from the product than this, only the sign of a term matters.
        distance = (exponent - x_exponent - y_exponent).intrinsic("smax", -200).intrinsic("smin", 200)
        return fraction * (distance + 1023 << 52).bits("double")

    z, product = scaled(c), x * y
    fused = x.intrinsic("fma", y, z)
    low, lowest = _two_sum(z, x.intrinsic("fma", y, -product))
    high, middle = _two_sum(product, low)
    residual = (fused - scaled(result)) + (((high - fused) + middle) + lowest)
    return (a.eq(0) | b.eq(0)).select(c - result, residual)


def _normalised(value: Val) -> tuple[Val, Val]:
    """A fraction of size 1 to 2, or 0, and the power of two that goes with it."""
    small = abs(value) < 2.0**-1022
    bits = small.select(value * 2.0**64, value).bits()
    fraction = (bits & ~(0x7FF << 52) | 1023 << 52).bits("double")
    return value.eq(0).select(0, fraction), (bits >> 52 & 0x7FF) - small.select(1023 + 64, 1023)
