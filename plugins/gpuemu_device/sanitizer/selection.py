"""Which blocks of a sampled launch run, in what order, and when no more are started."""

from __future__ import annotations

import math
import mmap
import time
from pathlib import Path

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_core.sdk.kernels import Sample
from gpuemu_device.launches import Grid
from gpuemu_device.recording import Recording

ALWAYS_RUN = 2  # the last block and the first
MAX_BLOCKS = 1 << 21
MAX_GROWTH = 512 << 20  # bytes of memory that a launch may touch before it starts no more blocks
_OVERRUN = 3  # blocks that are under way may take this many times the launch's share of time and memory
_LEAST_PATIENCE = 5.0  # seconds
_MIDDLE_BLOCKS = 6
_MOST_TILES = 2048
_ENOUGH_TO_PROJECT = 0.1  # of that share


class Selection:
    def __init__(self, sample: Sample, grid: Grid, kernel: str, *, meets_unknown: bool) -> None:
        """`meets_unknown`: blocks in the middle may be stopped by what they read, so they come late."""
        self._sample, self._kernel, self.total = sample, kernel, math.prod(grid)
        self.meets_unknown = meets_unknown
        corners = np.array([self.total - 1, 0])
        middle = np.arange(1, _MIDDLE_BLOCKS + 1) * (self.total - 1) // (_MIDDLE_BLOCKS + 1)
        ends = _ends(sample, grid)
        parts = [corners, *ends, middle] if meets_unknown else [corners, middle, *ends]
        listed = np.concatenate(parts)
        wanted = listed[np.sort(np.unique(listed, return_index=True)[1])]
        rest = np.delete(np.arange(self.total), wanted) if self.total <= MAX_BLOCKS else wanted[:0]
        self.order = np.concatenate([wanted, rest]).astype(np.int64)  # blocks' numbers, with x fastest
        self._wanted = len(wanted)
        self.begin()

    def begin(self) -> None:
        self._began, self._resident = time.monotonic(), _resident_bytes()

    def excuse(self, seconds: float) -> None:
        """Time that was not the kernel's."""
        self._began += seconds

    def limit(self, started: int) -> int:
        """How many blocks of `order` may be started, now that so many have been."""
        elapsed, seconds = time.monotonic() - self._began, self._sample.seconds
        memory = (_resident_bytes() - self._resident) / MAX_GROWTH
        if memory > _OVERRUN or elapsed > max(_OVERRUN * seconds, _LEAST_PATIENCE):
            raise Unsupported(f"the blocks of {self._kernel} are too slow or too large to run at this size")
        spent = max(elapsed / seconds if seconds else math.inf, memory)
        if spent >= 1:
            return max(started, min(ALWAYS_RUN, self.total))
        if spent > _ENOUGH_TO_PROJECT and spent * self.total > started:  # it will not get through them all
            return max(started, self._wanted)
        return len(self.order)


def select(session: Recording, grid: Grid, kernel: str) -> Selection | None:
    sample = session.request.sample
    return Selection(sample, grid, kernel, meets_unknown=session.lost) if sample else None


def _ends(sample: Sample, grid: Grid) -> list[np.ndarray]:
    """The blocks that probably make the batch's first and last rows, likeliest first."""
    if not sample.kept:
        return []
    rows, axes = sample.rows, [axis for axis in range(3) if grid[axis] > 1]
    likely = [axis for axis in axes if grid[axis] == rows] or sorted(
        axes, key=lambda axis: grid[axis] % rows > 0
    )
    found = [_layers(grid, axis, -(-grid[axis] * sample.kept // rows)) for axis in likely]
    if len(axes) == 1 and grid[axes[0]] != rows:
        # It may number the tiles of a matrix, several rows of them at a time.
        found.append(_layers(grid, axes[0], min(16 * math.isqrt(grid[axes[0]]), _MOST_TILES)))
    return found


def _layers(grid: Grid, axis: int, depth: int) -> np.ndarray:
    """The blocks within `depth` of either end of an axis, outermost first."""
    stride, size = math.prod(grid[:axis]), grid[axis]
    layer = math.prod(grid) // size
    others = np.arange(min(layer, MAX_BLOCKS // 4))
    steps = np.arange(min(depth, size, max(1, MAX_BLOCKS // 4 // layer)))
    places = np.stack([steps, size - 1 - steps], axis=1).reshape(-1, 1)
    return np.ravel(places * stride + others % stride + others // stride * stride * size)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
