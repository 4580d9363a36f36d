"""Which pages of lazy memory were touched, and what that says of the work that a sample left out."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Iterator

import numpy as np

from gpuemu_device.buffers import Buffer

_PAGES_A_PIECE = 256
_libc = ctypes.CDLL(None)


def project_reads(buffer: Buffer, share: float | None) -> None:
    """This share of some work on the buffer was done. With None, the rest may have read all of it."""
    if share is None:
        buffer.skipped_reads = math.inf
        return
    before, buffer.resident = buffer.resident, _resident(buffer)
    buffer.skipped_reads += max(0, buffer.resident - before) * (1 / share - 1)


def share_read(buffer: Buffer) -> float:
    """Of a lazy buffer, by all of the work. Whole pages count, so it errs on the high side."""
    return (_resident(buffer) + buffer.skipped_reads) / buffer.nbytes


def _resident(buffer: Buffer) -> int:
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * buffer.nbytes).from_address(buffer.address))
    return sum(len(piece) for _, piece in touched(memory))


def touched(words: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The pieces of a lazy array that are in memory, each with its first index. Swap would hide some."""
    page, lead = mmap.PAGESIZE, words.ctypes.data % mmap.PAGESIZE
    resident = np.ones(-(-(lead + words.nbytes) // page), np.uint8)
    start, size = ctypes.c_void_p(words.ctypes.data - lead), ctypes.c_size_t(lead + words.nbytes)
    _libc.mincore(start, size, ctypes.c_void_p(resident.ctypes.data))  # if it fails, all count
    edges = np.flatnonzero(np.diff(resident & 1, prepend=np.uint8(0), append=np.uint8(0)))
    for begin, end in edges.reshape(-1, 2).tolist():
        for at in range(begin, end, _PAGES_A_PIECE):
            first, last = (
                max(0, each * page - lead) // words.itemsize for each in (at, min(at + _PAGES_A_PIECE, end))
            )
            yield first, words[first:last]
