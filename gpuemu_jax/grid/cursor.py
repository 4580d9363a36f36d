"""Where a launch has got to, and the words for a fault there."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from jax._src import source_info_util

from gpuemu_core.sdk.basics import KernelFault, Kind


class Cursor:
    """A worker is the programs that agree on every parallel axis. Only those are sure to run in order."""

    def __init__(
        self, kernel: str, grid: Sequence[int], vmapped: Sequence[int], parallel: Sequence[int]
    ) -> None:
        self.kernel, self.grid, self._parallel = kernel, grid, parallel
        self.axes = [axis for axis in range(len(grid)) if axis not in vmapped]  # as the kernel numbers them
        self.index: tuple[int, ...] = ()
        self.step, self.worker = 0, 0  # Both count from 1.
        self.equation: Any = None  # None while the device moves blocks
        self._places: dict[int, tuple[str, int] | None] = {}

    @property
    def has_many_workers(self) -> bool:
        return any(self.grid[axis] > 1 for axis in self._parallel)

    def indices(self, *, by_worker: bool) -> Iterator[tuple[int, ...]]:
        """Last axis fastest, as on a TPU with one core. A GPU has a block for each worker, which runs to its end."""
        axes = sorted(range(len(self.grid)), key=lambda axis: by_worker and axis not in self._parallel)
        for index in itertools.product(*(range(self.grid[axis]) for axis in axes)):
            yield tuple(index[axes.index(axis)] for axis in range(len(axes)))

    def worker_at(self, index: Sequence[int]) -> int:
        number = 0
        for axis in self._parallel:
            number = number * self.grid[axis] + index[axis]
        return number + 1

    def move_to(self, index: tuple[int, ...]) -> None:
        self.index, self.step, self.worker, self.equation = index, self.step + 1, self.worker_at(index), None

    def program(self, index: Sequence[int] | None = None) -> list[int]:
        return [(index or self.index)[axis] for axis in self.axes]

    def place(self) -> str:
        """To end a sentence with."""
        source = self._source()
        return f" ({os.path.basename(source[0])}:{source[1]})" if source else ""

    def fault(self, kind: Kind, what: str) -> KernelFault:
        details: dict[str, Any] = {"kernel": self.kernel, "program": self.program()}
        if source := self._source():
            details.update(file=source[0], line=source[1])
        return KernelFault(kind, f"{self.kernel}, program {self.program()}: {what}{self.place()}", details)

    def _source(self) -> tuple[str, int] | None:
        if self.equation is None:
            return None
        if id(self.equation) not in self._places:
            frame = source_info_util.user_frame(self.equation.source_info.traceback)
            self._places[id(self.equation)] = frame and (frame.file_name, frame.start_line)
        return self._places[id(self.equation)]
