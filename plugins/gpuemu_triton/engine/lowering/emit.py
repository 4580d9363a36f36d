"""Whole-tile steps, built from instructions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuemu_device.llvm.builder import Val, size_of
from gpuemu_device.llvm.jit import vector_registers
from gpuemu_triton.engine.lowering.assembler import Assembler
from gpuemu_triton.engine.lowering.tiles import Register, Shape, Tile, dense_strides, merge_axes
from gpuemu_triton.engine.native import compute
from gpuemu_triton.engine.native.compute import Formula


def _same(value: Val) -> Val:
    return value


SAME = Formula(_same)


def common_shape(tiles: Sequence[Tile]) -> Shape:
    """Operands have one shape, except that scalars go with any."""
    return max((tile.shape for tile in tiles), key=len)


def apply(
    asm: Assembler,
    formula: Formula,
    tiles: Sequence[Tile],
    lane: str,
    alarm: Formula | None = None,
    register: Register | None = None,
) -> Tile:
    """The formula on each element, computed once along any axis where no operand varies."""
    shape = common_shape(tiles)
    tiles = [tile.broadcast(shape) for tile in tiles]
    varying = tuple(
        size if any(tile.strides[axis] for tile in tiles) else 1 for axis, size in enumerate(shape)
    )
    result = Tile(register, lane, varying, dense_strides(varying)) if register else asm.new(lane, varying)
    _apply_into(asm, formula, [tile.laid_out(varying, tile.strides) for tile in tiles], result, alarm)
    return result.broadcast(shape)


def _apply_into(
    asm: Assembler, formula: Formula, tiles: Sequence[Tile], result: Tile, alarm: Formula | None = None
) -> None:
    types = tuple(tile.lane for tile in tiles)
    if result.count == 1:
        asm.emit(compute.scalar(formula, types, result.lane, alarm), result, *tiles, writes=[result])
        return
    rows, columns, operands = as_rows(asm, tiles)
    routine = compute.elementwise(
        formula, types, result.lane, alarm, tuple(step == 1 for *_, step in operands)
    )
    words: list[Tile | int] = []
    for tile, stride, _ in operands:
        words += [tile, stride * size_of(tile.lane)]
    asm.emit(routine, rows, columns, result, *words, writes=[result])


def as_rows(
    asm: Assembler, tiles: Sequence[Tile], min_columns: int = 1
) -> tuple[int, int, list[tuple[Tile, int, int]]]:
    """Rows, columns, and each tile with its row stride and a column step of 0 or 1; copies if it must."""
    axes = merge_axes(tiles)
    if axes and any(step not in (0, 1) for step in axes[-1][1]):
        tiles = [t if step in (0, 1) else dense(asm, t) for t, step in zip(tiles, axes[-1][1], strict=True)]
        axes = merge_axes(tiles)
    if len(axes) > 2 or (len(axes) == 2 and axes[1][0] < min_columns):
        tiles = [tile if tile.is_uniform else dense(asm, tile) for tile in tiles]
        axes = merge_axes(tiles)
    (rows, strides), (columns, steps) = [(1, [0] * len(tiles))] * (2 - len(axes)) + axes
    return rows, columns, list(zip(tiles, strides, steps, strict=True))


def dense(asm: Assembler, tile: Tile) -> Tile:
    return tile if tile.is_dense else copy(asm, tile)


def copy(asm: Assembler, source: Tile, target: Tile | None = None) -> Tile:
    """Copy into a dense tile, of which up to a vector past the end may be overwritten too."""
    target = target or asm.new(source.lane, source.shape)
    axes = [(size, stride) for size, (stride,) in merge_axes([source])]
    side = min(16, vector_registers()[1] // size_of(source.lane))
    if len(axes) <= 2 and (not axes or axes[-1][1] in (0, 1)):
        _apply_into(asm, SAME, [source], target)
    elif [stride for _, stride in axes] == [1, axes[0][0]] and all(size % side == 0 for size, _ in axes):
        routine = compute.transpose(f"i{8 * size_of(source.lane)}", side)
        asm.emit(routine, axes[0][0], axes[1][0], target, source, writes=[target])
    else:
        take(asm, source, asm.constant("i32", source.positions()), target)
    return target


def take(asm: Assembler, source: Tile, positions: Tile, target: Tile) -> Tile:
    routine = compute.take(size_of(source.lane), 1 if target.count % 8 else 8)
    asm.emit(routine, target.count, target, source, positions, writes=[target])
    return target


def reshape(asm: Assembler, tile: Tile, shape: Shape) -> Tile:
    return tile.reshape(shape) or reshape(asm, copy(asm, tile), shape)


def heads(asm: Assembler, tile: Tile, axis: int, length: int) -> Tile:
    """Cut an axis into runs of this length, and give each lane the first element of its run."""
    if not tile.strides[axis]:
        return tile
    varying = tuple(size if stride else 1 for size, stride in zip(tile.shape, tile.strides, strict=True))
    firsts = np.arange(varying[axis]) // length * length
    positions = tile.laid_out(varying, tile.strides).positions().take(firsts, axis)
    return take(asm, tile, asm.constant("i32", positions), asm.new(tile.lane, varying)).broadcast(tile.shape)


def assign(asm: Assembler, pairs: Sequence[tuple[Tile, Tile]]) -> None:
    """Copy each (target, source) as if all at once."""
    pairs = [(target, source.broadcast(target.shape)) for target, source in pairs if target != source]
    overwritten = {target.register for target, _ in pairs}
    safe = [copy(asm, source) if source.register in overwritten else source for _, source in pairs]
    for (target, _), source in zip(pairs, safe, strict=True):
        copy(asm, source, target)
