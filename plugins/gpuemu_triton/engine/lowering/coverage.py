"""Marks what happens at a program's branches, loops, masks and selects."""

from __future__ import annotations

from collections.abc import Callable

from gpuemu_core.sdk.kernels import Site, SiteKind
from gpuemu_device.coverage.tally import MARKS, REMAINDERS
from gpuemu_device.llvm.builder import Val
from gpuemu_device.llvm.jit import Routine
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering
from gpuemu_triton.engine.lowering.tiles import Tile
from gpuemu_triton.engine.native import marks
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.constants import constant_value
from gpuemu_triton.ir.model import Op, Value


def mark_lanes(lowering: Lowering, op: Op, kind: SiteKind, flags: Tile) -> None:
    """The mask of an access, or the test of a branch or a select."""
    if op.location.is_in_library and kind != "mask":
        return
    # Neither the order of the lanes nor their copies matter.
    axes = sorted(zip(flags.strides, flags.shape, strict=True), reverse=True)
    axes = [(stride, size) for stride, size in axes if stride and size > 1]
    packed = emit.dense(
        lowering.asm, flags.laid_out([size for _, size in axes], [stride for stride, _ in axes])
    )
    _mark(lowering, op, kind, marks.lanes(kind == "mask"), packed.count, packed)


def mark_for(lowering: Lowering, op: Op) -> None:
    if op.location.is_in_library:
        return
    start, stop, step = (each.data for each in lowering.operands(op)[:3])
    stepped = (start, stop, step) if _number(op.operands[2]) != 1 else _divided(lowering, op.operands[1])
    routine = marks.trips(start.lane, not op.attributes.get("unsignedCmp"))
    _mark(lowering, op, "loop", routine, start, stop, step, excused=frozenset() if stepped else REMAINDERS)
    if stepped:
        _mark(lowering, op, "loop", marks.remainder(stepped[0].lane), *stepped)


def count_while(lowering: Lowering, op: Op) -> tuple[Callable[[], object], Callable[[], None]]:
    """Call this before the loop, the first result in its body, and the second after it."""
    asm = lowering.asm
    zero, one = asm.constant("i32", 0), asm.constant("i32", 1)
    count = emit.copy(asm, zero)

    def finish() -> None:
        if not op.location.is_in_library:
            _mark(lowering, op, "loop", marks.trips("i32", True), zero, count, one, excused=REMAINDERS)

    return lambda: emit.apply(asm, Formula(_one_more), [count], "i32", register=count.register), finish


def _one_more(count: Val) -> Val:
    """It stops counting, since a deadlock is known by a frame that no longer changes."""
    return (count + 1).intrinsic("smin", marks.MOST_TRIPS)


def _divided(lowering: Lowering, bound: Value) -> tuple[Tile, Tile, Tile] | None:
    """For a loop up to `n // BLOCK` or `cdiv(n, BLOCK)`: 0, n and BLOCK."""
    while bound.producer and bound.producer.name in ("arith.extsi", "arith.trunci"):
        bound = bound.producer.operands[0]
    if not (bound.producer and bound.producer.name == "arith.divsi"):
        return None
    dividend, divisor = bound.producer.operands
    earlier, start = dividend.producer, 0
    if earlier and earlier.name in ("arith.addi", "arith.subi"):
        added, block = _number(earlier.operands[1]), _number(divisor)
        if added == 1 and earlier.name == "arith.subi":  # n + BLOCK - 1
            start = -1
        elif earlier.name == "arith.addi" and (added is block is None or added == (block or 0) - 1):
            dividend = earlier.operands[0]
    end, step = lowering.values[dividend].data, lowering.values[divisor].data
    return lowering.asm.constant(end.lane, start), end, step


def _number(value: Value) -> int | None:
    op = value.producer
    return int(constant_value(op)) if op and op.name == "arith.constant" else None


def _mark(
    lowering: Lowering,
    op: Op,
    kind: SiteKind,
    routine: Routine,
    *words: int | Tile,
    excused: frozenset[str] = frozenset(),
) -> None:
    # The column numbers it, since a specialisation may lack the sites before it on its line.
    site = Site(op.location.file, op.location.line, kind, op.location.column)
    number, _ = lowering.marked.setdefault(site, (len(lowering.marked), excused))
    lowering.asm.emit(routine, lowering.marks, number * MARKS, *words)
