"""TMA clips a store to the descriptor's shape in steps of 16 bytes, so it can run on past the last column."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gpuemu_device.buffers import DEFINED, View
from gpuemu_device.llvm.builder import Val
from gpuemu_device.sanitizer.layout import ADDRESS_MASK
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering
from gpuemu_triton.engine.lowering.tiles import Tensor
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.descriptors import ALIGNMENT
from gpuemu_triton.ir.model import Op

_ADDS = (4, 5)  # of tt.atomic_rmw


def _without(lanes: Val, others: Val) -> Val:
    return lanes & ~others


def with_tail(lowering: Lowering, op: Op, mask: Tensor) -> Tensor:
    """The mask of a store through a descriptor, with those lanes past its end that land in the tensor."""
    asm, (pointers, values, *_), type = lowering.asm, lowering.operands(op), op.operands[0].type.pointee
    shape = pointers.shape
    reached = emit.heads(asm, mask.data.broadcast(shape), len(shape) - 1, ALIGNMENT // type.itemsize)
    tail = emit.copy(asm, emit.apply(asm, Formula(_without), [reached, mask.data], "i1"))

    def handler(call: Any) -> None:
        lanes = call.array(tail) != 0
        tagged, stored = call.array(pointers.data)[lanes], call.array(values.data)[lanes]
        entry = call.scene.entry(op, int(tagged[0]))
        if entry is None:
            return
        offsets = (tagged & ADDRESS_MASK) - entry.view.buffer.address
        call.array(tail)[lanes] = inside = _are_elements(entry.view, offsets)
        with np.errstate(all="ignore"):
            changes = _changes_data(op, entry.view, offsets, stored.astype(storage_dtype(type)))
        if (harmed := tagged[changes & ~inside]).size:
            text = f"which is not one of its elements: TMA stores on to a multiple of {ALIGNMENT} bytes"
            raise call.pointer_fault("out_of_bounds", text, int(harmed[0]))

    lowering.call_if_any(tail, handler, [pointers.data, values.data])
    return Tensor(emit.apply(asm, Formula(operator.or_), [mask.data, tail], "i1"), mask.taint)


def _are_elements(view: View, offsets: np.ndarray) -> np.ndarray:
    rest = offsets // view.itemsize - view.offset
    inside = rest >= 0
    for size, stride in reversed(view.axes()):
        rest = rest - np.minimum(rest // stride, size - 1) * stride
    return np.asarray(inside & (rest == 0))


def _changes_data(op: Op, view: View, offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Padding that nobody wrote is no one's data, and a GPU's allocations end on a multiple of 256 bytes."""
    buffer, size = view.buffer, values.itemsize
    within = (offsets >= 0) & (offsets + size <= buffer.nbytes)
    offsets = np.where(within, offsets, 0)
    states = buffer.fill ^ (0 if buffer.states is None else buffer.states[offsets])
    if op.attributes.get("atomic_rmw_op") in _ADDS:
        differs = values != 0
    else:
        words = View(buffer, f"int{8 * size}", 0, (buffer.nbytes // size,), (1,)).values()
        differs = words[offsets // size] != values.view(words.dtype)
    return np.asarray(within & (states == DEFINED) & differs)
