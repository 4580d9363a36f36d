"""What one session's launches have reached."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gpuemu_core.sdk.kernels import OUTCOMES, Coverage, Site, Visit
from gpuemu_device.coverage.clues import Clues

MARKS = 8  # bytes for each site: one for each of its kind's outcomes, in their order
REMAINDERS = frozenset({"remainder", "no remainder"})  # which not every loop has
_LONGEST_VARIANT = 160
_MOST_REMEMBERED = 64


@dataclass(frozen=True, eq=False)
class Chart:
    """The sites of one compiled kernel."""

    unreached: tuple[Visit, ...]
    _visits: dict[bytes, Coverage] = field(default_factory=dict)  # most launches end like an earlier one

    def read(self, marks: np.ndarray) -> Coverage:
        key = marks.tobytes()
        if (found := self._visits.get(key)) is None:
            visits = (
                replace(visit, outcomes=frozenset(itertools.compress(OUTCOMES[visit.site.kind], row)))
                for visit, row in zip(self.unreached, marks.tolist(), strict=True)
            )
            found = Coverage(tuple(visits))
            if len(self._visits) < _MOST_REMEMBERED:
                self._visits[key] = found
        return found


class Tally:
    def __init__(self) -> None:
        self._marks: dict[Chart, np.ndarray] = {}
        self._clues: dict[Clues, Coverage] = {}
        self._visits: dict[Visit, None] = {}

    def marks(self, chart: Chart) -> np.ndarray:
        """For a launch to set. They count even if it then fails."""
        if chart not in self._marks:
            self._marks.setdefault(chart, np.zeros((len(chart.unreached), MARKS), np.uint8))
        return self._marks[chart]

    def add_clues(self, clues: Clues, arguments: Callable[[], Mapping[str, int | float]] = dict) -> None:
        """Only a kernel's first launch is asked for its arguments."""
        if clues not in self._clues:
            self._clues[clues] = clues.given(arguments())

    def add_visits(self, visits: Iterable[Visit]) -> None:
        self._visits.update(dict.fromkeys(visits))

    def coverage(self) -> Coverage:
        marked = [chart.read(marks) for chart, marks in list(self._marks.items())]
        return Coverage.merged([Coverage(tuple(self._visits)), *marked, *self._clues.values()])


def variant(site: Site, text: str) -> Visit:
    if len(text) > _LONGEST_VARIANT:
        text = f"{text[:_LONGEST_VARIANT]}… {zlib.crc32(text.encode(errors='replace')):08x}"
    return Visit(site, frozenset([text]))


def dimensions(name: str, sizes: Iterable[int]) -> dict[str, int | float]:
    """`grid0` to `grid2`, or `block0` to `block2`, as conditions name them."""
    return {f"{name}{axis}": size for axis, size in enumerate((*sizes, 1, 1)[:3])}
