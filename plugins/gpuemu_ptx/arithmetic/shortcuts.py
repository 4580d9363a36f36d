"""Short ways to a float32 result that hold for all but a few operands.

They stay in vector registers, and their tests end in a branch that is not taken, so a chain of them has the
latency of the arithmetic alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from gpuemu_device.llvm.builder import Val
from gpuemu_device.llvm.jit import vector_registers

_BEYOND_FLOAT = (1 << 52 - 23) - 1  # the bits of a double's mantissa that a float lacks
# (2^f - 1) / f for |f| <= 1/2, interpolated at Chebyshev's points. It gives 2^f within 1e-8.
_EXP2 = (0.6931472, 0.2402265, 0.05550357, 0.009618083, 0.0013390863, 0.00015453163)
_TO_WHOLE = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the low bits, as an exponent


class Guess(NamedTuple):
    value: Val
    is_doubtful: Val


Shortcut = Callable[..., Guess]


def rarely(condition: Val, usual: Val, otherwise: Callable[[], Val]) -> Val:
    fn = usual.fn
    result, rare, end = fn.variable(usual), fn.new_name(), fn.new_name()
    weights = '!prof !{!"branch_weights", i32 1, i32 1000}'
    fn.lines += [f"br {condition}, label %{rare}, label %{end}, {weights}", f"{rare}:"]
    fn.declared("llvm.sideeffect", "void", 0, [])  # keeps it from becoming a select
    result.set(otherwise())
    fn.jump(end, end)
    return result.get()


def _any_is_tiny(*values: Val) -> Val:
    return reduce(operator.or_, (((each.bits() << 1) - 1).below(1 << 24) for each in values))


def flushing(nearest: Callable[..., Val]) -> Shortcut:
    """`.ftz` changes nothing unless an operand or the result is a subnormal, or the smallest normal."""

    def guess(*values: Val) -> Guess:
        result = nearest(*values)
        return Guess(result, _any_is_tiny(*values, result))

    return guess


def directed(nearest: Callable[..., Val], rounding: str) -> Shortcut:
    """A double that lies strictly between two normal floats has the true result between them too."""

    def guess(*values: Val) -> Guess:
        wide = nearest(*(each.to("double") for each in values))
        bits = wide.bits()
        is_doubtful = (bits & _BEYOND_FLOAT).eq(0) | ~((bits >> 52 & 0x7FF) - (1023 - 126)).below(253)
        if rounding != "rz":
            bits += (bits < 0 if rounding == "rm" else bits >= 0).select(_BEYOND_FLOAT, 0)
        return Guess((bits & ~_BEYOND_FLOAT).bits("double").to("float"), is_doubtful)

    return guess


def directed_fma(a: Val, b: Val, c: Val, rounding: str) -> Guess:
    """Every `expf` has one. AVX-512 lets an instruction name its own rounding."""
    if vector_registers() != (32, 64):
        return directed(lambda x, y, z: x * y + z, rounding)(a, b, c)
    mode = a.fn.constant("i32", {"rm": 9, "rp": 10, "rz": 11}[rounding])
    result = a.fn.declared("llvm.x86.avx512.vfmadd.f32", "float", 0, [a, b, c, mode])
    return Guess(result, result.is_nan())


def exp2(x: Val) -> Guess:
    shifted = x + _TO_WHOLE
    fraction, scale = x - (shifted - _TO_WHOLE), (shifted.bits() << 23).bits("float")
    square = fraction * fraction
    low, middle, high = (fraction.intrinsic("fma", _EXP2[at + 1], _EXP2[at]) for at in (0, 2, 4))
    slope = square.intrinsic("fma", square.intrinsic("fma", high, middle), low)
    return Guess(slope.intrinsic("fma", fraction * scale, scale), ~(abs(x) < 100))


def extreme(largest: bool, flushes: bool) -> Shortcut:
    def guess(a: Val, b: Val) -> Guess:
        chosen, tied = (a > b if largest else a < b).select(a, b), a.binary("", "fcmp ueq", b)
        return Guess(chosen, tied | _any_is_tiny(a, b) if flushes else tied)

    return guess
