"""xorshift128+ (shifts 23, 18, 5), seeded by SplitMix64 and run over lanes.

Everything here is integer arithmetic or an exactly rounded float operation, so a key gives the same
bytes on every machine. docs/seeds.md specifies it; examples/rng.rs is a second implementation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Floats = NDArray[np.float64]

LANES = 8192
_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MIX_1, _MIX_2 = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MIXING = [(np.uint64(shift), np.uint64(factor)) for shift, factor in ((30, _MIX_1), (27, _MIX_2), (31, 0))]
_SHIFT_A, _SHIFT_B, _SHIFT_C = np.uint64(23), np.uint64(18), np.uint64(5)
_PIECE = 2 * LANES
_MIDDLE = np.uint64(((1 << 21) - 1) << 22)
_OUTER = ~_MIDDLE
# SplitMix64's counter for the two words of each lane, less the key.
_STARTS = (np.arange(1, 2 * LANES + 1, dtype=np.uint64) * np.uint64(_GOLDEN)).reshape(LANES, 2).T.copy()


def splitmix(key: int, index: int = 0) -> int:
    """Output number `index` of SplitMix64 started at `key`."""
    z = (key + (index + 1) * _GOLDEN) & _MASK
    z = ((z ^ (z >> 30)) * _MIX_1) & _MASK
    z = ((z ^ (z >> 27)) * _MIX_2) & _MASK
    return z ^ (z >> 31)


@functools.lru_cache(256, typed=True)  # Each call of a case asks for the same keys.
def derive(key: int, *labels: str | int) -> int:
    """An independent key for each sequence of labels."""
    for label in labels:
        for byte in str(label).encode() + b"\0":
            key = splitmix(key ^ byte)
    return key


def words(key: int, count: int) -> np.ndarray:
    """Word i is output i // LANES of lane i % LANES. Lane j starts from SplitMix64 outputs 2j and 2j + 1."""
    lanes = max(1, min(count, LANES))
    state = _STARTS[:, :lanes] + np.uint64(key)
    scratch = np.empty_like(state)
    for shift, factor in _MIXING:
        state ^= np.right_shift(state, shift, out=scratch)
        if factor:
            state *= factor
    (older, newer), spare = state, scratch[0]
    if count <= LANES:
        older += newer
        return np.asarray(older[:count])
    out = np.empty((-(-count // lanes), lanes), np.uint64)
    np.add(older, newer, out=out[0])
    for row in out[1:]:
        older ^= np.left_shift(older, _SHIFT_A, out=spare)
        older ^= np.right_shift(older, _SHIFT_B, out=spare)
        older ^= newer
        older ^= np.right_shift(newer, _SHIFT_C, out=spare)
        older, newer = newer, older
        np.add(older, newer, out=row)
    return out.reshape(-1)[:count]


def _sum_of_fields(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of the 21 bits from bits 1, 22 and 43 of both words, which are spoilt."""
    middle: np.ndarray = first & _MIDDLE
    middle += second & _MIDDLE
    middle >>= np.uint64(22)
    for drawn in (first, second):
        drawn &= _OUTER
        drawn >>= np.uint64(1)
    first += second  # Each outer field now has room for its carry.
    middle += np.right_shift(first, np.uint64(42), out=second)
    first &= np.uint64((1 << 22) - 1)
    middle += first
    return middle


class Rng:
    """Random choices from one key. Single choices walk lane 0; each array takes a key from that walk."""

    def __init__(self, key: int, *labels: str | int) -> None:
        key = derive(key, *labels)
        self._older, self._newer = splitmix(key, 0), splitmix(key, 1)

    def word(self) -> int:
        older, newer = self._older, self._newer
        mixed = older ^ ((older << 23) & _MASK)
        self._older, self._newer = newer, mixed ^ newer ^ (mixed >> 18) ^ (newer >> 5)
        return (older + newer) & _MASK

    def below(self, bound: int) -> int:
        return (self.word() * bound) >> 64

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * ((self.word() >> 11) * 2.0**-53)

    def chance(self, probability: float) -> bool:
        return self.between(0, 1) < probability

    def choice(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def shuffled(self, options: Sequence[T]) -> list[T]:
        result = list(options)
        for index in range(len(result) - 1, 0, -1):
            other = self.below(index + 1)
            result[index], result[other] = result[other], result[index]
        return result

    def uniform(self, shape: tuple[int, ...]) -> Floats:
        """In [0, 1)."""
        top = words(self.word(), math.prod(shape)) >> np.uint64(11)
        return np.asarray(top.view(np.int64) * 2.0**-53).reshape(shape)

    def integers(self, low: int, high: int, shape: tuple[int, ...]) -> np.ndarray:
        """From `low` to `high`, both included."""
        drawn = words(self.word(), math.prod(shape))
        span = high - low + 1
        if span < 1 << 64:
            # The lowest bits of xorshift128+ are its weakest, so they are rotated away.
            drawn = ((drawn >> np.uint64(16)) | (drawn << np.uint64(48))) % np.uint64(span)
        return np.asarray(drawn + np.uint64(low & _MASK)).view(np.int64).reshape(shape)

    def gaussian(self, shape: tuple[int, ...]) -> Floats:
        """Mean 0 and variance 1, within ±4.25: a sum of six uniforms, since `log` differs between CPUs."""
        count = math.prod(shape)
        field = (1 << 21) - 1
        first, second = words(self.word(), count), words(self.word(), count)
        values = first.view(np.float64)
        # A piece at a time, which stays in the processor's cache.
        for start in range(0, count, _PIECE):
            piece = slice(start, start + _PIECE)
            centred = _sum_of_fields(first[piece], second[piece]).view(np.int64)
            centred -= 3 * field
            values[piece] = centred
            values[piece] *= math.sqrt(2) * 2.0**-21
        return values.reshape(shape)

    def permutation(self, count: int) -> np.ndarray:
        return np.argsort(words(self.word(), count), kind="stable")
