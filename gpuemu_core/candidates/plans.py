"""The cases that a candidate is put through."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpuemu_core.base.rng import derive
from gpuemu_core.infer.families import Sizes
from gpuemu_core.infer.sizing import Limit, Sizing
from gpuemu_core.model.values import ADVERSARIAL

OWN = "own"
# Most cases take milliseconds, one for each size a few tenths of a second, and the one that settles a doubt some.
TINY = Limit(2**13, 2**20, 2**15)
QUICK = Limit(2**16, 2**24, 2**18)
AMPLE = Limit(2**20, 2**27, 2**21)
UTMOST = Limit(2**24, 2**32, 2**26 + 2**20)
_SLIM = Limit(2**18, 2**25, 2**20)
_ACROSS_TILES = ("gaussian", "rising", "large_mean", "constant")
_LAYOUTS = ("transposed", "sliced", "padded")
# A tail's padding shows among values that are all on one side of it.
_VALUES_FOR_SIZES = ("gaussian", "negative", "positive")


@dataclass(frozen=True)
class Step:
    """All that it takes to make a case again. What is left out is the problem's own."""

    sizes: Mapping[str, int]
    seed: int
    varies: str | None = None  # which of the rest it is there to try
    values: str = OWN
    weights: str = OWN
    training: bool | None = None
    layout: str = "contiguous"
    history: str = "single"
    config: int = 0
    kept: int | None = None  # rows at each end of the batch, if only a sample is run
    dropout: bool = False  # True leaves the candidate's on


class Plan:
    def __init__(self, sizing: Sizing, seed: int) -> None:
        self._sizing, self._seed, self.own = sizing, seed, dict(sizing.family.sizes)

    def step(self, sizes: Sizes, *labels: str | int) -> Step:
        return Step(sizes, derive(self._seed, "judge", *labels))

    @functools.cached_property
    def quick(self) -> dict[str, int]:
        return self.own if _SLIM.allows(self._sizing.own) else self._sizing.shrunk(QUICK)

    @functools.cached_property
    def tiny(self) -> dict[str, int]:
        return self.quick if self._is_network else self._sizing.shrunk(TINY, self.quick)

    @property
    def _is_network(self) -> bool:
        """Then each case takes a second, however small its inputs are."""
        return not AMPLE.allows(self._sizing.family.outline(self.quick))

    def starts(self) -> Iterator[dict[str, int]]:
        """Sizes at which to do most of the judging, each for a candidate that refuses those before."""
        sizing, every, seen = self._sizing, self._sizing.sizes, [self.quick]
        yield self.quick
        kept = [
            (_SLIM, [size for size in every if size.in_constructor]),
            *((_SLIM, [size]) for size in sorted(every, key=lambda each: -each.weight)),
            (AMPLE, [size for size in every if size.weight > 1 or size.in_constructor]),
        ]
        for sizes in (sizing.shrunk(limit, keep=keep) for limit, keep in kept):
            if sizes not in seen and AMPLE.allows(sizing.family.outline(sizes)):
                seen.append(sizes)
                yield sizes

    def other_values(
        self, sizes: Sizes, small: Sizes, *, has_weights: bool, other_mode: bool | None
    ) -> Iterator[Step]:
        """One thing at a time, so that a failure names its cause. What needs no second tile is tried when `small`."""

        def step(varies: str, *labels: str | int) -> Step:
            is_tiled = varies == "values" and labels[0] in _ACROSS_TILES
            return replace(self.step(sizes if is_tiled else small, varies, *labels), varies=varies)

        yield replace(step("history"), history="primed")
        families = sorted(ADVERSARIAL, key=lambda family: family not in _ACROSS_TILES)
        yield from (replace(step("values", family), values=family) for family in families)
        for values in (OWN, "gaussian", "uniform", "small") if has_weights else ():
            yield replace(step("weights", values), values=values, weights="varied")
        for weights in (OWN, "varied")[: 1 + has_weights] if other_mode is not None else ():
            yield replace(step("mode", weights), values="gaussian", weights=weights, training=other_mode)

    def other_scalars(self, sizes: Sizes) -> Step:
        return replace(self.step(sizes, "scalars"), varies="scalars", values="gaussian")

    def other_layouts(self, sizes: Sizes) -> list[Step]:
        return [replace(self.step(sizes, layout), varies="layout", layout=layout) for layout in _LAYOUTS]

    def other_sizes(self, start: Sizes, *, has_weights: bool) -> Iterator[Step]:
        seen, usual = [dict(start)], self._sizing.family.outline(self.quick) or self._sizing.own
        limit = Limit(AMPLE.peak, max(AMPLE.steps, 2 * usual.steps), max(AMPLE.weights, 2 * usual.weights))
        for sizes in self._other_sizes(start):
            if sizes not in seen and limit.allows(self._sizing.family.outline(sizes)):
                seen.append(sizes)
                values = _VALUES_FOR_SIZES[len(seen) % len(_VALUES_FOR_SIZES)]
                weights = "varied" if has_weights else OWN
                step = self.step(sizes, "sizes", len(seen))
                yield replace(step, varies="sizes", values=values, weights=weights, config=len(seen))

    def _other_sizes(self, start: Sizes) -> Iterator[dict[str, int]]:
        sizing, every = self._sizing, self._sizing.sizes
        free = [size for size in every if not size.in_constructor and size.axes]
        yield sizing.ragged(start, free)
        yield sizing.ragged(self.quick, every)
        if self._is_network:
            return
        # Each size in turn at its true value, or past it, where a kernel's one block may not reach.
        for size in every:
            yield sizing.shrunk(_SLIM if size.own <= _SLIM.peak // 4 else AMPLE, keep=[size])
        for size in every:
            if size.own <= QUICK.peak:
                yield sizing.shrunk(_SLIM, sizing.near(self.quick, size, 2 * size.own + 1), keep=[size])
        yield self.tiny
        yield sizing.ragged(self.tiny, every)
        for size in free[:1]:
            yield sizing.near(self.tiny, size, 1)
