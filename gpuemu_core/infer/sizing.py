"""Which of a family's numbers are sizes, how they are tied, and other values for them that it takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gpuemu_core.infer.families import Family, Outline, Sizes

# Up to these, a number that the constructor takes is part of the operation: a window, a stride, three colours.
_HYPERPARAMETER, _FIXED_CHANNELS = 16, 4
_TILE = 128
_MOST_TIED = 6  # equal numbers, of which every subset is tried
_STEPS = (1, 2, 3, 4, 8, 16, 32, 64, 128)
_FEWEST_GROUPS = 4
_NETWORK, _USES_OF_A_WEIGHT, _MOST_STEPS = 2**20, 32, 2**30


@dataclass(frozen=True)
class Limit:
    peak: int
    steps: int
    weights: int

    def excess(self, outline: Outline) -> float:
        """1 if the call is within the limit."""
        ratios = (outline.peak / self.peak, outline.steps / self.steps, outline.weights / self.weights)
        return math.prod(max(1.0, ratio) for ratio in ratios)

    def allows(self, outline: Outline | None) -> bool:
        return outline is not None and self.excess(outline) == 1


_TRIAL = Limit(2**16, 2**24, 2**22)


@dataclass(frozen=True)
class Size:
    numbers: tuple[str, ...]  # that must change together
    own: int
    in_constructor: bool
    axes: tuple[tuple[int, int], ...]  # of the inputs that it sets, each with that input's rank
    step: int  # the least by which it can change
    groups: tuple[str, ...] = ()  # numbers that must divide it

    @property
    def name(self) -> str:
        return self.numbers[0]

    @property
    def weight(self) -> float:
        """How much of it to keep, beside the others. Tiles lie along last axes, and seldom across a batch."""
        if not self.axes:
            return 2.0
        if any(axis == rank - 1 for axis, rank in self.axes):
            return 4.0
        return 0.25 if all(axis == 0 and rank > 2 for axis, rank in self.axes) else 1.0

    def at(self, sizes: Sizes, value: int) -> dict[str, int]:
        return {**sizes, **dict.fromkeys(self.numbers, value)}


class Sizing:
    """Each answer comes of asking the reference. Doubling keeps every divisor and minimum, so it shows a tie."""

    def __init__(self, family: Family, own: Outline) -> None:
        self.family, self.own = family, own
        found: dict[tuple[str, ...], Outline] = {}
        for name, value in family.sizes.items():
            if value > 1 and not any(name in numbers for numbers in found):
                found.update(itertools.islice(self._ties(name), 1))
        found = {numbers: doubled for numbers, doubled in found.items() if self._is_size(numbers, doubled)}
        others = [name for name in family.sizes if not any(name in numbers for numbers in found)]
        self.sizes = [self._size(numbers, doubled, others) for numbers, doubled in found.items()]
        self._drop_a_false_size()

    def _drop_a_false_size(self) -> None:
        every = self.sizes
        for dropped in (None, *every):
            self.sizes = [size for size in every if size is not dropped]
            if not _TRIAL.allows(self.family.outline(sizes := self.shrunk(_TRIAL))):
                if dropped is None:
                    return
            elif self.family.runs(sizes):
                return
        self.sizes = every

    def shrunk(self, limit: Limit, start: Sizes | None = None, keep: Collection[Size] = ()) -> dict[str, int]:
        """As near to the limit as the reference allows. Alignments stay, and the sizes in `keep` go last."""
        sizes = self._halved_into(limit, start, keep)
        if (
            (outline := self.family.outline(sizes))
            and outline.weights > _NETWORK
            and outline.weights > limit.weights
        ):
            # A network's weights cost the same on any input, and on one pixel its norms divide noise by noise.
            steps = max(limit.steps, min(_USES_OF_A_WEIGHT * outline.weights, _MOST_STEPS))
            return self._halved_into(
                Limit(max(limit.peak, _NETWORK // 4), steps, outline.weights * 65 // 64), start, keep
            )
        return sizes

    def _halved_into(self, limit: Limit, start: Sizes | None, keep: Collection[Size]) -> dict[str, int]:
        sizes = dict(start or self.family.sizes)
        stuck: set[Size] = set()
        while (outline := self.family.outline(sizes)) and (excess := limit.excess(outline)) > 1:
            if not (able := [size for size in self.sizes if size not in stuck]):
                break
            size = max(able, key=lambda each: (each not in keep, sizes[each.name] / each.weight))
            for smaller in self._halves(sizes, size):
                if (after := self.family.outline(smaller)) and limit.excess(after) < excess:
                    sizes = smaller
                    break
            else:
                stuck.add(size)
        return sizes

    def near(self, sizes: Sizes, size: Size, wish: int) -> dict[str, int]:
        """With the first value from `wish` up that the reference takes; unchanged if none is near."""
        divisor = math.lcm(*(sizes[name] for name in size.groups))
        steps = [size.step, divisor, *_STEPS]
        for value in dict.fromkeys([wish, wish + 1, *(-(-wish // step) * step for step in steps)]):
            if self.family.outline(changed := size.at(sizes, value)):
                return changed
        return dict(sizes)

    def ragged(self, sizes: Sizes, chosen: Collection[Size]) -> dict[str, int]:
        """Sizes that fill no tile, and that differ from each other."""
        changed = dict(sizes)
        for number, size in enumerate(chosen):
            now = sizes[size.name]
            changed = self.near(changed, size, (now + now // 16 + 2 * number * (now > 8) + 1) | 1)
        return changed

    def describe(self, sizes: Sizes, names: Sequence[str]) -> str:
        """The inputs' shapes, and the sizes that those do not show."""
        shapes = (self.family.outline(sizes) or self.own).inputs
        parts = [f"{name}=[{','.join(map(str, shape))}]" for name, shape in zip(names, shapes, strict=False)]
        return " ".join(
            [*parts, *(f"{size.name}={sizes[size.name]}" for size in self.sizes if not size.axes)]
        )

    def _ties(self, name: str) -> Iterator[tuple[tuple[str, ...], Outline]]:
        own = self.family.sizes
        equals = [other for other in own if own[other] == own[name] and other != name]
        counts = range(len(equals) + 1) if len(equals) < _MOST_TIED else (0, 1, 2, len(equals))
        for count in counts:
            for others in itertools.combinations(equals, count):
                if doubled := self.family.outline({**own, **dict.fromkeys((name, *others), 2 * own[name])}):
                    yield (name, *others), doubled

    def _is_size(self, numbers: tuple[str, ...], doubled: Outline) -> bool:
        own, value = self.own, self.family.sizes[numbers[0]]
        if doubled.inputs != own.inputs:
            return doubled.constructor == own.constructor or value > _FIXED_CHANNELS
        return value > _HYPERPARAMETER and doubled.weights > own.weights

    def _size(self, numbers: tuple[str, ...], doubled: Outline, others: list[str]) -> Size:
        own = self.family.sizes
        value = own[numbers[0]]

        def takes(more: int, **changes: int) -> bool:
            return bool(self.family.outline({**own, **dict.fromkeys(numbers, value + more), **changes}))

        divisors = [name for name in others if own[name] > 1 and own[name] % 2 == value % own[name] == 0]
        step = next(filter(takes, sorted({*_STEPS, *(own[name] for name in divisors)})), value)
        groups = [n for n in divisors if own[n] == step and takes(step // 2, **{n: step // 2})]
        axes = [
            (axis, len(shape))
            for shape, other in zip(self.own.inputs, doubled.inputs, strict=False)
            for axis, pair in enumerate(zip(shape, other, strict=False))
            if pair[0] != pair[1]
        ]
        in_constructor = doubled.constructor != self.own.constructor
        return Size(numbers, value, in_constructor, tuple(axes), step, tuple(groups))

    def _halves(self, sizes: Sizes, size: Size) -> Iterator[dict[str, int]]:
        now = sizes[size.name]
        tile = min(_TILE, 1 << max(now.bit_length() - 3, 0))
        half = now // 2 // tile * tile + now % tile
        if not 2 <= half < now:
            return
        # Fewer groups before smaller ones: a group of one is another operation.
        fewer = {n: sizes[n] // 2 for n in size.groups if sizes[n] % 2 == 0 and sizes[n] >= _FEWEST_GROUPS}
        if not fewer and any(half < 2 * sizes[name] < now + 1 for name in size.groups):
            return
        yield size.at({**sizes, **fewer}, half)
        yield self.near({**sizes, **fewer}, size, half)
