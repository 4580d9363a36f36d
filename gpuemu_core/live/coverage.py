"""What is new about a class of call. Kernels go wrong at a remainder or a count of tiles, past some size."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gpuemu_core.live.keys import bucketed, skeleton

_MOST_FEATURES = 20_000
# A larger integer is an address or a seed.
_LARGEST_SIZE = 1 << 31
# Ever coarser views of a call, and how many new ones of each a named kernel has checked whatever they cost.
_TIERS: tuple[tuple[Callable[[Hashable], Hashable], int], ...] = (
    (lambda key: key, 64),
    (bucketed, 192),
    (skeleton, 64),
)


class Novelty(enum.IntEnum):
    """The most that no checked call has shown yet. The lower, the more a check is worth."""

    FORM = 0  # dtypes, ranks and flags
    ALIGNMENT = 1  # with the power of two, of all sizes and strides together
    VECTOR_TAIL = 2
    TILE_TAIL = 3
    WIDE_TAIL = 4
    SIZE = 5
    NONE = 6


def _marks(size: int) -> Iterator[tuple[Novelty, Hashable]]:
    # A remainder counts anew at each power of two: long inputs often take another path through a kernel.
    octave = size.bit_length()
    yield Novelty.VECTOR_TAIL, (octave, size % 16)
    yield Novelty.VECTOR_TAIL, (-(-size // 64), size % 64 == 0, 64)
    yield Novelty.TILE_TAIL, (octave, size % 64)
    yield Novelty.TILE_TAIL, (-(-size // 16), size % 16 == 0, 16)
    yield Novelty.WIDE_TAIL, (octave, size >> max(0, octave - 2), size % 128)
    yield Novelty.SIZE, size


class Coverage:
    """What has been checked of one kernel, or of the copies of one layer in a model."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._known: set[int] = set()
        self._classes: list[set[Hashable]] = [set() for _ in _TIERS]
        self._last: tuple[int, Hashable, dict[int, Novelty]] | None = None
        self.members = 0
        self.recent: list[int] = []  # the members that took the last new classes
        self.left_for_others: int | None = None  # the hash of a key

    def is_promised(self, key: Hashable, *, is_dear: bool) -> bool:
        """Whether this is among the classes that are always checked. It counts towards them."""
        is_new = False
        for (view, limit), known in list(zip(_TIERS, self._classes, strict=True))[is_dear:]:
            if len(known) < limit and (seen_as := view(key)) not in known:
                known.add(seen_as)
                is_new = True
        return is_new

    def unseen(self, key: Hashable, member: int) -> dict[int, Novelty]:
        """The features of this class that no check has had. Each member needs its own check of each form."""
        last = self._last  # Each copy of a layer brings the same key in turn.
        if last is None or last[0] != hash(key):
            form = skeleton(key)
            last = self._last = hash(key), form, _features(key, hash(form))
        features = {**last[2], hash((last[1], member)): Novelty.FORM}
        return {feature: features[feature] for feature in features.keys() - self._known}

    def note(self, features: dict[int, Novelty]) -> None:
        if len(self._known) > _MOST_FEATURES:
            self._known = set()
        self._known.update(features)

    def forget(self, features: dict[int, Novelty]) -> None:
        self._known.difference_update(features)


def _features(key: Hashable, form: int) -> dict[int, Novelty]:
    features = {hash((form, bucketed(key))): Novelty.ALIGNMENT}
    places: dict[int, int] = {}
    for place, size in enumerate(_sizes(key)):
        places.setdefault(size, place)
    for size, place in places.items():
        if 1 < size < _LARGEST_SIZE:
            features.update({hash((form, place, level, mark)): level for level, mark in _marks(size)})
    return features


def _sizes(key: Any) -> Iterator[int]:
    if type(key) is int:
        yield key
    elif isinstance(key, tuple):
        for part in key[:1] if _is_strided_array(key) else key:
            yield from _sizes(part)


def _is_strided_array(key: tuple[Any, ...]) -> bool:
    """Its shape, strides and dtype. Strides mostly follow from the shape, and would only repeat it."""
    if len(key) < 3 or not (isinstance(key[0], tuple) and isinstance(key[1], tuple)):
        return False
    is_dtype = not isinstance(key[2], tuple | int | float)
    return is_dtype and len(key[0]) == len(key[1]) and all(type(size) is int for size in key[0])
