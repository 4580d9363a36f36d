"""Checks on what host code reads and writes. The compiler calls host_memory.cpp before each of its accesses."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.visits import Visit
from gpuemu_device.buffers import lazy_zeros
from gpuemu_device.streams.footprints import Footprint, Touch, first_shared_byte, scattered, stretch

COMPILE_FLAGS = ("-fsanitize=kernel-address", "-U__SANITIZE_ADDRESS__")
MAX_RANGES = 1 << 20
# The tables of host_memory.cpp: what the host may never touch, and what it may not read or write just now.
DEVICE, UNREADABLE, UNWRITABLE = range(3)

_COUNT, _IS_MUTED, _TOUCHED, _RANGES = range(4)
_WORD = ctypes.c_uint64
_Touched = ctypes.CFUNCTYPE(None, _WORD, _WORD, ctypes.POINTER(_WORD), _WORD)


class Table:
    """`Watched` in host_memory.cpp. `touched` gets an address, whether it is written, and the callers."""

    def __init__(self, touched: Callable[[int, bool, sites.Frames], None]) -> None:
        def call(address: int, writes: int, frames: Any, depth: int) -> None:
            touched(address, bool(writes), tuple(frames[:depth]))

        self._words = lazy_zeros(_RANGES + 2 * MAX_RANGES, np.uint64, sparse=True)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))  # static destructors outlive Python
        self._callback = _Touched(call)
        self._words[_TOUCHED] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    @property
    def ranges(self) -> np.ndarray:
        return self._words[_RANGES:].reshape(-1, 2)[: int(self._words[_COUNT])]

    @ranges.setter
    def ranges(self, ranges: np.ndarray) -> None:
        kept = ranges[:MAX_RANGES]
        self._words[_RANGES:][: kept.size] = kept.ravel()
        self._words[_COUNT] = len(kept)

    def mute(self, visit: Visit) -> None:
        """One finding is enough, and a loop would make millions."""
        self._words[_IS_MUTED] = True
        visit.afterwards.append(lambda: self._words.put(_IS_MUTED, False))

    def attach(self, library: ctypes.CDLL, slot: int) -> None:
        (ctypes.c_void_p * 3).in_dll(library, "gpuemu_watched")[slot] = self._words.ctypes.data


class Pending:
    """Pinned and managed memory that a stream may still be using. What is done stays listed until it is hit."""

    def __init__(self, open_visit: Callable[[], Visit | None]) -> None:
        self._open_visit = open_visit
        self._unreadable, self._unwritable = Table(self._touched), Table(self._touched)
        self._followed: object = None

    def attach(self, library: ctypes.CDLL) -> None:
        self._unreadable.attach(library, UNREADABLE)
        self._unwritable.attach(library, UNWRITABLE)

    def follow(self, visit: Visit) -> None:
        races = visit.session.timeline.races
        if self._followed is not races:
            self._followed, races.watcher = races, self._add
            self._rebuild(visit)

    def _add(self, address: int, touch: Touch, footprint: Footprint) -> None:
        for table in (self._unwritable, *(() if touch is Touch.READ else (self._unreadable,))):
            runs = np.concatenate([table.ranges.astype(np.int64), footprint.runs() + address])
            table.ranges = scattered(runs).runs()

    def _rebuild(self, visit: Visit) -> None:
        with visit.session.timeline.lock:
            pending = list(visit.session.timeline.races.pending_for_host())
        for table, ignored in ((self._unreadable, Touch.READ), (self._unwritable, None)):
            runs = [each.footprint.runs() + address for address, each in pending if each.touch is not ignored]
            table.ranges = scattered(np.concatenate([np.zeros((0, 2), np.int64), *runs])).runs()

    def _touched(self, address: int, writes: bool, frames: sites.Frames) -> None:
        if (visit := self._open_visit()) is None:
            self._unreadable.ranges = self._unwritable.ranges = np.zeros((0, 2))
            self._followed = None
            return
        races = visit.session.timeline.races
        with visit.session.timeline.lock:
            pending = list(races.pending_for_host())
        for start, earlier in pending:
            is_hit = first_shared_byte(stretch(address - start, 1), earlier.footprint) is not None
            if is_hit and (writes or earlier.touch is not Touch.READ):
                self._unreadable.mute(visit)
                self._unwritable.mute(visit)
                did = f"{'writes' if writes else 'reads'} byte {address - start} of pinned or managed memory, which"
                locate = functools.partial(sites.place_of, frames)
                return visit.stop(races.fault("host code", locate, None, did, earlier, byte=address - start))
        self._rebuild(visit)
