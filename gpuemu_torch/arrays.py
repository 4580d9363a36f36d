"""Moving values between numpy and torch, and placing them in a layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import UsageError, dtypes
from gpuemu_core.sdk.kernels import HostArgument, Layout, Session, poison

_SAME_WIDTH = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


def from_numpy(values: np.ndarray) -> Any:
    """Shares memory. Goes through integers, since torch does not read numpy's bfloat16 or fp8."""
    carrier = torch.from_numpy(values.view(_SAME_WIDTH[values.itemsize]))
    return carrier.view(_torch_dtype(values.dtype))


def to_numpy(tensor: Any) -> np.ndarray:
    try:
        dtype = _numpy_dtype(tensor.dtype)
    except UsageError:
        raise TypeError(f"{tensor.dtype} is not supported") from None
    host = tensor.detach().cpu().resolve_neg()
    return np.array(host.view(getattr(torch, _SAME_WIDTH[dtype.itemsize])).numpy(), order="C").view(dtype)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return dtypes.to_numpy(dtypes.canonical(dtype))


class HostTensor(HostArgument):
    """A tensor over a numpy buffer, which the core can then read and refill without torch."""

    def __init__(self, values: np.ndarray, layout: Layout, session: Session | None) -> None:
        # The sanitizer needs a storage that ends where the tensor does; a plain CPU needs guard bands.
        super().__init__(values, layout if session else layout.guarded())
        start = self.buffer.layout.offset - layout.offset
        memory = self.buffer.storage[start : start + max(layout.extent, 1)].view(np.uint8)
        # The session's modes would follow each of these steps, only for `to_device` to start afresh.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.array = _view(torch.from_numpy(memory).untyped_storage(), _torch_dtype(values.dtype), layout)
        if session:
            self.array = session.to_device(self.array)

    def write(self, values: np.ndarray) -> None:
        super().write(values)
        # A cache that watches the version counter is sound, and must not be caught out.
        torch.autograd.graph.increment_version(self.array)

    def shares_memory(self, other: Any) -> bool:
        return _overlap(self.array, other)


class GpuTensor:
    """A tensor on a real GPU, between guard bands."""

    def __init__(self, values: np.ndarray, layout: Layout) -> None:
        self._layout, self._dtype = layout.guarded(), values.dtype
        size = values.itemsize
        if layout.is_sparse and self._layout.extent * size > torch.cuda.mem_get_info()[0] // 2:
            raise MemoryError("the GPU has too little free memory for a stride past 2^31")
        self._poison = int(poison((), values.dtype).view(_SAME_WIDTH[size]))
        self._whole = torch.empty(self._layout.extent, dtype=getattr(torch, _SAME_WIDTH[size]), device="cuda")
        self._whole.fill_(self._poison)
        start = (self._layout.offset - layout.offset) * size
        storage = self._whole.untyped_storage()[start : start + max(layout.extent, 1) * size]
        self.array = _view(storage, getattr(torch, values.dtype.name), layout)
        self.write(values)

    def write(self, values: np.ndarray) -> None:
        distinct = without_repeats(self._layout.strides)
        source = np.array(values[distinct], order="C").view(_SAME_WIDTH[values.itemsize])
        self._bits(self._whole)[distinct].copy_(torch.from_numpy(source))
        torch.autograd.graph.increment_version(self.array)

    def read(self) -> np.ndarray:
        return to_numpy(self._bits(self._whole)).view(self._dtype)

    def gaps_intact(self) -> bool:
        if self._layout.is_sparse:
            return True
        changed = self._whole != self._poison
        self._bits(changed)[without_repeats(self._layout.strides)].fill_(False)
        return not bool(changed.any())

    def shares_memory(self, other: Any) -> bool:
        return _overlap(self.array, other)

    def _bits(self, whole: Any) -> Any:
        return whole.as_strided(self._layout.shape, self._layout.strides, self._layout.offset)


def without_repeats(strides: Sequence[int]) -> tuple[Any, ...]:
    """An index that names each element of a broadcast tensor once, so that it can be written to."""
    return (*(slice(None) if stride else slice(1) for stride in strides), ...)


def _view(storage: Any, dtype: Any, layout: Layout) -> Any:
    """Not `as_strided`: autograd would know the result as a view, and restrict what may be done to it."""
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, layout.offset, layout.shape, layout.strides)


def _overlap(tensor: Any, other: Any) -> bool:
    if not isinstance(other, torch.Tensor):
        return False
    with torch._C.DisableTorchFunction() if type(other) is torch.Tensor else nullcontext():
        storage = tensor.untyped_storage()
        return bool(other.numel() and 0 <= other.data_ptr() - storage.data_ptr() < storage.nbytes())
