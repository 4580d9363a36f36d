"""From an instruction to the function that computes it."""

from __future__ import annotations

from functools import cache

from gpuemu_ptx.arithmetic import bitwise, comparisons, conversions, floating, integer, video
from gpuemu_ptx.arithmetic.forms import Family, Form, Operation, UnknownForm
from gpuemu_ptx.arithmetic.reals import FLOAT_TYPES
from gpuemu_ptx.syntax.model import Instruction, Register

__all__ = ["Operation", "operation", "operation_of"]

_ON_ANY_TYPE: dict[str, Family] = {**comparisons.FAMILIES, **conversions.FAMILIES}
_ON_INTEGERS: dict[str, Family] = {**_ON_ANY_TYPE, **integer.FAMILIES, **bitwise.FAMILIES, **video.FAMILIES}
_ON_FLOATS: dict[str, Family] = {**_ON_ANY_TYPE, **floating.FAMILIES}


def operation(instruction: Instruction) -> Operation | None:
    """None if it is not arithmetic, or has a modifier or a number of operands that is not implemented."""
    registers = [each if isinstance(each, Register) else None for each in instruction.operands]
    if any(each and each.negated and each.type != "pred" for each in registers):
        return None
    selectors = tuple(each.selector if each else "" for each in registers)
    return _operation(instruction.name, instruction.modifiers, selectors)


def operation_of(opcode: str, operands: int) -> Operation | None:
    """The same, for a number of plain operands that counts the destination."""
    name, *modifiers = opcode.split(".")
    return _operation(name, tuple(modifiers), ("",) * operands)


@cache
def _operation(name: str, modifiers: tuple[str, ...], selectors: tuple[str, ...]) -> Operation | None:
    family = (_ON_INTEGERS if FLOAT_TYPES.isdisjoint(modifiers) else _ON_FLOATS).get(name)
    if family is None or (any(selectors) and name not in video.FAMILIES):
        return None
    form = Form(name, modifiers, selectors)
    try:
        found = family(form)
    except UnknownForm:
        return None
    return found if not form.left and len(selectors) == 1 + len(found.sources) else None
