"""Lowering for a traced launch: around each op, the code stops to tell the launch's log."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpuemu_triton.engine.lowering.context import Lowering
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native import steps
from gpuemu_triton.ir.flow import ACCESSES, LOADS, LOOPS, mask_of
from gpuemu_triton.ir.model import Block, Op

_OPENING = LOOPS | {"scf.if", "tt.call"}


class TracedLowering(Lowering):
    _followed: Tile  # whether this program's steps are wanted, which its log keeps up to date
    _lanewise = 0  # how deep it is in the scalar functions of reductions, which are not traced

    def begin(self, arguments: Sequence[Tile]) -> None:
        self._followed = self.asm.argument("i1")
        self._tell(
            lambda log, call: log.begin(call.program_id, lambda: list(map(call.array, arguments))),
            arguments,
            always=True,
        )

    def run(self, ops: Sequence[Op]) -> None:
        outer = self.asm.op
        for self.asm.op in ops:
            (self._run_traced if not self._lanewise else self._run_plainly)(self.asm.op)
        self.asm.op = outer

    def run_block(self, block: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
        if self._lanewise:
            return super().run_block(block, arguments)
        counter = [arguments[0].data] if block.parent and block.parent.name == "scf.for" else []
        self._tell(lambda log, call: log.entering(call.program_id, block, *map(call.array, counter)), counter)
        passed = super().run_block(block, arguments)
        self._tell(lambda log, call: log.leaving(call.program_id, block.ops[-1]))
        return passed

    def _run_plainly(self, op: Op) -> None:
        super().run([op])

    def _run_traced(self, op: Op) -> None:
        if op.name in _OPENING:
            self._tell(lambda log, call: log.opening(call.program_id, op))
            self._run_plainly(op)
            self._tell(lambda log, call: log.closed(call.program_id, op))
            return
        if op.name in ACCESSES:
            self._tell_access(op)
        self._lanewise += 1
        self._run_plainly(op)
        self._lanewise -= 1
        if results := [self.values[value].data.broadcast(value.type.shape) for value in op.results]:
            self._tell(
                lambda log, call: log.computed(call.program_id, op, list(map(call.array, results))), results
            )

    def _tell_access(self, op: Op) -> None:
        pointers, *others = (
            self.values[value].data.broadcast(op.operands[0].type.shape) for value in op.operands
        )
        mask = self.values[given].data if (given := mask_of(op)) else self.asm.constant("i1", 1)
        stores = op.name not in LOADS
        tiles = [pointers, mask, *([others[op.name == "tt.atomic_cas"]] if stores else [])]

        def tell(log: Any, call: Any) -> None:
            arrays = list(map(call.array, tiles))
            entry = call.scene.entry(op, int(arrays[0].flat[0]))
            log.accessing(call.program_id, op, entry, arrays, bool(call.array(self._followed)))

        self._tell(tell, tiles, always=stores)

    def _tell(
        self, tell: Callable[[Any, Any], None], reads: Sequence[Tile] = (), always: bool = False
    ) -> None:
        def handler(call: Any) -> None:
            if (log := call.scene.log) is not None:
                tell(log, call)
            call.array(self._followed)[...] = log is not None and log.follows(call.program_id)

        if always:
            self.asm.emit(steps.call(), reads=reads, handler=handler)
        else:
            self.call_if_any(self._followed, handler, reads)
