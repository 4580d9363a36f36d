"""The bytes that a torch op reads and writes."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuemu_device.streams.footprints import Footprint, Strided, Touch, scattered, stretch
from gpuemu_device.streams.races import Access
from gpuemu_device.torch_cuda.aten import ALLOCATORS, Call, names
from gpuemu_device.torch_cuda.storage import Allocation, allocation_in, known, storage_of, tensors_in

# These touch only the elements of their first argument that the others select.
_GATHERS = names("index _unsafe_index index_select gather take embedding masked_select")
_SCATTERS = names(
    """index_put _index_put_impl index_copy index_fill index_add index_reduce scatter scatter_add
    scatter_reduce put"""
)
SELECTING = _GATHERS | _SCATTERS
_ATOMICS = names("index_add index_reduce scatter_add scatter_reduce")


def access(allocation: Allocation, touch: Touch, footprint: Footprint, label: str | None = None) -> Access:
    if allocation.on_device:
        return Access(allocation, touch, footprint, label or "a tensor")
    return Access(allocation, touch, footprint, label or "pinned memory", allocation.buffer.address)


def whole(tensor: Any, touch: Touch) -> Access | None:
    """None for memory that only the host can reach."""
    allocation = known(tensor)
    if allocation is None or not (allocation.on_device or allocation.pinned):
        return None
    if tensor.is_nested:
        return access(allocation, touch, stretch(0, allocation.buffer.nbytes))
    layout = Strided(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size())
    return access(allocation, touch, layout)


def notes_on(call: Call, result: Any) -> list[Hashable]:
    """What `read_note` needs to tell the accesses of a call later. It is quick, and keeps no memory alive."""
    notes: list[Hashable] = []
    given = []
    for tensors, writes in ((call.read, False), (call.mutated, True), (tensors_in((result,)), None)):
        for tensor in tensors:
            storage = storage_of(tensor)
            if (
                storage is not None
                and not tensor.is_nested
                and (writes is not None or id(storage) not in given)
            ):
                given.append(id(storage))
                layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size()
                notes.append((weakref.ref(storage), writes is not False, layout))
    return notes


def read_note(note: Any) -> Access | None:
    reference, writes, layout = note
    if (storage := reference()) is None or not (allocation := allocation_in(storage)).on_device:
        return None
    return access(allocation, Touch.WRITE if writes else Touch.READ, Strided(*layout))


def of_call(call: Call, made: Sequence[Any], *, exactly: bool) -> Iterator[Access]:
    """`made` are its new tensors. `exactly`: follow its indices too, which takes time."""
    name = call.operator.name
    if name in ALLOCATORS:
        return
    mutated = set(map(id, call.mutated))
    selects = exactly and (name in _GATHERS or (name in _SCATTERS and bool(call.mutated)))
    for tensors, touch in ((call.read, Touch.READ), (call.mutated, Touch.WRITE), (made, Touch.WRITE)):
        for tensor in tensors:
            is_repeated = touch is Touch.READ and id(tensor) in mutated
            if not is_repeated and (found := whole(tensor, touch)):
                yield _selected(call, found) if selects and tensor is call.args[0] else found


def _selected(call: Call, found: Access) -> Access:
    tensor, name, named = call.args[0], call.operator.name, call.named
    if name in _ATOMICS or named.get("accumulate") or named.get("reduce"):
        found = found if found.touch is Touch.READ else found._replace(touch=Touch.ATOMIC)
    # Axis by axis, since the offsets of all elements would take eight bytes each.
    offsets = _select(name, named, torch.tensor(tensor.storage_offset()).expand(tensor.shape))
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        steps = (torch.arange(size) * stride).view(size, *[1] * (tensor.dim() - 1 - axis))
        offsets = offsets + _select(name, named, steps.expand(tensor.shape))
    starts = offsets.numpy().reshape(-1, 1)
    return found._replace(footprint=scattered((starts + np.arange(2)) * tensor.element_size()))


def _select(name: str, named: Mapping[str, Any], values: Any) -> Any:
    """The elements of `values` at the places that the op selects in its first argument."""
    if name == "embedding":
        return values[named["indices"]]
    if "indices" in named:
        return torch.ops.aten.index(values, named["indices"])
    if name == "masked_select":
        return values.masked_select(named["mask"])
    if name in ("take", "put"):
        return values.take(named["index"])
    if name.startswith("index"):
        return torch.atleast_1d(values).movedim(named["dim"], 0)[named["index"].reshape(-1)]
    return values.gather(named["dim"], named["index"].long())
