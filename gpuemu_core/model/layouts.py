"""Memory layouts: the same values, laid out as real programs pass them."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, unknown

Shape = tuple[int, ...]

# A seed names its layout by position here.
LAYOUTS = ("contiguous", "transposed", "sliced", "padded", "offset", "broadcast", "huge_stride")
EVERYDAY = LAYOUTS[:-1]
# Past this many elements a storage is mapped lazily, and its gaps are neither poisoned nor checked.
SPARSE_ELEMENTS = 2**29
_INT32_RANGE = 2**31
_GUARD = 1024
_MAX_HUGE_ROWS = 4097  # Each row touches a page of its own.
_ALIGNMENT = 256  # As a CUDA allocator gives; Triton specialises on it.

# Quiet NaNs whose payload no computation produces. Integers and fp8 get a byte pattern.
_POISON = {"float64": 0x7FFDEADBEEFDEAD1, "float32": 0x7FDEAD01, "float16": 0x7EAD, "bfloat16": 0x7FDE}


@dataclass(frozen=True)
class Layout:
    """Where an array's elements lie in its storage, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0
    tail: int = 0  # unused elements after the last

    @property
    def extent(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (reach + 1 if all(self.shape) else 0) + self.tail

    @property
    def is_sparse(self) -> bool:
        return self.extent > SPARSE_ELEMENTS

    def guarded(self) -> Layout:
        """With a band on each side, for devices that have no sanitizer."""
        # A wrapped offset must land in our own storage, or the kernel takes the process with it.
        before = _INT32_RANGE if self.is_sparse else _GUARD
        return Layout(self.shape, self.strides, self.offset + before, self.tail + _GUARD)


def canonical_layouts(given: Iterable[str] | None) -> tuple[str, ...]:
    """The layouts named, less those named as `no_...`. With only the second sort, all the others."""
    if given is None:
        return LAYOUTS
    listed = [given] if isinstance(given, str) else given
    names = [str(name).strip().lower().replace("-", "_") for name in listed]
    for name in names:
        if name.removeprefix("no_") not in LAYOUTS:
            raise unknown("layout", name, [*LAYOUTS, *(f"no_{layout}" for layout in LAYOUTS)])
    wanted = [name for name in names if name in LAYOUTS] or (LAYOUTS if names else ())
    chosen = tuple(name for name in LAYOUTS if name in wanted and f"no_{name}" not in names)
    if not chosen:
        raise UsageError("no layout is left to use")
    return chosen


def suits(name: str, shape: Shape) -> bool:
    """Whether the layout differs from contiguous at this shape."""
    long_axes = sum(size > 1 for size in shape)
    if name in ("contiguous", "offset") or not all(shape):
        return name in ("contiguous", "offset")
    if name == "huge_stride":
        # With fewer than three rows the stride itself needs 64 bits, and nothing can wrap.
        return len(shape) > 1 and 3 <= shape[0] <= _MAX_HUGE_ROWS
    if name == "padded":
        return math.prod(shape[:-1]) > 1
    return long_axes >= (2 if name == "transposed" else 1)


def arrange(name: str, shape: Shape, variant: int = 0) -> Layout:
    """The named layout at this shape. `variant` picks among its forms."""
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not suits(name, shape) or name == "contiguous":
        return Layout(shape, dense_strides(shape))
    if name == "offset":
        return Layout(shape, dense_strides(shape), offset=(1, 3, 16)[variant % 3], tail=5)
    if name == "transposed":
        at = variant % (len(long_axes) - 1)
        order = list(range(len(shape)))
        first, second = long_axes[at], long_axes[at + 1]
        order[first], order[second] = second, first
        swapped = dense_strides(tuple(shape[axis] for axis in order))
        return Layout(shape, tuple(swapped[axis] for axis in order))
    if name == "sliced":
        axis = long_axes[-1] if variant % 3 else long_axes[variant // 3 % len(long_axes)]
        strides = dense_strides(shape)
        return Layout(
            shape, tuple(2 * s if a <= axis else s for a, s in enumerate(strides)), tail=strides[axis]
        )
    if name == "padded":
        # A few columns, up to a multiple of 16, or one of three equal parts as in a fused QKV.
        pad = (3, 16 - shape[-1] % 16, 2 * shape[-1])[variant % 3]
        return Layout(shape, dense_strides((*shape[:-1], shape[-1] + pad)), tail=pad)
    if name == "broadcast":
        shared = long_axes if variant % 4 == 3 else [long_axes[variant // 4 % len(long_axes)]]
        strides = dense_strides(tuple(1 if axis in shared else size for axis, size in enumerate(shape)))
        return Layout(shape, tuple(0 if axis in shared else s for axis, s in enumerate(strides)))
    stride = max(-(-_INT32_RANGE // (shape[0] - 1)), math.prod(shape[1:]))
    return Layout(shape, (stride + 64 - stride % 64, *dense_strides(shape[1:])))


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def conform(values: np.ndarray, layout: Layout) -> np.ndarray:
    """The values that the layout can hold: along a stride of 0, the first slice repeats."""
    if all(layout.strides):
        return values
    first = values[tuple(slice(None) if stride else slice(1) for stride in layout.strides)]
    return np.broadcast_to(first, values.shape).copy()


def poison(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    """Values that wreck any result they reach."""
    filled = np.empty(shape, dtype)
    dtypes.bits(filled).fill(_poison_bits(dtype))
    return filled


@functools.cache
def _poison_bits(dtype: np.dtype[Any]) -> int:
    byte = 1 if dtype == np.bool_ else 0x7F if dtypes.is_float(dtype) else 0x5D
    return _POISON.get(dtype.name, int.from_bytes(bytes([byte]) * dtype.itemsize))


class HostBuffer:
    """Values in host memory in some layout, with poison in the gaps."""

    def __init__(self, values: np.ndarray, layout: Layout) -> None:
        self.layout = layout
        extent = layout.extent
        is_sparse = extent > SPARSE_ELEMENTS
        self.storage = _allocate(max(extent, 1) * values.itemsize, lazily=is_sparse).view(values.dtype)
        self._has_gaps = not is_sparse and (extent > values.size or not all(layout.strides))
        if self._has_gaps:
            dtypes.bits(self.storage).fill(_poison_bits(values.dtype))
        self.view = self._view(self.storage)
        self.view[...] = values

    def gaps_intact(self) -> bool:
        if not self._has_gaps:
            return True
        changed = dtypes.bits(self.storage) != _poison_bits(self.storage.dtype)
        self._view(changed)[...] = False
        return not np.count_nonzero(changed)

    def _view(self, storage: np.ndarray) -> np.ndarray:
        size = storage.dtype.itemsize
        strides = [stride * size for stride in self.layout.strides]
        raw = storage.view(np.uint8)
        return np.ndarray(self.layout.shape, storage.dtype, raw, self.layout.offset * size, strides)


def _allocate(nbytes: int, *, lazily: bool) -> np.ndarray:
    if not lazily:
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + nbytes]
    # Python names the flag from 3.13. Linux's value means something else on macOS, which reserves nothing anyway.
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except OSError as error:
        raise MemoryError(f"cannot reserve {nbytes >> 30} GiB of address space: {error.strerror}") from None
    with contextlib.suppress(OSError, AttributeError):  # Only kernels with huge pages know the advice.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)
