"""Casts between floats. Those to fp8 depend on the GPU and on Triton's version."""

from __future__ import annotations

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import Val
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.model import Op
from gpuemu_triton.ir.program import ADA, HOPPER

_TOWARD_ZERO = 0  # tt.fp_to_fp's rounding
_ROUNDS_FP8_ONCE = (3, 9)  # the Triton from which every GPU gives Hopper's result


def float_cast(lowering: Lowering, op: Op) -> Formula:
    program, source, target = lowering.program, op.operands[0].type.element, op.result.type
    nearest = Formula(emit.SAME.function, (), lowering.rounding(target))
    if lowering.exact:
        return nearest
    if op.attributes.get("rounding") == _TOWARD_ZERO:
        return Formula(floats.round_toward_zero, (target.element,))
    if (source, target.element) == ("f8E5M2", "bf16"):
        return Formula(floats.e5m2_to_bfloat16)
    if target.bits > 8 or program.capability >= HOPPER or program.triton >= _ROUNDS_FP8_ONCE:
        return nearest
    if program.capability < ADA:
        return Formula({"bf16": _bfloat16_to_e5m2, "f16": _half_to_e5m2}.get(source, _float_to_e5m2))
    return Formula(floats.round_toward_zero, ("f16",), target.element) if source == "f32" else nearest


def _float_to_e5m2(value: Val) -> Val:
    """Through a truncated float16, whose NaN has all bits set and so carries into the sign."""
    return value.is_nan().select(-0.0, _half_to_e5m2(floats.round_toward_zero(value, "f16")))


def _half_to_e5m2(value: Val) -> Val:
    """Ties go away from zero, and nothing saturates."""
    return floats.decode((floats.encode(value, "f16") + 0x80 >> 8).to("i8"), "f8E5M2")


def _bfloat16_to_e5m2(value: Val) -> Val:
    """The exponent is only rebased, so small values come out too small, and large ones as NaN."""
    bits = floats.encode(value, "bf16")
    size = (bits & 0x7FFF).intrinsic("umax", 0x3800).intrinsic("umin", 0x57E0)
    return floats.decode((size + 0x10 - 0x3800 >> 5 | bits >> 8 & 0x80).to("i8"), "f8E5M2")
