"""Saying where the wrong elements lie. Each phrase is a fact about all of them, and not one that chance gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpuemu_core.oracle.periods import CHANCE, Axis, Lanes, surveyed

_USUAL_TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
_EVERYWHERE = 0.9
_MOST_INDICES, _MOST_RANGES = 6, 3
_TIGHTER = 0.7  # A list of ranges covers at most this share of the one range around them.
_LAST_TILE = "only in the last partial tile"

_Ranges = Sequence[tuple[int, int]]  # the first and last index of each


def locate(
    wrong: np.ndarray, judged: np.ndarray, axes: Sequence[str], tiles: Sequence[int] = ()
) -> str | None:
    """`axes` names the output's axes, and `tiles` are the kernel's block sizes where they are known."""
    count = int(wrong.sum())
    if wrong.size < 2 or not count:
        return None
    if count >= _EVERYWHERE * judged.sum():
        return "everywhere" if count == judged.sum() else "almost everywhere"
    found = surveyed(wrong, judged, axes)
    nouns = ("row", "column") if len(found) == wrong.ndim == 2 else [""] * len(found)
    phrases = [
        phrase
        for axis, noun in zip(found[::-1], nouns[::-1], strict=True)
        for phrase in _along(axis, count, noun, tiles)
    ]
    return " and ".join(filter(None, phrases)) or None


def _along(axis: Axis, count: int, noun: str, tiles: Sequence[int]) -> list[str | None]:
    part = _part(axis, count, noun, tiles)
    if axis.lanes:
        return [part, _periodic(axis.lanes, axis.name, noun)]
    if not (part or "").startswith(_LAST_TILE) and (ranges := _few_ranges(axis, count)):
        return [f"only at {_listed(ranges)} along {axis.name}"]
    return [part]


def _part(axis: Axis, count: int, noun: str, tiles: Sequence[int]) -> str | None:
    name, size, hit, possible = axis.name, axis.size, axis.hit, axis.possible
    first, last = int(hit[0]), int(hit[-1])
    before, through = np.searchsorted(possible, [first, last + 1]).tolist()
    span, is_to_the_end = through - before, through == len(possible)
    if count * math.log(span / len(possible)) > CHANCE:
        return None
    if is_to_the_end or len(hit) < span:
        for tile in (*sorted(tiles), *_USUAL_TILES):
            start = size - size % tile
            # The errors must begin where the tile does, or a larger tile would explain any late error.
            if (
                0 < start <= first
                and np.searchsorted(possible, start) == before
                and (span > 1 or tile in tiles)
            ):
                return f"{_LAST_TILE} ({name} from {start} of {size})"
    if span == 1 and first in (0, size - 1):
        end = "last" if first else "first"
        return f"only in the {end} {noun}" if noun else f"only at the {end} index along {name}"
    if span > 1 and is_to_the_end and len(hit) > span // 2:
        return f"only from index {first} along {name}"
    return f"only at {_listed([(first, last)])} along {name}" if span <= len(possible) // 2 else None


def _few_ranges(axis: Axis, count: int) -> _Ranges:
    """A few that say much more than one around them all would, if there are such."""
    hit, places = axis.hit, np.searchsorted(axis.possible, axis.hit)
    gaps = np.diff(places) - 1
    cuts = np.flatnonzero(gaps)
    is_listable = len(hit) == len(cuts) + 1 <= _MOST_INDICES
    cuts = cuts[np.argsort(-gaps[cuts], kind="stable")[: None if is_listable else _MOST_RANGES - 1]]
    covered = places[-1] - places[0] + 1 - np.cumsum([0, *gaps[cuts]])
    # Each further range may start and end anywhere.
    chances = count * np.log(covered / covered[0]) + 2 * np.arange(len(covered)) * math.log(covered[0])
    best = int(chances.argmin())
    if chances[best] > CHANCE or covered[best] > min(2 * len(hit), _TIGHTER * covered[0]):
        return []
    ends = np.sort(cuts[:best])
    return list(zip(hit[[0, *ends + 1]].tolist(), hit[[*ends, -1]].tolist(), strict=True))


def _periodic(lanes: Lanes, name: str, noun: str) -> str:
    period = lanes.period
    if period == 2:
        parity = "odd" if lanes.runs[0][0] else "even"
        return f"only in {parity} {noun}s" if noun else f"only at {parity} indices along {name}"
    ranges = [(start, min(start + length, period) - 1) for start, length in lanes.runs]
    ranges += [(0, start + length - period - 1) for start, length in lanes.runs if start + length > period]
    return f"only at {_listed(sorted(ranges))} of every {period} along {name}"


def _listed(ranges: _Ranges) -> str:
    *others, final = [f"{first} to {last}" if last > first else str(first) for first, last in ranges]
    if others:
        return f"indices {', '.join(others)} and {final}"
    return f"{'indices' if ranges[0][1] > ranges[0][0] else 'index'} {final}"
