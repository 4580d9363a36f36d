"""The instructions of the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.matrices import moves, products, warpgroups
from gpuemu_ptx.engine.operands import BadOperand
from gpuemu_ptx.engine.rules.forms import Rule, chosen
from gpuemu_ptx.syntax.model import Instruction, Integer, Operand


def is_product(instruction: Instruction) -> bool:
    """Of one warp."""
    return instruction.name == "mma" or (instruction.name == "wmma" and "mma" in instruction.modifiers)


def product_of(instruction: Instruction) -> tuple[products.Product, Sequence[Operand]]:
    """With the operand of each of its sources."""
    _, *sources = instruction.operands
    if instruction.name == "wmma":
        return products.of_wmma(instruction.modifiers), sources
    selector = None
    if any(each.startswith("sp") for each in instruction.modifiers):
        if not isinstance(last := sources.pop(), Integer):
            raise BadOperand
        selector = last.value
    return products.of_mma(instruction.modifiers, selector), sources


def _multiply(context: Context, instruction: Instruction) -> None:
    product, sources = product_of(instruction)
    given = [
        register
        for operand, fragment in zip(sources, product.sources, strict=True)
        for register in moves.registers_of(context, operand, fragment)
    ]
    types = [product.d.register_type] * product.d.registers
    results = context.exchange(instruction, "gpuemu_multiply", given, types, product.packed())
    context.write_each(instruction.operands[0], results)


def _wmma(context: Context, instruction: Instruction) -> None:
    rules: dict[str, Rule] = {"load": moves.load_fragment, "store": moves.store_fragment, "mma": _multiply}
    rules[chosen(instruction, rules)](context, instruction)


RULES: dict[str, Rule] = {
    "mma": _multiply,
    "wmma": _wmma,
    "wgmma": warpgroups.wgmma,
    "ldmatrix": moves.load_tiles,
    "stmatrix": moves.store_tiles,
    "movmatrix": moves.transpose_tile,
}
