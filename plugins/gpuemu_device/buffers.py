"""Device memory as the host sees it: allocations, views of them, and what is known of their bytes."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.traces import Tensor
from gpuemu_device.formats import numpy_dtype

# The state of a byte: 0 is defined, and 1 to 127 mean "computed from unwritten memory".
DEFINED = 0
TAINTED = 0x01
UNWRITTEN = 0x80

_EAGER_BYTES = 64 << 20
_MARKED_BYTES = 256 << 20  # the most states that are written out to tell known bytes from unknown ones
_UNBOUNDED = ctypes.c_char * (1 << 60)
_MAP_NORESERVE = 0x4000  # Linux; the mmap module names it from Python 3.13 on


def lazy_zeros(count: int, dtype: Any = np.uint8, *, sparse: bool = False) -> np.ndarray:
    """Zeros that cost memory only where they are touched. `sparse`: most will not be."""
    size = count * np.dtype(dtype).itemsize
    if size <= (_EAGER_BYTES >> 10 if sparse else _EAGER_BYTES):
        return np.zeros(count, dtype)
    return np.asarray(lazy_pages(size).view(dtype))


def lazy_pages(size: int) -> np.ndarray:
    """A spare byte follows them, so that a pointer just past their end is in no other allocation."""
    pages = mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


def memory_at(address: int) -> Any:
    """A buffer with no end. One of the true size would be a new ctypes class for each size, and those are slow."""
    return _UNBOUNDED.from_address(address)


class Buffer:
    """One allocation. The host keeps the memory alive; `written=False` is `torch.empty`."""

    def __init__(self, address: int, nbytes: int, *, written: bool = True) -> None:
        self.address = address
        self.nbytes = nbytes
        # Each byte's state XOR `fill`, so that untouched pages mean `fill`. None: `fill` everywhere.
        self.states: np.ndarray | None = None
        self.fill = DEFINED if written else UNWRITTEN
        # Where the unwritten memory behind this buffer's tainted elements was read: KernelFault details.
        self.origin: Mapping[str, Any] | None = None
        # float64 twins of the elements, by dtype name, and whether anything spoilt them.
        self.twins: dict[str, np.ndarray] = {}
        self.inexact = False
        # Under a sample: the bytes that its only writer would store in all, going by the blocks that ran.
        self.projected: float | None = None
        self.writers = 0
        # Likewise the bytes that work left out would have read, and those in memory when that was last reckoned.
        self.skipped_reads = 0.0
        self.resident = 0

    def written_again(self) -> None:
        self.writers += 1
        if self.writers > 1:
            self.projected = None

    @property
    def defined(self) -> bool:
        """True if every byte is known to be defined; False only means that one has to look."""
        return self.states is None and self.fill == DEFINED

    def need_states(self) -> np.ndarray:
        if self.states is None:
            self.states = lazy_zeros(self.nbytes)
        return self.states

    def forget(self, start: int = 0, stop: int | None = None) -> None:
        """A sampled session did not compute these bytes. If both they and the rest are many, all count."""
        stop = self.nbytes if stop is None else stop
        others = self.nbytes - (stop - start)
        if stop - start <= min(others, _MARKED_BYTES):
            self.need_states()[start:stop] = TAINTED ^ self.fill
            return
        states = lazy_zeros(self.nbytes) if 0 < others <= _MARKED_BYTES else None
        if states is not None:
            for part in (slice(start), slice(stop, None)):
                states[part] = self.need_states()[part] ^ np.uint8(self.fill ^ TAINTED)
        self.states, self.fill = states, TAINTED

    def clear(self) -> None:
        """Zero device memory by giving its pages back."""
        head = min(-self.address % mmap.PAGESIZE, self.nbytes)
        pages = (self.nbytes - head) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(self.address + head)
        if ctypes.CDLL(None).madvise(start, ctypes.c_size_t(pages), mmap.MADV_DONTNEED):
            pages = 0
        ctypes.memset(self.address, 0, head)
        ctypes.memset(self.address + head + pages, 0, self.nbytes - head - pages)
        self.states, self.fill, self.origin = None, DEFINED, None

    def need_twins(self, dtype: np.dtype[Any]) -> np.ndarray:
        if (name := dtypes.name_of(dtype)) not in self.twins:
            self.twins[name] = lazy_zeros(self.nbytes // dtype.itemsize, np.float64)
        return self.twins[name]


@dataclass(frozen=True)
class View:
    """A tensor. `offset` and `strides` count elements; `dtype` is torch's name, such as "bfloat16"."""

    buffer: Buffer
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.dtype).itemsize

    def axes(self) -> list[tuple[int, int]]:
        """The (size, stride) pairs that give the same set of elements, merged, smallest stride first."""
        merged: list[tuple[int, int]] = []
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size == 1 or stride == 0:
                continue
            if merged and stride % merged[-1][1] == 0 and stride <= math.prod(merged[-1]):
                inner, step = merged[-1]
                merged[-1] = (inner + (size - 1) * stride // step, step)
            else:
                merged.append((size, stride))
        return merged

    def traced(self, name: str) -> Tensor:
        size = self.itemsize
        strides = tuple(stride * size for stride in self.strides)
        return Tensor(name, self.buffer, self.offset * size, self.shape, strides, size)

    def covers_buffer(self) -> bool:
        count = self.buffer.nbytes // self.itemsize
        return self.offset == 0 and 0 not in self.shape and (self.axes() or [(1, 1)]) == [(count, 1)]

    def values(self) -> np.ndarray:
        """The elements themselves, not copied."""
        memory = np.frombuffer(memory_at(self.buffer.address), np.uint8, self.buffer.nbytes)
        return self._over(memory, numpy_dtype(self.dtype))

    def mark_written(self) -> None:
        """The host wrote defined values here, which have no float64 twin but themselves."""
        buffer = self.buffer
        if self.covers_buffer():
            buffer.states, buffer.fill, buffer.origin = None, DEFINED, None
            buffer.twins, buffer.inexact = {}, False
            return
        if not buffer.defined:
            self._states()[...] = buffer.fill
        if self.dtype in buffer.twins:
            self._twins()[...] = 0

    def forget(self) -> None:
        """A sampled session did not compute these elements. What lies between them is lost too."""
        extent = 1 + sum((size - 1) * stride for size, stride in self.axes())
        self.buffer.forget(self.offset * self.itemsize, (self.offset + extent) * self.itemsize)

    def states(self) -> np.ndarray:
        """Per element: DEFINED, UNWRITTEN, or anything else for tainted."""
        if self.buffer.states is None:
            return np.broadcast_to(np.uint8(self.buffer.fill), self.shape)
        lanes = self._states()
        worst = lanes[..., 0] ^ np.uint8(self.buffer.fill)
        for byte in range(1, self.itemsize):
            worst = np.maximum(worst, lanes[..., byte] ^ np.uint8(self.buffer.fill))
        return np.asarray(worst)

    def set_states(self, states: np.ndarray | int, origin: Mapping[str, Any] | None = None) -> None:
        """Give the elements these states, broadcast to the view's shape."""
        given = np.asarray(states, np.uint8)
        if self.buffer.defined and not given.any():
            return
        self._states()[...] = (given ^ np.uint8(self.buffer.fill))[..., None]
        self.buffer.origin = self.buffer.origin or origin

    def exact_values(self) -> np.ndarray | None:
        """The float64 values that `exact` launches stored here, or None if they cannot be trusted."""
        if self.buffer.inexact:
            return None
        held = self.values()
        if self.dtype not in self.buffer.twins:
            with np.errstate(all="ignore"):
                return held.astype(np.float64)
        from gpuemu_device.llvm.twins import trusted_twins  # A real GPU needs no LLVM.

        # In the order of memory, which the result keeps.
        order = sorted(range(held.ndim), key=lambda axis: -self.strides[axis])
        held, twins = (np.asarray(each.transpose(order), order="C") for each in (held, self._twins()))
        return trusted_twins(held, twins, self.dtype).transpose([order.index(axis) for axis in sorted(order)])

    def set_exact_values(self, values: np.ndarray | None) -> None:
        """Record what the host computed in float64 before rounding it into this view; None: unknown."""
        if values is None:
            self.buffer.inexact = True
        elif self.dtype in ("float32", "float16", "bfloat16"):
            self._twins()[...] = values

    def _states(self) -> np.ndarray:
        size = self.itemsize
        strides = (*(stride * size for stride in self.strides), 1)
        as_bytes = replace(self, offset=self.offset * size, shape=(*self.shape, size), strides=strides)
        return as_bytes._over(self.buffer.need_states(), np.dtype(np.uint8))

    def _twins(self) -> np.ndarray:
        return self._over(self.buffer.need_twins(numpy_dtype(self.dtype)), np.dtype(np.float64))

    def _over(self, memory: Any, dtype: np.dtype[Any]) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, memory, self.offset * dtype.itemsize, strides)
