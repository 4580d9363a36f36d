"""Finding the period with which wrong elements recur, along an axis or along several that a kernel flattens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# A pattern counts if chance is less likely than this to give it, or another as simple.
CHANCE = math.log(0.01)
_PERIODS = (*(2**power for power in range(1, 17)), 3, 5, 6, 7, 12, 24, 48, 96, 192, 384)
_MOST_RUNS = 4
_TELLING_TILES = 4  # Fewer can be listed one by one.
_MOST_SHARE = 7 / 8
_SAMPLE, _SHORTLIST = 256, 3  # So many indices choose so many periods, which all the indices then test.


@dataclass(frozen=True)
class Lanes:
    """Some of the indices of every period."""

    period: int
    runs: tuple[tuple[int, int], ...]  # the start and length of each; the last may wrap around

    @property
    def share(self) -> float:
        return sum(length for _, length in self.runs) / self.period

    @property
    def rivals(self) -> float:
        """The logarithm of how many patterns are as simple. Powers of two and the ends of a tile are simplest."""
        ways = 2 * self.period.bit_length() if self.period.bit_count() == 1 else 2 * self.period**2
        for start, length in self.runs:
            ways *= min(4, self.period) if start in (0, self.period - length) else 2 * self.period
            ways *= length.bit_length() if length.bit_count() == 1 else 4 * length
        return math.log(ways)

    def mask(self, size: int) -> np.ndarray:
        one = np.zeros(self.period, bool)
        for start, length in self.runs:
            one[np.arange(start, start + length) % self.period] = True
        return np.tile(one, -(-size // self.period))[:size]


@dataclass(frozen=True)
class Axis:
    name: str
    size: int
    hit: np.ndarray  # the indices that hold a wrong element
    judged: np.ndarray  # for each index, whether any of its elements was
    lanes: Lanes | None  # which hold all of `hit`

    @property
    def possible(self) -> np.ndarray:
        """The indices at which an error could have been found, given the lanes."""
        return np.flatnonzero(self.judged & self.lanes.mask(self.size) if self.lanes else self.judged)


def axis_names(known: Sequence[str], rank: int) -> Sequence[str]:
    return known if len(known) == rank else [f"axis {index}" for index in range(rank)]


def surveyed(wrong: np.ndarray, judged: np.ndarray, names: Sequence[str]) -> list[Axis]:
    """The result's axes. Those along which the errors recur only when they are flattened come as one."""
    rank, names = wrong.ndim, axis_names(names, wrong.ndim)

    def along(start: int, stop: int) -> Axis:
        others = (*range(start), *range(stop, rank))
        hit, seen = np.flatnonzero(wrong.any(axis=others)), judged.any(axis=others).ravel()
        name = names[start] if stop - start == 1 else f"({', '.join(names[start:stop])}) flattened"
        return Axis(name, seen.size, hit, seen, _lanes(hit, seen, wrong.shape[start:stop]))

    axes = [along(index, index + 1) for index in range(rank)]
    for start, stop in dict.fromkeys([(0, rank), (0, rank - 1), (1, rank)]):
        if sum(len(axis.hit) > 1 for axis in axes[start:stop]) > 1 and (flat := along(start, stop)).lanes:
            apart = math.prod(axis.lanes.share for axis in axes[start:stop] if axis.lanes)
            if flat.lanes.share < apart:
                return [*axes[:start], flat, *axes[stop:]]
    return axes


def _lanes(hit: np.ndarray, judged: np.ndarray, shape: Sequence[int]) -> Lanes | None:
    """`shape` is that of the axes that were flattened into these indices."""
    if not len(hit) or len(hit) == (span := int(hit[-1] - hit[0]) + 1):
        return None
    if len(shape) == 1 and judged.all() and (lanes := _whole_tiles(hit, judged.size)):
        return lanes
    sample = hit if len(hit) <= _SAMPLE else np.random.default_rng(0).choice(hit, _SAMPLE)
    periods = {p for p in (*_PERIODS, *_distances(hit)) if 1 < p < span}
    if len(shape) > 1:  # Whole rows are for the other axes to tell.
        periods = {p for p in periods if p % shape[-1] and shape[-1] % p}

    def promise(period: int) -> float:
        fits = _fits(sample, period)
        return min((len(sample) * math.log(each.share) + each.rivals for each in fits), default=0.0)

    ranked = sorted((promise(period), period) for period in periods)
    chances = {
        lanes: _chance(lanes, hit, judged, shape[-1]) + lanes.rivals
        for promised, period in ranked[:_SHORTLIST]
        if promised < -CHANCE / 2
        for lanes in _fits(hit, period)
        if not _follows_from_axes(lanes, hit, shape)
    }
    best = min(chances, key=chances.__getitem__, default=None)
    return best if best and chances[best] < CHANCE else None


