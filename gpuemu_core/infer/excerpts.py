"""The part of a large call that the oracle sees, when the reference itself must run on the whole."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuemu_core.plugin.live import Selection

Shape = tuple[int, ...]

_ALWAYS_WHOLE = 2**14
_FEWEST = 4  # along an axis
_SLACK = 4  # times too many elements are better than cutting another axis
_BLOCK = 2**16  # Each run of so many elements names one suspect.

_random = random.Random()


@dataclass(frozen=True)
class Part:
    """Some of an array's elements."""

    whole: Shape
    selection: Selection = field(default_factory=dict)

    @property
    def index(self) -> tuple[np.ndarray, ...]:
        depth = max(self.selection, default=-1) + 1
        return np.ix_(*(self.selection.get(axis, range(self.whole[axis])) for axis in range(depth)))

    def of(self, array: np.ndarray) -> np.ndarray:
        """An array of another shape stays as it is, so that the judge sees the difference."""
        return array[self.index] if self.selection and array.shape == self.whole else array

    def within(self, outer: Part) -> Part:
        """If this is a part of what `outer` keeps: the same elements, by their places in the whole."""
        inner = {
            axis: [outer.selection[axis][at] for at in kept] if axis in outer.selection else kept
            for axis, kept in self.selection.items()
        }
        return Part(outer.whole, {**outer.selection, **inner})


def parts_of(
    shapes: Mapping[str, Shape], most: int, suspects: Mapping[str, Sequence[Shape]] | None = None
) -> dict[str, Part]:
    """For the larger arrays, so that about `most` elements remain. Whole rows where they fit."""
    share = most / max(1, sum(map(math.prod, shapes.values())))
    parts = {}
    for name, shape in shapes.items():
        counts = _counts(shape, max(_ALWAYS_WHOLE, share * math.prod(shape)))
        wanted = (suspects or {}).get(name, ())
        if counts:
            picks = {axis: pick(shape[axis], n, [at[axis] for at in wanted]) for axis, n in counts.items()}
            parts[name] = Part(shape, picks)
    return parts


def alike(shape: Shape, others: Sequence[Part]) -> Part | None:
    """The same rows as some other array keeps, if it has the same axes as far as those."""
    for other in others:
        depth = max(other.selection, default=-1) + 1
        if depth and shape[:depth] == other.whole[:depth]:
            return Part(shape, other.selection)
    return None


def furthest_off(actual: np.ndarray, expected: np.ndarray) -> list[Shape]:
    """Places at which two arrays differ most for their size, from the worst down."""
    if actual.shape != expected.shape or actual.size <= _ALWAYS_WHOLE:
        return []
    found, ours, theirs = [], actual.reshape(-1), expected.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, ours.size, _BLOCK):
            right = theirs[start : start + _BLOCK].astype(np.float64, copy=False)
            given, size = ours[start : start + _BLOCK].astype(np.float64), np.abs(right)
            gap, typical = np.abs(given - right), size.mean()
            if not np.isfinite(typical):
                gap[np.isnan(right) | (given == right)] = 0
                size[~np.isfinite(size)] = 0
                typical = size.mean()
            gap /= size + (typical + 2.0**-200)
            at = int(gap.argmax())  # A NaN comes first.
            found.append((np.fmin(gap[at], np.inf), start + at))
    places = np.unravel_index([at for _, at in sorted(found, reverse=True)], actual.shape)
    return list(zip(*(axis.tolist() for axis in places), strict=True))


def pick(size: int, count: int, wanted: Sequence[int] = ()) -> list[int]:
    """Up to half that are `wanted`; the last, where tail masks go wrong; the first; and others at random."""
    first = list(dict.fromkeys(wanted))[: count // 2]
    ends = [size - 1, 0] if count > 2 else [size - 1]
    return sorted(list(dict.fromkeys([*first, *ends, *_random.sample(range(size), count)]))[:count])


def agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two float64 runs differ by no more than the order of their sums explains."""
    expected = expected.astype(np.float64, copy=False)
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return found.shape == expected.shape and np.allclose(found, expected, 1e-9, 1e-12 * scale, equal_nan=True)


def _counts(shape: Shape, most: float) -> dict[int, int]:
    """Outer axes go first: batches and heads are independent, where positions may not be."""
    sizes, counts = list(shape), dict[int, int]()
    for axis in range(len(shape)):
        if math.prod(sizes) > (_SLACK if counts else 1) * most:
            while math.prod(sizes) > most and sizes[axis] > _FEWEST:
                sizes[axis] = counts[axis] = max(_FEWEST, sizes[axis] // 2)
    return counts
