"""Moving matrices between memory and the registers of a warp.

The hardware does each as one step of a converged warp, so the lanes meet both before and after.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.bits import Bits, defined, joined, split
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.layout import WARP, Space
from gpuemu_ptx.engine.matrices import layouts
from gpuemu_ptx.engine.matrices.layouts import WIDTHS, Step
from gpuemu_ptx.engine.matrices.products import WMMA_SHAPES, Fragment, accumulators_of, shape_in
from gpuemu_ptx.engine.operands import BadOperand, members
from gpuemu_ptx.engine.rules.forms import SHARED, allow, chosen
from gpuemu_ptx.syntax.model import Instruction, Operand

_ROW_BYTES = 16
_COUNTS = {"x1": 1, "x2": 2, "x4": 4}
_HALF_REGISTERS = 8  # a fragment of A or B in f16 has this many, by repeating itself if need be


def registers_of(context: Context, operand: Operand, fragment: Fragment) -> list[Bits]:
    if len(members(operand)) < fragment.registers:
        raise BadOperand
    return [context.read(each, fragment.register_type) for each in members(operand)[: fragment.registers]]


@contextmanager
def _only_when(context: Context, condition: Val) -> Iterator[None]:
    known = context.registers.recent.copy()
    with context.fn.when(condition):
        yield
    context.registers.recent = known


def fragment_of(instruction: Instruction) -> tuple[str, Fragment]:
    """Which operand it is, and its layout with the lines of memory as rows."""
    modifiers, shape = instruction.modifiers, shape_in(instruction.modifiers)
    operand, type = chosen(instruction, tuple("abcd")), chosen(instruction, WIDTHS)
    known = {"load", "store", "sync", "aligned", "row", "col", "global", "m{}n{}k{}".format(*shape)}
    allow(instruction, SHARED, known, {operand, type})
    inputs = [each for each, shapes in WMMA_SHAPES.items() if shape in shapes]
    if type not in (inputs if operand in "ab" else [each for a in inputs for each in accumulators_of(a)]):
        raise BadOperand
    layout = layouts.of_wmma(operand, shape, type)
    layout = layout.transposed() if "col" in modifiers else layout
    return operand, Fragment(layout, type)


def _runs(context: Context, instruction: Instruction, place: Operand) -> tuple[list[Val], int]:
    """The address of each run of this lane's elements that lie together in memory, and a run's bytes."""
    operand, fragment = fragment_of(instruction)
    layout, width, space = fragment.layout, WIDTHS[fragment.type], context.space_of(instruction)
    run = 1
    while run < layout.held and layout.place(run) == Step(0, run):
        run *= 2
    if run * width < 8:
        raise BadOperand
    start, stride = context.address(instruction, place, space), context.fn.word(layout.columns)
    for given in instruction.operands[2:]:
        stride = context.checked(context.read(given, "u32"), instruction).to("i64")
    stride = stride * width >> 3
    if space is Space.SHARED and operand in "ab" and (width == 16 or run > 1):
        _require_aligned_lines(context, instruction, start, stride, _ROW_BYTES)  # it becomes ldmatrix
    elif width == 16:
        _require_aligned_lines(context, instruction, start, stride, 4)
    lane = context.special("%laneid", "i64")
    for bit, step in enumerate(layout.lanes):
        start += (lane >> bit & 1) * (stride * step.rows + step.columns * width // 8)
    steps = [layout.place(element) for element in range(0, layout.held, run)]
    return [start + stride * step.rows + step.columns * width // 8 for step in steps], run * width // 8


def _require_aligned_lines(
    context: Context, instruction: Instruction, start: Val, stride: Val, size: int
) -> None:
    """The hardware's accesses are wider than a lane's runs. One like them gets the fault reported."""
    with _only_when(context, ((start | stride) & size - 1).ne(0)):
        misaligned = (start & size - 1).eq(0).select(start + stride, start)
        context.load(instruction, context.space_of(instruction), misaligned, size)


def _regrouped(parts: Sequence[Bits], count: int) -> list[Bits]:
    """The same bits in `count` equal pieces."""
    if count >= len(parts):
        return [piece for part in parts for piece in split(part, count // len(parts))]
    size = len(parts) // count
    return [joined(parts[at : at + size]) for at in range(0, len(parts), size)]


def load_fragment(context: Context, instruction: Instruction) -> None:
    target, source, *_ = instruction.operands
    operand, fragment = fragment_of(instruction)
    context.meet(instruction)
    addresses, size = _runs(context, instruction, source)
    runs = [context.load(instruction, context.space_of(instruction), each, size) for each in addresses]
    context.meet(instruction)
    repeats = _HALF_REGISTERS // fragment.registers if fragment.type == "f16" and operand in "ab" else 1
    context.write_each(target, _regrouped(runs, fragment.registers) * repeats)


def store_fragment(context: Context, instruction: Instruction) -> None:
    target, source, *_ = instruction.operands
    registers = registers_of(context, source, fragment_of(instruction)[1])
    context.meet(instruction)
    addresses, _ = _runs(context, instruction, target)
    for address, run in zip(addresses, _regrouped(registers, len(addresses)), strict=True):
        context.store(instruction, context.space_of(instruction), address, run)
    context.meet(instruction)


def _tiles(instruction: Instruction) -> int:
    allow(instruction, SHARED, _COUNTS, {"sync", "aligned", "m8n8", "trans"})
    chosen(instruction, {"b16"})
    return 1 if instruction.name == "movmatrix" else _COUNTS[chosen(instruction, _COUNTS)]


def _moved(
    context: Context, instruction: Instruction, given: Sequence[Bits], *, from_rows: bool, to_rows: bool
) -> list[Bits]:
    tiles = _tiles(instruction)
    move = struct.pack("4H", tiles, from_rows, to_rows, "trans" in instruction.modifiers)
    return context.exchange(
        instruction, "gpuemu_move_tiles", given, ["b32"] * (4 if to_rows else tiles), move
    )


def _has_a_row(context: Context, instruction: Instruction) -> Val:
    """The addresses of the other lanes are not looked at."""
    rows = 8 * _tiles(instruction)
    return context.special("%laneid") < rows if rows < WARP else context.fn.constant("i1", 1)


def load_tiles(context: Context, instruction: Instruction) -> None:
    target, source = instruction.operands
    space = context.space_of(instruction)
    row = [[context.fn.variable(each) for each in defined(context.fn.constant("i32", 0))] for _ in range(4)]
    context.meet(instruction)
    with _only_when(context, _has_a_row(context, instruction)):
        words = context.load_each(instruction, space, context.address(instruction, source, space), "i32", 4)
        for (value, undefined), word in zip(row, words, strict=True):
            value.set(word.value)
            undefined.set(word.undefined)
    given = [Bits(value.get(), undefined.get()) for value, undefined in row]
    context.write_each(target, _moved(context, instruction, given, from_rows=True, to_rows=False))


def store_tiles(context: Context, instruction: Instruction) -> None:
    target, source = instruction.operands
    space, given = context.space_of(instruction), [context.read(each, "b32") for each in members(source)]
    if len(given) != _tiles(instruction):
        raise BadOperand
    row = _moved(context, instruction, given, from_rows=False, to_rows=True)
    with _only_when(context, _has_a_row(context, instruction)):
        context.store_each(instruction, space, context.address(instruction, target, space), row)
    context.meet(instruction)


def transpose_tile(context: Context, instruction: Instruction) -> None:
    target, source = instruction.operands
    given = [context.read(source, "b32")]
    context.write_each(target, _moved(context, instruction, given, from_rows=False, to_rows=False))
