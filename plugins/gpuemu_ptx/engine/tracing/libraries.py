"""CUDA's mathematical functions, which are inlined with no lines of their own and so pass for the user's code."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuemu_ptx.analysis.decisions import decides, statement_at
from gpuemu_ptx.analysis.flow import Flow
from gpuemu_ptx.engine.tracing.meanings import literal_in
from gpuemu_ptx.syntax.model import Float, Instruction, Operand, Place, Register

_CALL = re.compile(
    r"\b(exp\w*|log\w*|a?(sin|cos|tan)\w*|erf\w*|pow|[lt]gamma|cbrt|fmod|normcdf|hypot)f?\s*\("
)
_LOG2_E_REST = Float(0x32A57060, 32)  # what log2(e) loses in float32, which expf adds back


class Exponential(NamedTuple):
    """expf ends in an `ex2`, times a power of two. That product is often fused into the user's sum."""

    argument: Operand
    scale: Register


def has_only_librarys_tests(place: Place) -> bool:
    return bool(_CALL.search(statement_at(place) or "")) and not decides(place)


def exponential_at(flow: Flow, power: Instruction | None) -> Exponential | None:
    if power is None or power.opcode != "ex2.approx.ftz.f32":
        return None
    result, exponent = power.operands
    if not (
        isinstance(result, Register) and isinstance(exponent, Register) and flow.only_definition(result.name)
    ):
        return None
    last, users = flow.only_definition(exponent.name), flow.uses.get(result.name, [])
    if last is None or last.name != "fma" or literal_in(flow, last.operands[2]) != _LOG2_E_REST:
        return None
    if not users or any(each.name not in ("mul", "fma") or each.operands[1] != result for each in users):
        return None
    scale, *others = {each.operands[2] for each in users}
    if others or not isinstance(scale, Register):
        return None
    setter = flow.only_definition(scale.name)
    return Exponential(last.operands[1], scale) if setter and flow.precedes(setter, power) else None
