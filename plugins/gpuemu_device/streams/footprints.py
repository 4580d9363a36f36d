"""Which bytes of an allocation some work touched, and how an engine tells of those of a launch."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpuemu_device.buffers import Buffer, View

_MAX_RUNS = 1 << 23  # of a strided footprint; those after them are left out
Pieces = Iterable[tuple[int, np.ndarray]]  # a first granule, and a flag for it and each that follows


class Touch(IntEnum):
    """The values are bits, so that an engine can keep all three in a byte."""

    READ = 1
    WRITE = 2
    ATOMIC = 4

    def conflicts_with(self, other: Touch) -> bool:
        return self is not other or self is Touch.WRITE


class Strided(NamedTuple):
    """The elements of a tensor. `offset` and `strides` count elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def runs(self) -> np.ndarray:
        """Rows of a start and a stop, in bytes, in order and apart."""
        if 0 in self.shape:
            return np.zeros((0, 2), np.int64)
        axes = View(Buffer(0, 0), "uint8", 0, self.shape, self.strides).axes()
        length = axes.pop(0)[0] if axes and axes[0][1] == 1 else 1
        starts = np.array([self.offset], np.int64)
        for count, stride in axes:
            steps = np.arange(min(count, max(1, _MAX_RUNS // len(starts)))) * stride
            starts = (steps[:, None] + starts).ravel()
        return _merged(np.stack([starts, starts + length], axis=1) * self.itemsize)


class Scattered(NamedTuple):
    edges: bytes  # of the runs; as bytes, two equal footprints are one key

    def runs(self) -> np.ndarray:
        return np.frombuffer(self.edges, np.int64).reshape(-1, 2)


Footprint = Strided | Scattered


def stretch(start: int, size: int) -> Strided:
    return Strided(start, (size,), (1,), 1)


def footprint_of(view: View) -> Strided:
    return Strided(view.offset, view.shape, view.strides, view.itemsize)


def scattered(runs: np.ndarray) -> Scattered:
    """The runs may overlap, and be in any order."""
    return Scattered(_merged(runs.astype(np.int64)).tobytes())


def first_shared_byte(first: Footprint, second: Footprint) -> int | None:
    ours, theirs = first.runs(), second.runs()
    following = np.searchsorted(theirs[:, 1], ours[:, 0], "right")
    ours, following = ours[following < len(theirs)], following[following < len(theirs)]
    starts = np.maximum(ours[:, 0], theirs[following, 0])
    shared = starts[starts < ours[:, 1]]
    return int(shared[0]) if len(shared) else None


def _merged(runs: np.ndarray) -> np.ndarray:
    if len(runs) < 2:
        return runs
    runs = runs[np.argsort(runs[:, 0], kind="stable")]
    reach = np.maximum.accumulate(runs[:, 1])
    gaps = runs[1:, 0] > reach[:-1]
    return np.stack([runs[np.append(True, gaps), 0], reach[np.append(gaps, True)]], axis=1)


class Trace:
    """The exact bytes that one launch touched. Without it, all of each argument counts as touched."""

    def __init__(self, wants: Callable[[Buffer], bool]) -> None:
        self.wants = wants
        self._runs: dict[Buffer, dict[Touch, list[np.ndarray]]] = {}

    def add(self, buffer: Buffer, touch: Touch, granule: int, pieces: Pieces) -> None:
        self._runs.setdefault(buffer, defaultdict(list))
        for first, flags in pieces:
            edges = np.flatnonzero(np.diff(flags.astype(bool, copy=False), prepend=False, append=False))
            if len(edges):
                self.add_runs(buffer, touch, (edges.reshape(-1, 2) + first) * granule)

    def add_marks(self, buffer: Buffer, pieces: Pieces) -> None:
        """Each byte of these has the bits of the touches to one byte of the buffer."""
        self._runs.setdefault(buffer, defaultdict(list))
        for first, marks in pieces:
            starts = np.append(0, np.flatnonzero(marks[1:] != marks[:-1]) + 1)
            runs = np.stack([starts, np.append(starts[1:], len(marks))], axis=1) + first
            for touch in Touch if len(marks) else ():
                if len(chosen := runs[marks[starts] & touch.value != 0]):
                    self.add_runs(buffer, touch, chosen)

    def add_runs(self, buffer: Buffer, touch: Touch, runs: np.ndarray) -> None:
        self._runs.setdefault(buffer, defaultdict(list))[touch].append(runs)

    def footprints(self) -> dict[Buffer, list[tuple[Touch, Footprint]]]:
        return {
            buffer: [(touch, scattered(np.concatenate(runs))) for touch, runs in found.items()]
            for buffer, found in self._runs.items()
        }


class _Tracing(threading.local):
    trace: Trace | None = None


_tracing = _Tracing()


def trace_for(buffer: Buffer) -> Trace | None:
    """For an engine: where to report what the launch under way does to this buffer, if anybody asks."""
    trace = _tracing.trace
    return trace if trace and trace.wants(buffer) else None


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    outer, _tracing.trace = _tracing.trace, trace
    try:
        yield
    finally:
        _tracing.trace = outer
