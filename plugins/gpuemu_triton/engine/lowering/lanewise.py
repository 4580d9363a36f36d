"""Scalar functions applied to every element: the regions of reductions, scans and `tl.map_elementwise`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from gpuemu_device.llvm.builder import size_of
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.control import counting, run_function
from gpuemu_triton.engine.lowering.shapes import stack
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native import compute
from gpuemu_triton.ir.flow import ACCESSES
from gpuemu_triton.ir.model import Op

_NEEDS_A_SCALAR = ACCESSES | {"tt.call", "tt.print"}


def run_region(lowering: Lowering, op: Op, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Straight-line code runs on whole tiles; anything else runs on one element at a time."""
    *steps, end = op.body().ops
    blocks = any(result.type.shape for step in steps for result in step.results)
    if (
        blocks
        or len(op.regions[0]) > 1
        or any(step.regions or step.name in _NEEDS_A_SCALAR for step in steps)
    ):
        return _one_at_a_time(lowering, op, arguments)
    lowering.bind(op.body().arguments, arguments)
    lowering.run(steps)
    return [part.view(partial(Tile.broadcast, shape=arguments[0].shape)) for part in lowering.operands(end)]


def _one_at_a_time(lowering: Lowering, op: Op, arguments: Sequence[Tensor]) -> list[Tensor]:
    asm, shape = lowering.asm, arguments[0].shape
    end = next(block.ops[-1] for block in op.regions[0] if block.ops[-1].name.endswith(".return"))
    sources = [lowering.move(argument, partial(emit.dense, asm)) for argument in arguments]
    results = [lowering.new(lowering.lane(value.type), shape) for value in end.operands]
    # Written once before the loop, so that their registers are their own throughout it.
    lowering.assign(results, [Tensor(asm.constant(result.data.lane, 0)) for result in results])
    start, stop, step = (asm.constant("i32", number) for number in (0, math.prod(shape), 1))
    with counting(lowering, start, stop, step) as index:

        def element(tile: Tile) -> Tile:
            return emit.take(asm, tile, index, asm.new(tile.lane, ()))

        def put(target: Tile, source: Tile) -> None:
            asm.emit(compute.put(size_of(target.lane)), target, index, source, writes=[target])

        scalars = lowering.variables(end.operands)
        run_function(lowering, op, [lowering.move(source, element) for source in sources], scalars)
        asm.op = op
        for result, scalar in zip(results, scalars, strict=True):
            put(result.data, scalar.data)
            with asm.only(tracking=True):
                put(lowering.taint(result), lowering.taint(scalar))
    return results


def _map_elementwise(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    """The function takes and gives `pack` neighbouring elements of each tensor."""
    asm, pack, shape = lowering.asm, op.attributes["pack"], op.result.type.shape
    groups = (math.prod(shape) // pack, pack)
    flat = [
        lowering.move(part, lambda tile: emit.reshape(asm, tile, groups)) for part in lowering.operands(op)
    ]
    arguments = [part.view(partial(Tile.pick, axis=1, index=index)) for part in flat for index in range(pack)]
    members = run_region(lowering, op, arguments)
    stacks = (stack(lowering, *members[first : first + pack]) for first in range(0, len(members), pack))
    return [
        lowering.move(rows, lambda tile: emit.reshape(asm, tile.permute((1, 0)), shape)) for rows in stacks
    ]


RULES: dict[str, Rule] = {"tt.map_elementwise": _map_elementwise}
