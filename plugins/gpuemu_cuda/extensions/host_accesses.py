"""Finds host code that reads or writes device memory. That works here, where both are one, and crashes on a GPU."""

from __future__ import annotations

import ctypes
import functools
import threading
from pathlib import Path

import numpy as np

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.calls import HEAP, PENDING, open_visit
from gpuemu_cuda.runtime.host_memory import DEVICE, Table
from gpuemu_device.torch_cuda.storage import MEMORY


class _Watched:
    """Tensors share their pages with the host's own memory, so the pages cannot be protected."""

    def __init__(self) -> None:
        self.table = Table(self._touched)
        self._lock = threading.RLock()
        MEMORY.watch(self.add, self.remove)
        HEAP.watchers.append(self.add)

    def add(self, address: int, size: int) -> None:
        """In place of any that it overlaps."""
        with self._lock:
            starts, ends = (ranges := self.table.ranges).T
            before, after = (
                ranges[(starts < ends) & side] for side in (ends <= address, starts >= address + size)
            )
            added = np.array([(address, address + size)], np.uint64)
            self.table.ranges = np.concatenate([before, added, after])

    def remove(self, address: int) -> None:
        """It only empties the range, since the garbage collector may call this in the middle of `add`."""
        with self._lock:
            ranges = self.table.ranges
            index = ranges[:, 1].searchsorted(np.uint64(address), "right")
            if index < len(ranges) and ranges[index, 0] <= address:
                ranges[index, 1] = ranges[index, 0]

    def _touched(self, address: int, writes: bool, called: sites.Frames) -> None:
        block, allocation, visit = HEAP.around(address), MEMORY.holding(address), open_visit()
        if not (block.kind == "device" if block else allocation and allocation.on_device):
            self.remove(address)  # its tensor has been resized
        elif visit:
            self.table.mute(visit)
            text = (
                f"host code at {sites.mark(called)} {'writes' if writes else 'reads'} {block or 'a cuda tensor'}, "
                "which is in device memory; that is a segmentation fault on a GPU"
            )
            place = sites.place_of(called)
            visit.stop(KernelFault("crash", text, place._asdict() if place else {}))


_watched = functools.cache(_Watched)


def watch(path: Path) -> None:
    library = ctypes.CDLL(str(path))
    _watched().table.attach(library, DEVICE)
    PENDING.attach(library)
