"""The memory of a launch's log, as native/tracing.cpp writes it."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpuemu_core.sdk.traces import Index, Work
from gpuemu_device.buffers import lazy_zeros
from gpuemu_ptx.engine import layout
from gpuemu_ptx.engine.layout import ENTRY_BYTES

_FOLLOWED_SHARE = 0.75  # of the room; the rest is kept for stores
_MOST_ROWS = 1 << 31
_ENTRY = struct.Struct("<Q3I2H4I")
_COLUMNS = np.dtype(
    [
        *[("value", "<u8"), ("note", "<u4"), ("block", "<u4"), ("governor", "<u4")],
        *[("thread", "<u2"), ("marks", "<u2"), ("inputs", "<u8"), ("address", "<u8")],
    ]
)


class Entry(NamedTuple):
    value: int
    note: int
    block: int  # its place in the grid
    governor: int
    thread: int
    marks: int
    inputs: tuple[int, ...]

    @property
    def address(self) -> int:
        """An access's."""
        return self.inputs[2] | self.inputs[3] << 32


def place_of(index: Iterable[Any], sizes: Index) -> Any:
    x, y, z = index
    return x + sizes[0] * (y + sizes[1] * z)


class Entries:
    def __init__(self, work: Work, grid: Index, cluster: Index) -> None:
        rows = min(work.room // ENTRY_BYTES, _MOST_ROWS)
        self._bytes = lazy_zeros(max(1, rows) * ENTRY_BYTES, sparse=True)
        self._view = self._bytes.data
        # A block's shared memory may be written by any of its cluster.
        followed = (
            itertools.product(
                *(
                    range(at - at % size, at - at % size + size)
                    for at, size in zip(block, cluster, strict=True)
                )
            )
            for block in work.focus or ()
        )
        self._focus = np.unique([place_of(each, grid) for blocks in followed for each in blocks]).astype(
            np.uint32
        )
        self.words = layout.Log(
            entries=self._bytes.ctypes.data,
            room=rows,
            count=1,
            may_follow=int(rows * _FOLLOWED_SHARE),
            follows_all=work.focus is None,
            focus=self._focus.ctypes.data,
            focus_count=len(self._focus),
        )

    @property
    def address(self) -> int:
        return ctypes.addressof(self.words)

    @property
    def columns(self) -> np.ndarray:
        """Row 0 is blank."""
        self._bytes[:ENTRY_BYTES] = 0
        return self._bytes[: self.words.count * ENTRY_BYTES].view(_COLUMNS)

    def __getitem__(self, row: int) -> Entry:
        fields = _ENTRY.unpack_from(self._view, row * ENTRY_BYTES)
        return Entry._make((*fields[:6], fields[6:]))
