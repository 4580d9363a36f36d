"""What is known of each torch storage. The record lives on the storage, so it outlasts any session."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Narrowing
from gpuemu_device.buffers import Buffer, View

_ATTRIBUTE = "_gpuemu_allocation"
_storage_of = torch._C.TensorBase.untyped_storage
_functorch = torch._C._functorch
_is_functorch_wrapper = _functorch.is_functorch_wrapped_tensor

# Hides our own use of tensors from torch function modes, the emulator's included.
unobserved = torch._C.DisableTorchFunction


class Allocation:
    def __init__(self, storage: Any) -> None:
        self.buffer = Buffer(storage.data_ptr(), storage.nbytes())
        self.storage = weakref.ref(storage)  # a graph must not replay over memory that has been freed
        self.on_device = False
        self.pinned = False
        # It came from `torch.empty`, so its unwritten elements hold the poison.
        self.poisoned = False
        self.reported = False  # a fault has named its undefined elements
        self.made_at: tuple[str, int] | None = None
        self.last_kernel: str | None = None
        # How its values were rounded below float32. That counts once anything computes with them.
        self.rounded: Narrowing | None = None

    def history(self) -> tuple[str, dict[str, Any]]:
        """The end of a fault's message, and its details."""
        text = ""
        details: dict[str, Any] = {}
        if self.last_kernel:
            details["kernel"] = self.last_kernel
            text += f"; last passed to {self.last_kernel}"
        if self.made_at:
            details["file"], details["line"] = self.made_at
            text += "; allocated at {}:{}".format(*self.made_at)
        return text, details


class DeviceMemory:
    """The allocations that a kernel can reach, for pointer tables and memory statistics."""

    def __init__(self) -> None:
        # Of the storages. A traceback may keep the record of one whose memory has another owner by now.
        self._live: dict[int, weakref.ref[Any]] = {}
        self._keys = itertools.count()
        self._lock = threading.RLock()
        self._watchers: list[tuple[Callable[[int, int], None], Callable[[int], None]]] = []
        self.allocated = 0
        self.peak = 0

    def add(self, storage: Any, size: int) -> None:
        key, address = next(self._keys), storage.data_ptr()

        def free(reference: object) -> None:
            with self._lock:
                del self._live[key]
                self.allocated -= size
            for _, freed in self._watchers:
                freed(address)

        with self._lock:
            self._live[key] = weakref.ref(storage, free)
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
        for added, _ in self._watchers:
            added(address, size)

    def watch(self, added: Callable[[int, int], None], freed: Callable[[int], None]) -> None:
        """They are told the address of each allocation, present and future, and the first also its size."""
        self._watchers.append((added, freed))
        for storage in filter(None, (reference() for reference in self._live.copy().values())):
            added(storage.data_ptr(), storage.nbytes())

    def holding(self, address: int) -> Allocation | None:
        for reference in self._live.copy().values():
            storage = reference()
            if storage is not None and 0 <= address - storage.data_ptr() < storage.nbytes():
                return allocation_in(storage)
        return None


MEMORY = DeviceMemory()


def storage_of(tensor: Any) -> Any:
    """None for a tensor that has none, such as a sparse one. Call it where modes do not observe."""
    while _is_functorch_wrapper(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    try:
        return _storage_of(tensor)
    except (NotImplementedError, RuntimeError):
        return None


def known(tensor: Any) -> Allocation | None:
    """The record of the tensor's storage, if it has one."""
    allocation: Allocation | None = getattr(storage_of(tensor), _ATTRIBUTE, None)
    return allocation


def on_device(tensor: Any) -> bool:
    allocation = known(tensor)
    return allocation is not None and allocation.on_device


def has_memory(tensor: Any) -> bool:
    """False for meta, fake, sparse and wrapper tensors."""
    return _holds_values(tensor, storage_of(tensor))


def _holds_values(tensor: Any, storage: Any) -> bool:
    if storage is None or storage.device.type == "meta" or tensor._is_zerotensor():
        return False
    return type(tensor) is torch.Tensor or not is_wrapper(type(tensor))


def is_wrapper(kind: Any) -> bool:
    """Whether this tensor class implements operators itself."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def allocation_of(tensor: Any) -> Allocation:
    return allocation_in(storage_of(tensor))


def allocation_in(storage: Any) -> Allocation:
    allocation: Allocation | None = getattr(storage, _ATTRIBUTE, None)
    if allocation is None:
        allocation = Allocation(storage)
        setattr(storage, _ATTRIBUTE, allocation)
    elif (allocation.buffer.address, allocation.buffer.nbytes) != (storage.data_ptr(), storage.nbytes()):
        # Resized or moved to shared memory: what was known of its bytes no longer lines up.
        allocation.buffer = Buffer(storage.data_ptr(), storage.nbytes())
        allocation.buffer.inexact = True
    return allocation


def put_on_device(storage: Any) -> None:
    allocation = allocation_in(storage)
    if not allocation.on_device:
        allocation.on_device = True
        MEMORY.add(storage, allocation.buffer.nbytes)


def pin_in_place(tensor: Any) -> None:
    """Let kernels reach a tensor of the host's."""
    allocation = allocation_of(tensor)
    if not (allocation.pinned or allocation.on_device):
        allocation.pinned = True
        MEMORY.add(storage_of(tensor), 0)


def place(tensor: Any) -> None:
    """Make the tensor's storage "cuda"."""
    if _holds_values(tensor, storage := storage_of(tensor)) and tensor.is_cpu:
        put_on_device(storage)


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(tensor: Any, allocation: Allocation | None = None) -> View:
    """`allocation` is the tensor's, if the caller has just found that."""
    buffer = (allocation or allocation_of(tensor)).buffer
    return View(
        buffer, dtype_name(tensor.dtype), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    )


def tensors_in(values: Iterable[Any]) -> list[Any]:
    """The tensors among these values, and inside the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found
