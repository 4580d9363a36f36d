"""`tl.inline_asm_elementwise`: elements into a thread's registers, and its results out of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_device.llvm.builder import Function, Val
from gpuemu_ptx.syntax.model import Integer, Symbol
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.tiles import Shape, Tensor, Tile
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.engine.ptx.registers import Contents, Refused, Registers
from gpuemu_triton.engine.ptx.statements import Statement, execute, statements_of
from gpuemu_triton.ir.model import Op, Type, Value


@dataclass(frozen=True)
class _Snippet:
    """It takes `pack` neighbouring elements of each operand, and gives as many of each result."""

    statements: tuple[Statement, ...]
    operands: tuple[str, ...]
    results: tuple[str, ...]
    pack: int
    ties: tuple[tuple[int, int], ...]  # an input that starts out in an output's register
    exact: bool

    def registers(self, elements: Sequence[str]) -> Iterator[tuple[str, int]]:
        """Each register's element type and count: Triton fills 32 bits with the narrow ones."""
        for element in elements:
            count = min(max(32 // Type(element).bits, 1), self.pack)
            yield from [(element, count)] * (self.pack // count)


def _evaluate(*arguments: Any) -> Val:
    """The results' element at `position`, counting through one result after another."""
    *inputs, snippet, position = arguments
    registers, given = Registers(inputs[0].fn, snippet.exact), iter(inputs)
    outputs = list(snippet.registers(snippet.results))
    for number, (element, count) in enumerate(snippet.registers(snippet.operands), len(outputs)):
        registers.held[f"${number}"] = Contents(element, tuple(next(given) for _ in range(count)))
    for output, input in snippet.ties:
        registers.held[f"${output}"] = registers.contents(Symbol(f"${input}"), "i32")
    for statement in snippet.statements:
        execute(registers, statement)
    number, part = [(n, part) for n, (_, count) in enumerate(outputs) for part in range(count)][position]
    written = f"${number}" in registers.held  # a fence has only a dummy result
    result: Val = registers.elements(Symbol(f"${number}") if written else Integer(0), *outputs[number])[part]
    return result


def _elements(values: Sequence[Value]) -> tuple[str, ...]:
    return tuple("i64" if value.type.is_pointer else value.type.element for value in values)


def _members(lowering: Lowering, tile: Tile, pack: int) -> list[Tile]:
    """The first element of every group, then the second, and so on. A short tile is repeated."""
    if pack == 1:
        return [tile]
    size = min(pack, tile.count)
    groups = emit.reshape(lowering.asm, tile, (tile.count // size, size))
    return [groups.pick(1, index % size) for index in range(pack)]


def _regrouped(lowering: Lowering, members: Sequence[Tile], shape: Shape) -> Tile:
    asm, kept = lowering.asm, members[: math.prod(shape)]
    if len(members) == 1:
        return members[0].broadcast(shape)
    rows = asm.new(kept[0].lane, (len(kept), math.prod(shape) // len(kept)))
    for index, member in enumerate(kept):
        emit.assign(asm, [(rows.pick(0, index), member)])
    return emit.reshape(asm, rows.permute((1, 0)), shape)


def _inline(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    asm, text, pack = lowering.asm, op.attributes["asm_string"], op.attributes["packed_element"]
    constraints = [each.strip() for each in op.attributes["constraints"].split(",")]
    ties = tuple((int(each), number) for number, each in enumerate(constraints) if each.isdigit())
    operands = lowering.operands(op)
    tiles = [member for operand in operands for member in _members(lowering, operand.data, pack)]
    tiles = tiles or [asm.constant("i32", 0)]
    try:  # a dry run, so that the refusal comes before anything is launched
        snippet = _Snippet(
            statements_of(text), _elements(op.operands), _elements(op.results), pack, ties, lowering.exact
        )
        scratch = Function(0)
        _evaluate(*(scratch.constant(tile.lane, 0) for tile in tiles), snippet, 0)
    except Refused as refused:
        shown = " ".join(text.split())
        shown = shown if len(shown) < 80 else f"{shown[:77]}..."
        raise lowering.refuse(f"{refused} in the inline PTX `{shown}`") from None
    # Which elements share a register is Triton's choice, so a neighbour's taint must not spread.
    taint, results = lowering.joint_taint(operands), []
    for first, result in enumerate(op.results):
        formulas = (Formula(_evaluate, (snippet, first * pack + index)) for index in range(pack))
        members = [emit.apply(asm, formula, tiles, lowering.lane(result.type)) for formula in formulas]
        results.append(Tensor(_regrouped(lowering, members, result.type.shape), taint))
    return results


RULES: dict[str, Rule] = {"tt.elementwise_inline_asm": _inline}
