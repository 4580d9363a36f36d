"""`tl.dot_scaled`: operands in the OCP microscaling formats, each group along k with its own scale."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from gpuemu_device.llvm.builder import Val
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.reductions import matrix_product, rounded
from gpuemu_triton.engine.lowering.shapes import stack
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.model import Op

_E2M1 = 4  # in ScaleDotElemType


def _nibble(byte: Val, shift: int) -> Val:
    """An e2m1 number: 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with a sign."""
    code = byte.to("i32") >> shift
    size = code & 7
    bits = (size < 2).select(size * (126 << 23), (size << 22) + (126 << 23))
    return (bits | (code & 8) << 28).bits("float")


def _power_of_two(byte: Val) -> Val:
    """An e8m0 scale."""
    exponent = byte.to("i32")
    return exponent.eq(255).select(math.nan, exponent.eq(0).select(1 << 22, exponent << 23).bits("float"))


def _swap(tile: Tile) -> Tile:
    rank = len(tile.shape)
    return tile.permute([*range(rank - 2), rank - 1, rank - 2])


def _unpacked(lowering: Lowering, packed: Tensor, lane: str) -> Tensor:
    """Two e2m1 numbers from each byte along the last axis, the low half first."""
    *outer, size = packed.shape
    halves = stack(
        lowering, *(lowering.apply(Formula(_nibble, (shift,)), [packed], lane) for shift in (0, 4))
    )
    order = [*range(1, len(outer) + 2), 0]
    return lowering.move(
        halves, lambda tile: emit.reshape(lowering.asm, tile.permute(order), (*outer, 2 * size))
    )


def _operand(
    lowering: Lowering, rows: Tensor, scales: list[Tensor], is_packed: bool, along_k: bool
) -> Tensor:
    """An operand with k as its last axis, unpacked and scaled."""
    asm, lane = lowering.asm, "double" if lowering.exact else "float"
    if is_packed:
        rows = (
            _unpacked(lowering, rows, lane)
            if along_k
            else _unpacked(lowering, rows.view(_swap), lane).view(_swap)
        )
    for scale in scales:
        if scale.data.lane == "i8":
            scale = lowering.apply(Formula(_power_of_two), [scale], lane)
        groups = (*scale.shape, rows.shape[-1] // scale.shape[-1])

        def spread(tile: Tile, groups: tuple[int, ...] = groups, shape: tuple[int, ...] = rows.shape) -> Tile:
            return emit.reshape(asm, tile.laid_out(groups, (*tile.strides, 0)), shape)

        rows = lowering.apply(Formula(operator.mul), [rows, lowering.move(scale, spread)], lane)
    return rows


def _dot_scaled(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    (a,), (b,), (c,), a_scales, b_scales = ([lowering.values[v] for v in group] for group in op.segments())
    flags = op.attributes
    left = _operand(lowering, a, a_scales, flags["a_elem_type"] == _E2M1, flags.get("lhs_k_pack", True))
    right = _operand(
        lowering, b.view(_swap), b_scales, flags["b_elem_type"] == _E2M1, flags.get("rhs_k_pack", True)
    )
    return [rounded(lowering, op, matrix_product(lowering, left, right.view(_swap), c))]


RULES: dict[str, Rule] = {"tt.dot_scaled": _dot_scaled}
