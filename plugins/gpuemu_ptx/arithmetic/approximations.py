"""The special function unit's results, for float32. They are at least as close as the hardware's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.arithmetic import exact
from gpuemu_ptx.arithmetic.reals import F32


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """The constant comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _log2(x: Val) -> Val:
    wide = x.to("double").bits()
    exponent = (wide - x.fn.constant("double", math.sqrt(0.5)).bits()).binary("ashr", "", 52)
    fraction = (wide - (exponent << 52)).bits("double")  # within a factor of sqrt(2) of 1
    ratio = (fraction - 1) / (fraction + 1)
    series = _polynomial(ratio * ratio, [2 / math.log(2) / order for order in range(1, 11, 2)])
    result = (ratio * series + exponent.to("double", signed=True)).to("float")
    return (x > 0).select(x.eq(math.inf).select(x, result), x.eq(0).select(-math.inf, x.like(math.nan)))


def _turns(x: Val) -> Val:
    """The angle in turns, from -1/2 to 1/2. The hardware truncates to float32 first, so large angles are poor."""
    turns = F32.value(F32.round(exact.multiply(x, x.like(1 / math.tau)), "rz"), flushes=True).to("double")
    return turns.eq(0).select(turns, turns - turns.intrinsic("rint"))


def _sine_of_turns(turns: Val) -> Val:
    folded = (abs(turns) > 0.25).select(turns.like(0.5).intrinsic("copysign", turns) - turns, turns)
    terms = [(-1) ** (order // 2) * math.tau**order / math.factorial(order) for order in range(1, 15, 2)]
    return (folded * _polynomial(folded * folded, terms)).to("float")


def _cosine(x: Val) -> Val:
    return _sine_of_turns(-abs(_turns(x)) + 0.25)


def _tanh(x: Val) -> Val:
    size = abs(x)
    near_zero = size * _polynomial(size * size, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    further = x.like(1) - x.like(2) / (floats.exp2(size * (2 / math.log(2))) + 1)
    return (size < 0.25).select(near_zero, further).intrinsic("copysign", x)


FUNCTIONS: dict[str, Callable[[Val], Val]] = {
    "rcp": lambda x: x.like(1) / x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: (x.fn.constant("double", 1) / x.to("double").intrinsic("sqrt")).to(x.type),
    "sin": lambda x: _sine_of_turns(_turns(x)),
    "cos": _cosine,
    "lg2": _log2,
    "ex2": floats.exp2,
    "tanh": _tanh,
}
