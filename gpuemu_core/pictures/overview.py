"""A whole result, of any shape, on one small grid that is laid out so that the pattern of its errors shows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuemu_core.oracle.periods import Axis, surveyed
from gpuemu_core.pictures.levels import RIGHT, UNJUDGED, Graded, Grid, gridded

_CLEARER = (
    0.75  # The last two axes are drawn, unless errors cover less than this times as much of two others.
)


@dataclass(frozen=True)
class Scale:
    """One side of the grid."""

    name: str
    size: int  # of the axis
    step: int  # indices to a cell
    modulus: int | None = None

    @property
    def extent(self) -> int:
        return self.modulus or self.size

    def cells(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices % self.extent // self.step)

    def __str__(self) -> str:
        notes = [f"0 to {self.size - 1}", *[f"modulo {self.modulus}"] * bool(self.modulus)]
        return f"{self.name} ({', '.join(notes + [f'{self.step} to a cell'] * (self.step > 1))})"


@dataclass(frozen=True)
class Overview:
    grid: Grid
    rows: Scale | None  # None if there is one row
    columns: Scale | None  # None if there is one element
    overlaid: Sequence[str]  # the other axes
    worst: tuple[int, int] | None

    @property
    def layout(self) -> list[str]:
        parts = [
            f"{side}: {scale}" for side, scale in (("down", self.rows), ("across", self.columns)) if scale
        ]
        return parts + [f"overlaid: {', '.join(self.overlaid)}"] * bool(self.overlaid)


def overview(found: Graded, names: Sequence[str], height: int, width: int) -> Overview:
    """The result must have an element."""
    axes = surveyed(found.levels > RIGHT, found.levels > UNJUDGED, names)
    axes = [axis for axis in axes if axis.size > 1]
    levels = found.levels.reshape([axis.size for axis in axes])
    if not axes:
        grid = gridded(levels, np.array(0), np.array(0))
        return Overview(grid, None, None, (), None if found.worst is None else (0, 0))
    if len(axes) == 1:
        down = across = 0
        rows, columns = _wrapped(axes[0], height, width)
    else:
        down, across = _clearest_axes(levels > RIGHT)
        rows, columns = _scale(axes[down], height), _scale(axes[across], width)

    every = np.indices(levels.shape, sparse=True)
    grid = gridded(levels, rows.cells(every[down]), columns.cells(every[across]))
    worst = np.array(np.unravel_index(found.scores.argmax(), levels.shape))
    row, column = rows.cells(worst[down]), columns.cells(worst[across])
    return Overview(
        grid,
        rows if len(grid.levels) > 1 else None,
        columns,
        [axis.name for index, axis in enumerate(axes) if index not in (down, across)],
        None if found.worst is None else (int(row), int(column)),
    )


def _clearest_axes(wrong: np.ndarray) -> tuple[int, int]:
    """The two axes on which the errors, seen through all the others, cover least."""
    pairs = list(itertools.combinations(range(wrong.ndim), 2))

    def cover(pair: tuple[int, int]) -> float:
        seen = wrong.any(axis=tuple(set(range(wrong.ndim)) - set(pair)))
        return float(seen.mean()) * (_CLEARER if pair == pairs[-1] else 1)

    return min(reversed(pairs), key=cover)


def _scale(axis: Axis, most: int) -> Scale:
    """Cells that each held a whole period would all look wrong, so such an axis is folded."""
    step = _step(axis.size, most)
    if axis.lanes is None or step == 1 or axis.lanes.period >= 4 * step:
        return Scale(axis.name, axis.size, step)
    modulus = axis.lanes.period * max(1, most // axis.lanes.period)
    return Scale(axis.name, axis.size, _step(modulus, most), modulus)


def _wrapped(axis: Axis, height: int, width: int) -> tuple[Scale, Scale]:
    """One axis, in lines like text."""
    if axis.size <= width:
        return Scale(axis.name, axis.size, axis.size), Scale(axis.name, axis.size, 1)
    if axis.lanes is not None:
        line = axis.lanes.period * max(1, width // axis.lanes.period)
    else:
        line = width * _step(axis.size, height * width)
    lines = math.ceil(axis.size / line)
    rows = Scale(axis.name, axis.size, line * _step(lines, height))
    return rows, Scale(axis.name, axis.size, _step(line, width), line)


def _step(size: int, most: int) -> int:
    """A power of two, so that cells begin where tiles do."""
    return 1 << (math.ceil(size / most) - 1).bit_length()
