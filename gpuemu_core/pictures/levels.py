"""How wrong each element is, in a few steps, and the one way to reduce that to a grid."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuemu_core.model.verdict import Comparison
from gpuemu_core.oracle.compare import scores_of

STEPS = (1, 10, 1000)  # Past each of these multiples of its budget, an element is one level higher.
ABSENT, UNJUDGED, RIGHT, NOT_FINITE = -1, 0, 1, 5  # A run's JSON holds these numbers.


@dataclass(frozen=True)
class Graded:
    scores: np.ndarray
    levels: np.ndarray

    @property
    def worst(self) -> tuple[int, ...] | None:
        """The element that a verdict names."""
        if not (self.levels > RIGHT).any():
            return None
        return tuple(map(int, np.unravel_index(self.scores.argmax(), self.scores.shape)))


@dataclass(frozen=True)
class Grid:
    levels: np.ndarray  # of each cell's worst element, so that a single wrong one is never lost
    is_sparse: np.ndarray  # Some of the cell's judged elements are wrong, but no more than half.


def graded(comparison: Comparison) -> Graded:
    scores = scores_of(comparison)
    levels = np.array(np.isfinite(comparison.budget), np.int8)
    for step in STEPS:
        levels += scores > step
    with np.errstate(invalid="ignore"):
        levels[(levels > RIGHT) & ~np.isfinite(comparison.actual)] = NOT_FINITE
    return Graded(scores, levels)


def gridded(levels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> Grid:
    """`rows` and `columns` broadcast to `levels`, and give each element's cell."""
    shape = (int(rows.max()) + 1, int(columns.max()) + 1, NOT_FINITE + 1)
    bins = (rows * shape[1] + columns) * shape[2] + levels
    counts = np.bincount(bins.ravel(), minlength=np.prod(shape)).reshape(shape)
    wrong = counts[..., RIGHT + 1 :].sum(axis=-1)
    highest = np.where(counts > 0, np.arange(shape[2]), ABSENT).max(axis=-1)
    return Grid(highest, (wrong > 0) & (wrong <= counts[..., RIGHT]))
