"""Reductions, scans and dots."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpuemu_device.llvm.builder import Val, size_of
from gpuemu_device.llvm.jit import vector_registers
from gpuemu_device.sanitizer.layout import LANES
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.arithmetic import formula_of
from gpuemu_triton.engine.lowering.assembler import Assembler
from gpuemu_triton.engine.lowering.context import UNDEFINED_UNION, Lowering, Rule
from gpuemu_triton.engine.lowering.lanewise import run_region
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native import compute
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.model import Op
from gpuemu_triton.ir.program import AMPERE

_TF32 = 0  # tt.dot's inputPrecision
_COMMUTATIVE = frozenset(
    f"arith.{name}"
    for name in (
        *("addf", "addi", "mulf", "muli", "andi", "ori", "xori", "maxsi", "maxui", "minsi", "minui"),
        *("maxnumf", "minnumf", "maximumf", "minimumf"),
    )
)


def _slices(parts: Sequence[Tensor], axis: int, start: int, count: int, step: int = 1) -> list[Tensor]:
    return [part.view(lambda tile: tile.slice(axis, start, count, step)) for part in parts]


def fold(asm: Assembler, formula: Formula, tile: Tile, axis: int) -> Tile:
    """Reduce an axis to size 1 with a commutative formula."""
    shape = tile.shape
    inner = math.prod(shape[axis + 1 :])
    length = shape[axis] * inner
    if length < LANES:
        while (half := tile.shape[axis] // 2) > 0:
            tile = emit.apply(
                asm, formula, [tile.slice(axis, 0, half), tile.slice(axis, half, half)], tile.lane
            )
        return tile
    source = emit.dense(asm, tile)
    result, scratch = (
        asm.new(tile.lane, (*shape[:axis], 1, *shape[axis + 1 :])),
        asm.new(tile.lane, (length,)),
    )
    routine = compute.fold(formula, tile.lane, min(inner, LANES))
    asm.emit(routine, tile.count // length, length, inner, result, source, scratch, writes=[result])
    return result


def folded_taint(lowering: Lowering, tensor: Tensor, axis: int) -> Tile | None:
    with lowering.asm.only(tracking=True):
        return fold(lowering.asm, UNDEFINED_UNION, tensor.taint, axis) if tensor.taint else None


def _reduce(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    axis, parts = op.attributes["axis"], lowering.operands(op)
    first, *rest = op.body().ops
    plain = len(parts) == len(rest) == 1 and set(first.operands) == set(op.body().arguments)
    plain = plain and rest[0].operands == first.results
    if plain and first.name in _COMMUTATIVE and (formula := formula_of(lowering, first)):
        parts = [
            Tensor(fold(lowering.asm, formula, parts[0].data, axis), folded_taint(lowering, parts[0], axis))
        ]
    while (half := parts[0].shape[axis] // 2) > 0:  # neighbours first, which keeps the elements' order
        parts = run_region(lowering, op, _slices(parts, axis, 0, half, 2) + _slices(parts, axis, 1, half, 2))
    shape = op.result.type.shape
    return [lowering.move(part, lambda tile: emit.reshape(lowering.asm, tile, shape)) for part in parts]


def _scan(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    """Hillis and Steele's scan, with the scanned axis first so that every shift is a plain offset."""
    axis, shape = op.attributes["axis"], op.result.type.shape
    size, order = shape[axis], [axis, *(other for other in range(len(shape)) if other != axis)]
    direction = (size - 1, size, -1) if op.attributes["reverse"] else (0, size, 1)
    sources = _slices(
        [part.view(lambda t: t.permute(order)) for part in lowering.operands(op)], 0, *direction
    )
    parts = [lowering.new(source.data.lane, source.shape) for source in sources]
    lowering.assign(parts, sources)
    for level in range(size.bit_length() - 1):
        distance = 1 << level
        earlier, later = (_slices(parts, 0, start, size - distance) for start in (0, distance))
        lowering.assign(later, run_region(lowering, op, earlier + later))
    back = [order.index(position) for position in range(len(shape))]
    return [part.view(lambda tile: tile.permute(back)) for part in _slices(parts, 0, *direction)]


def _truncate_to_tf32(value: Val) -> Val:
    return (value.bits() & 0xFFFFE000).bits("float")


def matrix_product(
    lowering: Lowering, a: Tensor, b: Tensor, c: Tensor, rounding: str | None = None
) -> Tensor:
    """`rounding` is a format that every partial sum is rounded to."""
    asm, lane, shape = lowering.asm, c.data.lane, c.shape
    *batch, m, n = shape
    registers, register_bytes = vector_registers()
    width = min(n, register_bytes // size_of(lane) * registers // 8)
    height = min(m, 4 if width * size_of(lane) > register_bytes * registers // 16 else 8)
    left, right = (
        emit.dense(
            asm, tile if tile.lane == lane else emit.apply(asm, Formula(Val.to, (lane, True)), [tile], lane)
        )
        for tile in (a.data, b.data)
    )
    uniform = c.data.is_uniform
    addend = emit.dense(asm, c.data.laid_out([width], [0]) if uniform else c.data)
    result, sizes = asm.new(lane, shape), (math.prod(batch), m, n, a.shape[-1])
    asm.emit(
        compute.dot(lane, height, width, rounding),
        *sizes,
        result,
        left,
        right,
        addend,
        not uniform,
        writes=[result],
    )
    asm.work += math.prod(sizes) // 4
    folded = (folded_taint(lowering, a, len(shape) - 1), folded_taint(lowering, b, len(shape) - 2), c.taint)
    return Tensor(result, lowering.joint_taint([Tensor(result, t and t.broadcast(shape)) for t in folded]))


def rounded(lowering: Lowering, op: Op, tensor: Tensor) -> Tensor:
    rounding, lane = lowering.rounding(op.result.type), lowering.lane(op.result.type)
    return lowering.apply(Formula(emit.SAME.function, (), rounding), [tensor], lane) if rounding else tensor


def _dot(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    a, b, c = lowering.operands(op)
    if (
        op.operands[0].type.element == "f32"
        and op.attributes["inputPrecision"] == _TF32
        and not lowering.exact
    ):
        a, b = (lowering.apply(Formula(_truncate_to_tf32), [operand], "float") for operand in (a, b))
    # Triton uses no tensor core before Ampere, and there sums a narrow result in that type, term by term.
    rounding = lowering.rounding(op.result.type) if lowering.program.capability < AMPERE else None
    return [rounded(lowering, op, matrix_product(lowering, a, b, c, rounding))]


RULES: dict[str, Rule] = {"tt.reduce": _reduce, "tt.scan": _scan, "tt.dot": _dot}
