"""Finds host code that reads or writes device memory. That works here, where both are one, and crashes on a GPU."""

from __future__ import annotations

import ctypes
import functools
import threading
from pathlib import Path
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.calls import HEAP, open_visit
from gpuemu_device.buffers import lazy_zeros
from gpuemu_device.torch_cuda.storage import MEMORY

# Tensors share their pages with the host's own memory, so the pages cannot be protected.
COMPILE_FLAGS = ("-fsanitize=kernel-address", "-U__SANITIZE_ADDRESS__")
LINK_FLAGS = tuple(f"-Wl,--wrap={name}" for name in ("memcpy", "memmove", "memset"))
MAX_RANGES = 1 << 20

_COUNT, _IS_MUTED, _TOUCHED, _RANGES = range(4)
_WORD = ctypes.c_uint64
_Touched = ctypes.CFUNCTYPE(None, _WORD, _WORD, ctypes.POINTER(_WORD), _WORD)


class _Watched:
    """`Watched` in native/host_accesses.cpp."""

    def __init__(self) -> None:
        self.words = lazy_zeros(_RANGES + 2 * MAX_RANGES, np.uint64, sparse=True)
        self._ranges = self.words[_RANGES:].reshape(-1, 2)
        self._callback = _Touched(self._touched)
        self._lock = threading.RLock()
        self.words[_TOUCHED] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        MEMORY.watch(self.add, self.remove)
        HEAP.watchers.append(self.add)

    def add(self, address: int, size: int) -> None:
        """In place of any that it overlaps."""
        with self._lock:
            starts, ends = (ranges := self._ranges[: int(self.words[_COUNT])]).T
            before, after = (
                ranges[(starts < ends) & side] for side in (ends <= address, starts >= address + size)
            )
            kept = np.concatenate([before, np.array([(address, address + size)], np.uint64), after])[
                :MAX_RANGES
            ]
            self._ranges[: len(kept)] = kept
            self.words[_COUNT] = len(kept)

    def remove(self, address: int) -> None:
        """It only empties the range, since the garbage collector may call this in the middle of `add`."""
        with self._lock:
            ranges = self._ranges[: int(self.words[_COUNT])]
            index = ranges[:, 1].searchsorted(np.uint64(address), "right")
            if index < len(ranges) and ranges[index, 0] <= address:
                ranges[index, 1] = ranges[index, 0]

    def _touched(self, address: int, writes: int, frames: Any, depth: int) -> None:
        block, allocation, visit = HEAP.around(address), MEMORY.holding(address), open_visit()
        if not (block.kind == "device" if block else allocation and allocation.on_device):
            self.remove(address)  # its tensor has been resized
        elif visit:
            self.words[_IS_MUTED] = True  # one finding is enough, and a loop would make millions
            visit.afterwards.append(lambda: self.words.put(_IS_MUTED, False))
            called = tuple(frames[:depth])
            text = (
                f"host code at {sites.mark(called)} {'writes' if writes else 'reads'} {block or 'a cuda tensor'}, "
                "which is in device memory; that is a segmentation fault on a GPU"
            )
            place = sites.place_of(called)
            visit.stop(KernelFault("crash", text, place._asdict() if place else {}))


_watched = functools.cache(_Watched)


def watch(library: Path) -> None:
    ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "gpuemu_watched").value = _watched().words.ctypes.data
