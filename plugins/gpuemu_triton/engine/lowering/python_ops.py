"""Ops that are seldom on a hot path, which Python carries out."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuemu_core.sdk.showing import is_in_a_call, note_hidden_print
from gpuemu_device import printing
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.arithmetic import select
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.reductions import folded_taint
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native import steps
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.descriptors import DEMANDS
from gpuemu_triton.ir.model import Op
from gpuemu_triton.ir.stops import Stop, stop_at


def _assert(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    (condition,) = lowering.operands(op)
    message = op.attributes["message"]
    lowering.require_defined(
        condition, "is used as an address" if message in DEMANDS else "is tested by device_assert"
    )
    failed = emit.apply(lowering.asm, Formula(operator.invert), [condition.data], "i1")
    lowering.call_if_any(failed, lambda call: call.assertion(message))
    return []


def _print(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    tiles, prefix = [tensor.data for tensor in lowering.operands(op)], op.attributes["prefix"]
    if (stop := stop_at(op)) is not None:
        return [] if stop.kind == "mark" else _stop(lowering, stop, tiles)

    def shown(array: np.ndarray, position: int) -> np.ndarray:
        type = op.operands[position].type
        if op.attributes["hex"]:
            raw = array.astype(storage_dtype(type)).view(f"u{type.itemsize}")
            return np.char.mod(f"0x%0{2 * type.itemsize}x", raw)
        if type.is_float:
            return np.char.mod("%f", array)
        return np.char.mod(
            "%d", array if op.attributes["isSigned"][position] else array.view(f"u{array.itemsize}")
        )

    def lines(call: Any) -> Iterator[str]:
        if not tiles:
            yield prefix
        for position, tile in enumerate(tiles):
            operand = f"(operand {position}) " if len(tiles) > 1 else ""
            for index, text in np.ndenumerate(shown(call.array(tile), position)):
                place = ", ".join(
                    f"{i:{len(str(size - 1))}}" for i, size in zip(index, tile.shape, strict=True)
                )
                yield f" idx ({place}){prefix}{operand}{text}"

    def handler(call: Any) -> None:
        if call.scene.rehearsed is not None:
            return
        if not is_in_a_call():
            print("\n".join(f"pid {call.program_id}{line}" for line in lines(call)))  # noqa: T201
        elif printing.is_watched(call.program_id):
            texts = (f"{line.removeprefix(' idx ()').lstrip()}\n" for line in lines(call))
            printing.show(call.scene.details(op, call.program), texts)
        else:
            note_hidden_print(op.location.file, op.location.line, prefix)

    lowering.asm.emit(steps.call(), reads=tiles, handler=handler)
    return []


def _stop(lowering: Lowering, stop: Stop, tiles: list[Tile]) -> Sequence[Tensor]:
    from gpuemu_triton.engine.lowering.prompt import reach  # pdb is slow to import

    lowering.asm.emit(steps.call(), reads=tiles, handler=lambda call: reach(call, stop, tiles))
    return []


def _histogram(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    """Values outside the bins are dropped; before Triton 3.8 they wrapped around."""
    asm, (values, *mask), (bins,) = lowering.asm, lowering.operands(op), op.result.type.shape
    if lowering.program.triton < (3, 8):
        last = Tensor(asm.constant(values.data.lane, bins - 1))
        values = lowering.apply(Formula(operator.and_), [values, last], values.data.lane)
    if mask:
        values = select(lowering, mask[0], values, Tensor(asm.constant(values.data.lane, -1)))
    counts = asm.new("i32", (bins,))

    def handler(call: Any) -> None:
        seen = call.array(values.data)
        call.array(counts)[:] = np.bincount(seen[(seen >= 0) & (seen < bins)], minlength=bins)

    asm.emit(steps.call(), reads=[values.data], writes=[counts], handler=handler)
    taint = folded_taint(lowering, values, 0)
    return [Tensor(counts, taint and taint.broadcast((bins,)))]


RULES: dict[str, Rule] = {
    "tt.assert": _assert,
    "tt.print": _print,
    "tt.histogram": _histogram,
}
