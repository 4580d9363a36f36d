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
    """`Watched` in native/host_accesses.cpp. A range stays until the host turns out to own it."""

    def __init__(self) -> None:
        self.words = lazy_zeros(_RANGES + 2 * MAX_RANGES, np.uint64, sparse=True)
        self._ranges = self.words[_RANGES:].reshape(-1, 2)
        self._callback = _Touched(self._touched)
        self._lock = threading.RLock()
        self.words[_TOUCHED] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        MEMORY.watch(self.add)
        HEAP.watchers.append(self.add)

    def add(self, address: int, size: int) -> None:
        if size:
            self._replace(address, address + size, [(address, address + size)])

    def _replace(self, start: int, end: int, new: list[tuple[int, int]]) -> None:
        with self._lock:
            count = int(self.words[_COUNT])
            first = int(self._ranges[:count, 1].searchsorted(np.uint64(start), "right"))
            last = int(self._ranges[:count, 0].searchsorted(np.uint64(end)))
            kept = np.concatenate([np.array(new, np.uint64).reshape(-1, 2), self._ranges[last:count]])
            kept = kept[: MAX_RANGES - first]
            self._ranges[first : first + len(kept)] = kept
            self.words[_COUNT] = first + len(kept)

    def _touched(self, address: int, writes: int, frames: Any, depth: int) -> None:
        block, allocation, visit = HEAP.around(address), MEMORY.holding(address), open_visit()
        if not (block.kind == "device" if block else allocation and allocation.on_device):
            self._replace(address, address + 1, [])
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
