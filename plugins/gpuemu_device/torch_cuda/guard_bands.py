"""What stands in for the sanitizer on a real GPU: poisoned allocations between guard bands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_device.recording import Recording, user_line
from gpuemu_device.torch_cuda.definedness import INTEGERS, poison_bits
from gpuemu_device.torch_cuda.storage import Allocation, allocation_of, has_memory

BAND_BYTES = 4096  # a multiple of the allocator's 512-byte alignment, which kernels may rely on
# A session keeps what it guards alive until it ends, so it stops guarding at this much.
MAX_GUARDED_BYTES = 1 << 30
MAX_GUARDED = 1024


@dataclass(frozen=True)
class Guarded:
    block: Any  # bytes: a band, the allocation, a band
    dtype: Any
    allocation: Allocation


def guard(tensor: Any, guarded: list[Guarded]) -> Any:
    """A poisoned replacement for a tensor that `torch.empty` has just made."""
    size = tensor.untyped_storage().nbytes()
    if not size or size > MAX_GUARDED_BYTES or tensor.element_size() not in INTEGERS:
        return tensor
    room = len(guarded) < MAX_GUARDED and size + sum(len(each.block) for each in guarded) <= MAX_GUARDED_BYTES
    block = torch.empty(size + 2 * BAND_BYTES, dtype=torch.uint8, device=tensor.device)
    _as_integers(block, tensor.dtype).fill_(poison_bits(tensor.dtype))
    # A slice of the storage, not a view, so that the tensor starts at offset 0 like any other.
    tensor.set_(block.untyped_storage()[BAND_BYTES : BAND_BYTES + size], 0, tensor.shape, tensor.stride())
    allocation = allocation_of(tensor)
    allocation.poisoned, allocation.made_at = True, user_line()
    if room:
        guarded.append(Guarded(block, tensor.dtype, allocation))
    return tensor


def make_resizable(tensor: Any) -> None:
    """A slice of a storage cannot grow, so a tensor that is resized gives up its bands."""
    storage = tensor.untyped_storage()
    if tensor.is_cuda and not storage.resizable() and allocation_of(tensor).made_at:
        tensor.set_(storage.clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


def check_bands(session: Recording, guarded: Sequence[Guarded]) -> None:
    for each in guarded:
        elements = _as_integers(each.block, each.dtype)
        width = BAND_BYTES // each.dtype.itemsize
        damaged = (torch.cat([elements[:width], elements[-width:]]) != poison_bits(each.dtype)).nonzero()
        if len(damaged):
            size, first = len(elements) - 2 * width, int(damaged[0])
            offset = first - width + (size if first >= width else 0)
            message = f"{len(damaged)} elements were stored outside a tensor of {size}, the first at {offset}"
            raise session.found(_fault("out_of_bounds", message, each.allocation, offset))


def check_poison(session: Recording, tensor: Any) -> None:
    # A small integer may equal the poison by right.
    if not has_memory(tensor) or tensor.element_size() not in INTEGERS or tensor.is_complex():
        return
    if tensor.element_size() < (2 if tensor.is_floating_point() else 4):
        return
    left = (_as_integers(tensor.detach(), tensor.dtype) == poison_bits(tensor.dtype)).nonzero()
    if len(left):
        index = left[0].tolist()
        offset = sum(at * stride for at, stride in zip(index, tensor.stride(), strict=True))
        message = (
            f"{len(left)} of {tensor.numel()} elements of the result were never written, the first at {index}"
        )
        raise session.found(_fault("unwritten", message, allocation_of(tensor), offset))


def _as_integers(tensor: Any, dtype: Any) -> Any:
    return tensor.view(INTEGERS[dtype.itemsize])


def _fault(kind: Any, message: str, allocation: Allocation, offset: int) -> KernelFault:
    history, details = allocation.history()
    return KernelFault(kind, message + history, {**details, "offset": offset})
