"""`cvt`, between integers, floats and the packed formats of 8 and 4 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpuemu_device.formats import FLOATS
from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import BITS, Val
from gpuemu_ptx.arithmetic.conversions import FP8_PAIRS, TO_WHOLE, round_to_tf32
from gpuemu_ptx.syntax.model import Operand
from gpuemu_triton.engine.ptx.registers import Contents, Refused, Registers, integer, layout_of

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def convert(registers: Registers, opcode: str, operands: Sequence[Operand]) -> Contents:
    _, *listed, target, source = opcode.split(".")
    modifiers = set(listed)
    # Of two operands, the first goes into the upper half.
    values = [value for operand in reversed(operands) for value in _source(registers, operand, source)]
    if len(values) != (2 if target.endswith("x2") else 1):
        raise Refused(opcode)
    if "ftz" in modifiers and source == "f32":
        values = [floats.flush(value) for value in values]
    if "relu" in modifiers:
        values = [(value <= 0).select(0, value) for value in values]
    convert_to = _to_integer if target[0] in "su" and target[1].isdigit() else _to_float
    result = convert_to(registers, values, target, source, modifiers - {"ftz", "relu"})
    if result is None:
        raise Refused(opcode)
    return result


def _source(registers: Registers, operand: Operand, type: str) -> Sequence[Val]:
    if type in FP8_PAIRS:
        return registers.elements(operand, FP8_PAIRS[type], 2)
    if type == "e2m1x2":
        return [_from_e2m1(registers.read(operand, "b32") >> shift) for shift in (0, 4)]
    if type == "ue8m0x2":
        return [_from_ue8m0(byte.to("i32")) for byte in registers.elements(operand, "i8", 2)]
    return registers.elements(operand, *layout_of(type))


def _to_integer(
    _: Registers, values: Sequence[Val], target: str, source: str, modifiers: set[str]
) -> Contents | None:
    (value,), (lane, _count), signed = values, layout_of(target), target[0] == "s"
    low = -(1 << BITS[lane] - 1) * signed
    high = low + (1 << BITS[lane]) - 1
    if value.is_float:
        rounding = modifiers - {"sat"}
        if len(rounding) != 1 or not rounding <= TO_WHOLE.keys():
            return None
        whole = value.intrinsic(TO_WHOLE[rounding.pop()])
        value = floats.to_integer(whole, "i16" if lane == "i8" else lane, signed)
        value = value.to("i64", signed)
    elif modifiers - {"sat"} or (modifiers and BITS[value.type] == 64):
        return None
    else:
        value = value.to("i64", source[0] == "s")
    if modifiers and lane != "i64":
        value = value.intrinsic("smax", low).intrinsic("smin", high)
    return integer(value.to(lane).to("i64", signed))  # a wider register is filled by the sign


def _to_float(
    registers: Registers, values: Sequence[Val], target: str, source: str, modifiers: set[str]
) -> Contents | None:
    if target == "tf32" and modifiers in ({"rn"}, {"rna"}):
        return Contents("f32", (values[0] if registers.exact else _to_tf32(values[0], *modifiers),))
    if target == "e2m1x2" and modifiers == {"rn", "satfinite"}:
        return integer(_to_e2m1(values[1]) << 4 | _to_e2m1(values[0]))
    if target == "ue8m0x2" and modifiers - {"satfinite"} in ({"rz"}, {"rp"}):
        return Contents("i8", tuple(_to_ue8m0(value.to("float"), modifiers) for value in values))
    format = FP8_PAIRS.get(target) or layout_of(target)[0]
    if format not in FLOATS or not modifiers <= {"rn", "rz", "sat", "satfinite", *TO_WHOLE}:
        return None
    parts = []
    for given in values:
        value = given if given.is_float else given.to("double", source[0] == "s")
        for name in modifiers & TO_WHOLE.keys():
            value = value.intrinsic(TO_WHOLE[name])
        if "sat" in modifiers:
            value = _clamp(value.is_nan().select(0, value), 0, 1)
        if "satfinite" in modifiers:
            value = _clamp(value, -FLOATS[format].largest, FLOATS[format].largest)
        if format != "f64":
            value = (floats.round_toward_zero if "rz" in modifiers else floats.round_to)(value, format)
        parts.append(value.to(registers.float_lane(format)))
    return Contents(format, tuple(parts))


def _clamp(value: Val, low: float, high: float) -> Val:
    return (value < low).select(low, (value > high).select(high, value))


def _to_tf32(value: Val, rounding: str) -> Val:
    return value.is_nan().select(value, round_to_tf32(value.bits(), rounding).bits("float"))


def _to_e2m1(value: Val) -> Val:
    """Counts the midpoints that lie below; a tie goes to the even code. NaN gives +6."""
    size, code = abs(value), floats.sign_bit(value).to("i8") << 3
    for above in range(1, len(_E2M1)):
        midpoint = (_E2M1[above - 1] + _E2M1[above]) / 2
        code += (size > midpoint if above % 2 else size >= midpoint).to("i8")
    return value.is_nan().select(7, code)


def _from_e2m1(code: Val) -> Val:
    """Its bits, placed in a float16, are smaller by 2^(15 - 1)."""
    return floats.decode(((code & 8) << 12 | (code & 7) << 9).to("i16"), "f16") * 2.0**14


def _to_ue8m0(value: Val, modifiers: set[str]) -> Val:
    size = abs(value)
    code = (size.bits() + (0x7FFFFF if "rp" in modifiers else 0)) >> 23
    code = (size <= 2.0**-127).select(0, code).intrinsic("umin", 254 if "satfinite" in modifiers else 255)
    return value.is_nan().select(255, code).to("i8")


def _from_ue8m0(code: Val) -> Val:
    return code.eq(255).select(math.nan, code.eq(0).select(2.0**-127, (code << 23).bits("float")))
