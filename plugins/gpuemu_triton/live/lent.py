"""An allocation that is too large to copy at a launch, such as a weight or a cache.

The GPU sums each of its pages instead. The worker later fetches the pages that it needs, and the sums show whether
they are still as they were. No reference keeps the allocation alive meanwhile.
"""

from __future__ import annotations

import functools
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from gpuemu_core.sdk.kernels import Fetch, Unchecked
from gpuemu_core.sdk.live import checks, frameworks

PAGE = mmap.PAGESIZE
_WORDS = PAGE // 8


def held_bytes(size: int) -> int:
    return size // _WORDS + PAGE


@dataclass(frozen=True, eq=False)
class Lent:
    """`size` bytes from `low`, at one moment."""

    storage: StorageWeakRef
    address: int
    low: int
    size: int
    fetch_sums: Fetch
    fetch_tail: Fetch  # what follows the last whole page

    @classmethod
    def of(cls, storage: Any, low: int, size: int) -> Lent:
        pages, tail = _split(storage, low, size)
        sums, tail = (_snapshot(each, {}) for each in (pages.sum(1), tail))
        return cls(StorageWeakRef(storage), storage.data_ptr(), low, size, sums, tail)

    @functools.cached_property
    def _then(self) -> tuple[np.ndarray, np.ndarray]:
        return self.fetch_sums(), self.fetch_tail()

    def pages(self, numbers: np.ndarray) -> tuple[np.ndarray, bool]:
        """These pages as they are now, one to a row, and whether they were the same then. They ascend."""
        sums, tail = self._then  # This waits for the launch.
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is None or storage.data_ptr() != self.address or storage.nbytes() < self.low + self.size:
            raise Unchecked(checks.TOO_LARGE)
        whole, rows = numbers[numbers < len(sums)], np.zeros((len(numbers), PAGE), np.uint8)
        words = rows.view(np.int64)[: len(whole)]
        if len(whole):
            words[...] = _snapshot(_split(storage, self.low, self.size)[0], {0: whole})()
        rows[len(whole) :, : len(tail)] = tail
        return rows, bool((words.sum(1) == sums[whole]).all())


def _split(storage: Any, low: int, size: int) -> tuple[Any, Any]:
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, low, (size,))
    whole = size - size % PAGE
    return flat[:whole].view(torch.int64).view(-1, _WORDS), flat[whole:]


def _snapshot(tensor: Any, selection: Any) -> Fetch:
    return frameworks.adapter_named("torch").snapshot(tensor, selection)
