"""The products that ptxas fuses with sums. It matters most for halves, whose operators nvcc cannot see into.

As measured on an H200: a `mul` without a rounding modifier is fused if every use of it is an `add` or `sub`
without one, in the same basic block, with the same `.ftz`; a `mov` or `neg` may stand between. Of two such
products in one sum, the first is fused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuemu_ptx.analysis.flow import Flow, registers_in, results_of, sources_of
from gpuemu_ptx.arithmetic.floating import NEGATED_ADDEND, NEGATED_PRODUCT
from gpuemu_ptx.arithmetic.reals import FLOAT_TYPES, ROUNDINGS
from gpuemu_ptx.syntax.model import Instruction, Register


@dataclass
class _Product:
    multiply: Instruction
    fusable: bool = True


class _Term(NamedTuple):
    product: _Product
    negated: bool


def fused_sums(flow: Flow) -> dict[Instruction, Instruction]:
    """The `fma` to run in place of each such sum. Nothing is fused in code that was built with -G."""
    blocks = [flow.blocks[number] for number in flow.order]
    inherited = {name for block in blocks for name in _read_before_set(block)}
    fused: dict[Instruction, Instruction] = {}
    for block in blocks:
        for total, position, term in _terms(block, inherited):
            if term.product.fusable and total not in fused:
                fused[total] = _fma(total, position, term)
    return fused


def _read_before_set(block: Sequence[Instruction]) -> Iterator[str]:
    known: set[str] = set()
    for each in block:
        yield from (register.name for register in sources_of(each) if register.name not in known)
        if not each.guard:
            known.update(register.name for register in results_of(each))


def _is_unrounded(instruction: Instruction, *names: str) -> bool:
    modifiers = set(instruction.modifiers)
    is_float = instruction.name in names and len(instruction.operands) == 3 and modifiers & FLOAT_TYPES
    return bool(is_float) and modifiers.isdisjoint(ROUNDINGS)


def _terms(block: Sequence[Instruction], inherited: set[str]) -> list[tuple[Instruction, int, _Term]]:
    """Each sum that has a product as an operand, and which operand."""
    held: dict[str, _Term] = {}
    overwritten: dict[str, int] = {}
    made: dict[Instruction, int] = {}
    found = []
    for index, each in enumerate(block):
        read = [held[register.name] for register in sources_of(each) if register.name in held]
        result = None
        if read and _is_unrounded(each, "add", "sub"):
            for position, operand in enumerate(each.operands[1:], 1):
                if isinstance(operand, Register) and (term := held.get(operand.name)):
                    multiply = term.product.multiply
                    factors = registers_in(multiply.operands[1:])
                    term.product.fusable &= set(multiply.modifiers) == set(each.modifiers) - {"sat"} and all(
                        overwritten.get(factor.name, -1) < made[multiply] for factor in factors
                    )
                    found.append((each, position, term))
        elif read and _passes_on(each, read[0].product.multiply):
            result = _Term(read[0].product, read[0].negated != (each.name == "neg"))
        else:
            for term in read:
                term.product.fusable = False
        if _is_unrounded(each, "mul") and not each.guard:
            result, made[each] = _Term(_Product(each), False), index
        for register in results_of(each):
            if (lost := held.pop(register.name, None)) and each.guard:
                lost.product.fusable = False
            overwritten[register.name] = index
            if result:
                held[register.name] = result
    for name in inherited & held.keys():
        held[name].product.fusable = False
    return found


def _passes_on(instruction: Instruction, multiply: Instruction) -> bool:
    if instruction.guard or not all(isinstance(each, Register) for each in instruction.operands):
        return False
    return instruction.name == "mov" or (
        instruction.name == "neg" and instruction.modifiers == multiply.modifiers
    )


def _fma(total: Instruction, position: int, term: _Term) -> Instruction:
    subtracts = total.name == "sub"
    signs = [NEGATED_PRODUCT] * (term.negated != (subtracts and position == 2))
    signs += [NEGATED_ADDEND] * (subtracts and position == 1)
    operands = total.operands[0], *term.product.multiply.operands[1:], total.operands[3 - position]
    return replace(total, name="fma", modifiers=("rn", *signs, *total.modifiers), operands=operands)
