"""Between a float's bits and its value, in every direction of rounding.

Halves are worked on as float32. A result that the working precision cannot hold is `Exact`: the nearest
value, and which side of it the true one lies on. That is enough to round it any way, with no change of the
processor's mode.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import Val
from gpuemu_device.llvm.jit import converts_halves
from gpuemu_ptx.arithmetic.shortcuts import rarely

HALF_TYPES = frozenset({"f16", "f16x2", "bf16", "bf16x2"})
FLOAT_TYPES = HALF_TYPES | {"f32", "f64"}
ROUNDINGS = ("rn", "rz", "rm", "rp")


class Exact(NamedTuple):
    nearest: Val
    error: Val | None = None  # has the sign of (true - nearest), and is NaN or 0 if they are the same


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    mantissa: int

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def magnitude(self) -> int:
        """All bits but the sign. Except in float64, it is also the NaN that arithmetic gives."""
        return self.sign - 1

    @property
    def smallest_normal(self) -> int:
        return 1 << self.mantissa

    @property
    def infinity(self) -> int:
        return self.sign - self.smallest_normal

    @property
    def one(self) -> int:
        return self.infinity >> 1 & self.infinity

    def is_nan(self, raw: Val) -> Val:
        return raw & self.magnitude > self.infinity

    def flush(self, raw: Val) -> Val:
        return (raw & self.infinity).eq(0).select(raw & self.sign, raw)

    def value(self, raw: Val, flushes: bool = False) -> Val:
        raw = self.flush(raw) if flushes else raw
        if self is F16 and converts_halves():
            return raw.bits("half").to("float")
        return floats.decode(raw, self.name)

    def round(self, exact: Exact, rounding: str = "rn") -> Val:
        """The bits, which are arbitrary for a NaN. The rounding "odd" is one that a second cannot spoil."""
        value, error = exact
        if self.bits == 16 and (value.type == "double" or error is not None):
            value, error = F32.round(exact, "odd").bits("float"), None
        elif self is F32 and rounding == "rn" and error is not None and value.type == "double":
            value = F64.round(exact, "odd").bits("double")
        raw = self._nearest(value)
        if rounding == "rn":
            return raw
        if self.bits < 64 and (value.type == "double" or self.bits == 16):
            lost = value - self.value(raw).to(value.type)
            error = lost if error is None else lost + error
        return raw if error is None else _step(raw, error, rounding)

    def _nearest(self, value: Val) -> Val:
        if self is BF16:
            bits = value.bits()
            return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to("i16")
        if self is F16 and converts_halves():
            return value.to("half").bits()
        return floats.encode(floats.round_to(value, self.name), self.name)

    def quiet(self, raw: Val) -> Val:
        return raw | self.infinity | self.smallest_normal >> 1

    def settle_nan(self, raw: Val, is_nan: Val) -> Val:
        """float64 passes on an operand's NaN, as the processor does. The other formats have one of their own."""
        if self is not F32:
            return raw if self is F64 else is_nan.select(self.magnitude, raw)
        return rarely(is_nan, raw.bits("float"), lambda: raw.like(self.magnitude).bits("float")).bits()


F16, BF16, F32, F64 = (
    Format("f16", 16, 10),
    Format("bf16", 16, 7),
    Format("f32", 32, 23),
    Format("f64", 64, 52),
)


def format_of(type: str) -> Format:
    return {each.name: each for each in (F16, BF16, F32, F64)}[type.removesuffix("x2")]


def _step(raw: Val, error: Val, rounding: str) -> Val:
    """From one of the two neighbours of the true value to the one that the rounding asks for."""
    negative = raw < 0
    if rounding == "rp":
        return (error > 0).select(negative.select(raw - 1, raw + 1), raw)
    if rounding == "rm":
        return (error < 0).select(negative.select(raw + 1, raw - 1), raw)
    truncated = raw - negative.select(error > 0, error < 0).to(raw.type)
    return truncated if rounding == "rz" else truncated | (abs(error) > 0).to(raw.type)


@dataclass(frozen=True)
class Finish:
    """What an instruction's modifiers do to its result."""

    format: Format
    rounding: str = "rn"
    flushes: bool = False
    clamp: str = ""  # "sat", to [0, 1], or "relu"
    finite: bool = False
    any_nan: bool = False  # nothing will look at a NaN's bits

    def __call__(self, exact: Exact, doubled: Exact | None = None) -> Val:
        """`doubled` is twice the result, for one that has already been rounded among the subnormals."""
        format, is_nan = self.format, exact.nearest.is_nan()
        raw = format.round(exact, self.rounding)
        if self.flushes and format is F32 and exact.nearest.type == "float" and not doubled:
            raw = format.flush(raw)  # a sum, which is exact down there, or an approximation
        elif self.flushes:
            # What counts is whether it would be too small if the exponent had no limit.
            twice = format.round(doubled or Exact(exact.nearest * 2, exact.error), self.rounding)
            raw = (twice & format.magnitude < 2 * format.smallest_normal).select(raw & format.sign, raw)
        if self.finite:
            raw -= (raw & format.magnitude).eq(format.infinity).to(raw.type)
        if self.clamp == "sat" and format is F32:  # two instructions, which also turn a NaN into 0
            value = raw.bits("float")
            value = (value > 0).select(value, 0)
            return (value < 1).select(value, 1).bits()
        if self.clamp:
            raw = raw.intrinsic("smax", 0)
        if self.clamp == "sat":
            return is_nan.select(0, raw.intrinsic("smin", format.one))
        return self.settled(raw, is_nan)

    def settled(self, raw: Val, is_nan: Val) -> Val:
        return raw if self.any_nan else self.format.settle_nan(raw, is_nan)
