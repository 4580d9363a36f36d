"""Constants, and the ops that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuemu_device.llvm.builder import Val
from gpuemu_device.sanitizer.layout import Frame
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.constants import constant_value
from gpuemu_triton.ir.model import Op


def _constant(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    lane = lowering.lane(op.result.type)
    value = constant_value(op) if op.name == "arith.constant" else 0
    return [Tensor(lowering.asm.constant(lane, value, op.result.type.shape))]


def _make_range(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    return [Tensor(lowering.asm.constant("i32", np.arange(op.attributes["start"], op.attributes["end"])))]


def _header(first: Frame) -> Rule:
    return lambda lowering, op: [Tensor(lowering.asm.header(Frame(first + op.attributes["axis"])))]


def rearranged(lowering: Lowering, op: Op, tensor: Tensor) -> Tensor:
    shape = op.result.type.shape
    if op.name in ("tt.splat", "tt.broadcast"):
        return tensor.view(lambda tile: tile.broadcast(shape))
    if op.name == "tt.trans":
        return tensor.view(lambda tile: tile.permute(op.attributes["order"]))
    return lowering.move(tensor, lambda tile: emit.reshape(lowering.asm, tile, shape))


def _rearrange(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    return [rearranged(lowering, op, *lowering.operands(op))]


def _split(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    (pairs,) = lowering.operands(op)
    return [pairs.view(partial(Tile.pick, axis=len(pairs.shape) - 1, index=side)) for side in (0, 1)]


def stack(lowering: Lowering, *parts: Tensor) -> Tensor:
    """Tensors of one shape along a new first axis."""
    shape = parts[0].shape
    whole = lowering.new(parts[0].data.lane, (len(parts), *shape))
    for index, part in enumerate(parts):
        lowering.assign([whole.view(partial(Tile.pick, axis=0, index=index))], [part])
    return whole


def _join(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    order = [*range(1, len(op.result.type.shape)), 0]
    return [stack(lowering, *lowering.operands(op)).view(lambda tile: tile.permute(order))]


def _cat(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    shape = op.result.type.shape
    return [
        lowering.move(
            stack(lowering, *lowering.operands(op)), lambda tile: emit.reshape(lowering.asm, tile, shape)
        )
    ]


def _position(index: Val, last: Val, stride: Val, base: Val) -> Val:
    return (index.to("i32") & last) * stride + base


def _is_outside(index: Val, last: Val) -> Val:
    return last.to("i64").below(index.to("i64"))


def _gather(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    """An index out of range is undefined on a GPU; here it wraps around, with a warning."""
    asm, axis, (source, indices) = lowering.asm, op.attributes["axis"], lowering.operands(op)
    source = lowering.move(source, lambda tile: emit.dense(asm, tile))
    shape = indices.shape
    packed = asm.new("i8", source.shape)
    bases = packed.slice(axis, 0, 1).positions()
    constants = [asm.constant("i32", n, shape) for n in (source.shape[axis] - 1, packed.strides[axis], bases)]
    outside = emit.apply(asm, Formula(_is_outside), [indices.data, constants[0]], "i1")
    lowering.call_if_any(outside, lambda call: call.warn("tl.gather is given an index out of range"))
    positions = emit.dense(asm, emit.apply(asm, Formula(_position), [indices.data, *constants], "i32"))
    taken = lowering.move(source, lambda tile: emit.take(asm, tile, positions, asm.new(tile.lane, shape)))
    return [Tensor(taken.data, lowering.joint_taint([taken, indices], keep_wraps=True))]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("arith.constant", "ub.poison"), _constant),
    "tt.make_range": _make_range,
    "tt.get_program_id": _header(Frame.X),
    "tt.get_num_programs": _header(Frame.SIZE_X),
    **dict.fromkeys(("tt.splat", "tt.broadcast", "tt.trans"), _rearrange),
    **dict.fromkeys(("tt.reshape", "tt.expand_dims", "tt.unsplat"), _rearrange),
    "tt.split": _split,
    "tt.join": _join,
    "tt.cat": _cat,
    "tt.gather": _gather,
}