def _whole_tiles(hit: np.ndarray, size: int) -> Lanes | None:
    """One run of lanes in every tile, and nothing else. Two tiles can be enough, if it is an aligned block."""
    start, length = int(hit[0]), int((np.diff(hit) > 1).argmax()) + 1
    period = int(hit[length]) - start
    lanes, tiles = Lanes(period, ((start, length),)), -(-len(hit) // length)
    if start >= period or lanes.share > _MOST_SHARE:
        return None
    if not np.array_equal(np.flatnonzero(lanes.mask(size)), hit):
        return None
    if length > 1 and tiles >= _TELLING_TILES:
        return lanes
    # Of all the ways to choose as many blocks of this length, so many are such a pattern.
    ways = 2 if start in (0, period - length) else period // length
    is_rare = math.log(ways / math.comb(-(-size // length), min(tiles, 8))) < CHANCE
    return lanes if is_rare and (period * length).bit_count() == 1 and start % length == 0 else None


def _distances(hit: np.ndarray) -> list[int]:
    """The periods that the first runs of wrong indices suggest."""
    head = hit[: 64 * _SAMPLE]
    starts = head[1:][np.diff(head) > 1]
    apart = starts[1:] - starts[:1]
    return [int(np.gcd.reduce(apart)), *apart[:_MOST_RUNS].tolist()]


def _fits(hit: np.ndarray, period: int) -> Iterator[Lanes]:
    """The simple lanes that hold all of `hit`: its own runs, one run over them, or an aligned part of the tile."""
    residues = np.flatnonzero(np.bincount(hit % period))
    if len(residues) > _MOST_SHARE * period:
        return
    low, high = int(residues[0]), int(residues[-1])
    gaps = np.append(residues[1:], low + period) - residues
    widest, breaks = int(gaps.argmax()), np.flatnonzero(gaps > 1)
    block = 1 << (low ^ high).bit_length()
    options = [[(int(residues[(widest + 1) % len(residues)]), period - int(gaps[widest]) + 1)]]
    if period % block == 0:
        options.append([(low - low % block, block)])
    if 1 < len(breaks) <= _MOST_RUNS:
        starts = residues[(breaks + 1) % len(residues)]
        lengths = (np.roll(residues[breaks], -1) - starts) % period + 1
        options.append(sorted(zip(starts.tolist(), lengths.tolist(), strict=True)))
    for runs in dict.fromkeys(map(tuple, options)):
        if (lanes := Lanes(period, runs)).share <= _MOST_SHARE:
            yield lanes


def _follows_from_axes(lanes: Lanes, hit: np.ndarray, shape: Sequence[int]) -> bool:
    """Errors in a few columns recur in the flattened index too, which says nothing more."""
    common = {math.gcd(lanes.period, math.prod(shape[start:])) for start in range(1, len(shape))}
    return any(each.share <= lanes.share for period in common - {1} for each in _fits(hit, period))


def _chance(lanes: Lanes, hit: np.ndarray, judged: np.ndarray, columns: int) -> float:
    """The logarithm of the chance that all of `hit` lies in the lanes, be it scattered singly or in clumps.

    A wrong column is one event, however many rows repeat it.
    """
    between = np.s_[hit[0] : hit[-1] + 1]
    inside = np.count_nonzero((lanes.mask(judged.size) & judged)[between])
    drawn = np.arange(np.count_nonzero(np.bincount(hit % columns)))
    singly = float(np.log((inside - drawn) / (np.count_nonzero(judged[between]) - drawn)).sum())
    if all(length == 1 for _, length in lanes.runs):
        return singly
    in_clumps, grain = 0.0, _grain(hit, judged.size)
    for start, length in lanes.runs:
        own = hit[(hit - start) % lanes.period < length]
        firsts = np.flatnonzero(np.diff((own - start) // lanes.period, prepend=-2))
        extents = np.maximum.reduceat(own, firsts) - own[firsts] + 1
        distinct = np.unique(own[firsts] % columns, return_index=True)[1]
        in_clumps += np.log(lanes.share * np.minimum(1, (length - extents[distinct] + grain) / length)).sum()
    return max(singly, in_clumps)


def _grain(hit: np.ndarray, size: int) -> int:
    """The width of the aligned blocks that `hit` is made of. Wide ones have few places to fall in."""
    last = np.flatnonzero(np.diff(hit) > 1)
    edges = [hit[:1], hit[last] + 1, hit[last + 1], (hit[-1:] + 1) % size]
    return int(np.gcd.reduce(np.concatenate(edges)))
