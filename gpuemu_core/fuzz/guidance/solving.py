"""Changing a dealt case as little as it takes to meet some goals."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.fuzz.guidance.variables import (
    AXES,
    HAS,
    INNER,
    IS,
    ITEMSIZE,
    RANK,
    ROWS,
    holds,
    layout_of,
    names_in,
    parsed,
    variables,
)
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.scalars import scalar_choices
from gpuemu_core.inputs.shapes import affordable, is_too_big
from gpuemu_core.model.layouts import EVERYDAY
from gpuemu_core.model.op import MAX_RANK
from gpuemu_core.model.signature import LEADING, leading_names, leading_rank
from gpuemu_core.model.steps import Steering

_ATTEMPTS, _PASSES = 8, 2
_ROOMS = (1, 4, 32)  # times the usual limits on a case
_RANDOM_SIZES, _MULTIPLES = 96, 24
_TYPICAL_SIZES = (64, 256, 1024, 4096)
_NUMBER = re.compile(r"(?<![\w.])\d+\.?\d*(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Choice:
    sizes: Mapping[str, Any]
    scalars: Mapping[str, Any]
    dtype: str
    layout: str

    def variables(self) -> dict[str, Any]:
        return variables(self.sizes, self.scalars, self.dtype, self.layout)


def solved(case: Case, steering: Steering) -> Choice | None:
    """None if no case of the op that is quick to run meets the goals."""
    return _Search(case, steering).run()


class _Search:
    """Sets one thing at a time to what meets most, from the dealt case and then from random starts."""

    def __init__(self, case: Case, steering: Steering) -> None:
        self._op, self._steering, self._rng = case.op, steering, Rng(case.seed, "steering")
        dtype = case.dtype if case.dtype in steering.dtypes else self._rng.choice(steering.dtypes)
        self._start = Choice(case.sizes, case.free_scalars, dtype, layout_of(case.layouts, case.shapes))
        if leading_rank(case.sizes) not in steering.ranks:
            self._start = self._with_rank(self._start, self._rng.choice(steering.ranks))
        self._candidates = functools.cache(self._list_candidates)
        known = self._start.variables().keys()
        # A scalar that follows from other inputs cannot be set, so goals about it are left to chance.
        self._goals, self._wishes = (
            [text for text in texts if (each := parsed(text)) and each.names <= known]
            for texts in (steering.goals, steering.wishes)
        )
        # The op's own solver sees to its other constraints, by moving a size that no goal names.
        named = names_in(self._goals)
        self._goals += [
            rule.text for rule in self._op.requirements if len(rule.names) > 1 and rule.names <= named
        ]
        self._numbers = sorted(
            {float(n) for text in (*self._goals, *self._wishes) for n in _NUMBER.findall(text)}
        )

    def run(self) -> Choice | None:
        if self._steering.goals and not self._goals:
            return None
        found: list[Choice] = []
        # Cutting a case to size takes it to the edge of its goals, and their inside is wanted too.
        roomy = self._rng.choice(_ROOMS[:2]) if self._steering.is_needed else 1
        first = self._rng.below(3) // 2
        for attempt in range(_ATTEMPTS if self._steering.is_needed else _ATTEMPTS // 2 - 1):
            # Wishes may be what makes a case too large, so the later attempts do without the lesser ones.
            sized = [wish for wish in self._wishes if _sizes_in(names_in([wish]), self._start.sizes)]
            wishes = [wish for wish in self._wishes if wish not in sized[len(sized) >> attempt // 2 :]]
            choice = (
                self._scattered() if (attempt + first) % 2 else self._start if attempt < 2 else self._least()
            )
            for _ in range(_PASSES):
                choice = self._paired(
                    self._improved(choice, wishes, thorough=attempt >= _ATTEMPTS - 1), wishes
                )
                if self._meets(choice, [*self._goals, *wishes]):
                    break
            fitted = self._fitted(choice, wishes) if self._meets(choice, self._goals) else None
            if fitted is not None and is_too_big(self._op, fitted.sizes, roomy):
                fitted = self._fitted(self._cut(fitted, wishes), wishes)
            if fitted is not None:
                if not is_too_big(self._op, fitted.sizes, roomy):
                    return fitted
                found.append(fitted)
            # Two attempts that both need a large case show that it cannot be helped.
            if len(found) > 1 and attempt >= _ATTEMPTS // 2:
                break
        room = _ROOMS[-1] if self._steering.may_be_large else _ROOMS[1]
        found = [each for each in found if not is_too_big(self._op, each.sizes, room)]
        return min(found, key=lambda each: self._op.elements(each.sizes), default=None)

    def _meets(self, choice: Choice, goals: Sequence[str]) -> bool:
        values = choice.variables()
        return all(holds(goal, values) for goal in goals)

    def _score(self, choice: Choice, wishes: Sequence[str]) -> Any:
        """A goal outweighs all wishes, and a wish all later ones."""
        values = choice.variables()
        weights = [*[2.0] * len(self._goals), *(0.5**place for place in range(1, len(wishes) + 1))]
        truths = (holds(text, values) for text in (*self._goals, *wishes))
        return sum(weight * truth for weight, truth in zip(weights, truths, strict=True) if truth is not None)

    def _improved(self, choice: Choice, wishes: Sequence[str], thorough: bool) -> Choice:
        values = choice.variables()
        names = names_in(text for text in (*self._goals, *wishes) if not holds(text, values))

        def best(others: Sequence[Choice]) -> Choice:
            return max(
                [choice, *self._rng.shuffled(others)], key=lambda each: float(self._score(each, wishes))
            )

        if names & {ITEMSIZE, *(IS + dtype for dtype in self._steering.dtypes)}:
            choice = best([replace(choice, dtype=dtype) for dtype in self._steering.dtypes])
        if any(IS + name in names for name in EVERYDAY):
            choice = best([replace(choice, layout=name) for name in self._op.layouts if name in EVERYDAY])
        needed = names_in(self._goals)
        needs_rows = RANK not in needed and bool(needed & {ROWS, INNER, *AXES})
        ranks = [rank for rank in self._steering.ranks if rank or not needs_rows]
        if ranks and leading_rank(choice.sizes) not in ranks:
            choice = self._with_rank(choice, ranks[0])
        if RANK in names:
            choice = best([self._with_rank(choice, rank) for rank in ranks])
        for name in [name for name in choice.scalars if names & {name, HAS + name}]:
            allowed = scalar_choices(self._op, name, self._numbers, self._rng)
            choice = best([replace(choice, scalars={**choice.scalars, name: value}) for value in allowed])
        for name in self._rng.shuffled(_sizes_in(names, choice.sizes)):
            options = self._candidates(
                name, thorough and name in _sizes_in(names_in(self._goals), choice.sizes)
            )
            scores = np.broadcast_to(
                self._score(replace(choice, sizes={**choice.sizes, name: options}), wishes), options.shape
            )
            if len(options) and scores.max() > self._score(choice, wishes):
                size = self._picked(options[scores == scores.max()], choice.sizes[name])
                choice = replace(choice, sizes={**choice.sizes, name: size})
        return choice

    def _paired(self, choice: Choice, wishes: Sequence[str]) -> Choice:
        """Two sizes of one goal, such as a count of heads and of their groups, may have to move together."""
        for goal in self._goals:
            names = _sizes_in(names_in([goal]), choice.sizes)
            if len(names) > 1 and not self._meets(choice, [goal]):
                one, other = self._rng.shuffled(names)[:2]
                first, second = (self._thinned(self._candidates(name, False)) for name in (one, other))
                grid = replace(choice, sizes={**choice.sizes, one: first[:, None], other: second})
                scores = np.broadcast_to(self._score(grid, wishes), (len(first), len(second)))
                if scores.size and scores.max() > self._score(choice, wishes):
                    places = np.argwhere(scores == scores.max())
                    some = [places[self._rng.below(len(places))] for _ in range(_PASSES * 2)]
                    row, column = min(some, key=lambda at: first[at[0]] * second[at[1]])
                    choice = replace(
                        choice, sizes={**choice.sizes, one: int(first[row]), other: int(second[column])}
                    )
        return choice

    def _thinned(self, sizes: np.ndarray) -> np.ndarray:
        return np.take(sizes, self._rng.permutation(len(sizes))[:_RANDOM_SIZES])

    def _list_candidates(self, name: str, thorough: bool) -> np.ndarray:
        """Unless `thorough`, only small sizes, some at random, and those made of the goals' own numbers."""
        allowed = self._op.allowed_sizes(MAX_RANK)[name]
        if not thorough and len(allowed) > 4 * _RANDOM_SIZES:
            whole = np.array(
                [int(n) for n in self._numbers if 0 < n <= allowed[-1] and n.is_integer()], np.int64
            )
            multiples = (whole[:, None] * np.arange(_MULTIPLES + 1)).ravel()
            shifts = np.concatenate([[-1, 0, 1], whole[:_MULTIPLES]])
            products = (
                np.outer(whole, np.concatenate([whole - 1, whole, whole + 1])).reshape(-1, 1) + shifts[:3]
            )
            wanted = [np.arange(130), (multiples[:, None] + shifts).ravel(), products.ravel()]
            wanted += [
                np.ldexp(
                    1 + self._rng.uniform((_RANDOM_SIZES,)), np.arange(_RANDOM_SIZES, dtype=np.int32) % 12 + 5
                )
            ]
            places = np.searchsorted(allowed, np.concatenate(wanted).astype(np.int64))
            allowed = allowed[np.unique(np.minimum(places, len(allowed) - 1))]
        for rule in self._op.requirements:
            if rule.names == {name}:
                allowed = allowed[np.asarray(rule({name: allowed}), bool)]
        return allowed

    def _picked(self, sizes: np.ndarray, dealt: int) -> int:
        """The nearest to the dealt size, which is often an edge, or any that is not much larger than it has to be."""
        if self._rng.chance(0.3):
            return int(sizes[np.argmin(np.abs(sizes - dealt))])
        modest = sizes[sizes <= max(2 * sizes[0], self._rng.choice(_TYPICAL_SIZES))]
        return int(modest[self._rng.below(len(modest))])

    def _cut(self, choice: Choice, wishes: Sequence[str]) -> Choice:
        """The largest sizes give way first, to the least that meets as much."""
        for name in sorted(choice.sizes, key=lambda name: -choice.sizes[name]):
            if not is_too_big(self._op, choice.sizes):
                break
            options = self._candidates(name, False)
            scores = self._score(replace(choice, sizes={**choice.sizes, name: options}), wishes)
            as_good = options[np.broadcast_to(scores >= self._score(choice, wishes), options.shape)]
            if len(smaller := as_good[(as_good < choice.sizes[name]) & (as_good > 0)]):
                least = smaller[min(len(smaller) - 1, int(smaller[0] == 1))]
                choice = replace(choice, sizes={**choice.sizes, name: int(least)})
        return choice

    def _least(self) -> Choice:
        """From here, a size grows only as far as a goal needs."""
        names = _sizes_in(names_in(self._goals), self._start.sizes)
        least = {name: self._op.smallest.get(name, 1) for name in names}
        return replace(self._start, sizes={**self._start.sizes, **least})

    def _scattered(self) -> Choice:
        """A product may need several of its factors to change at once."""
        sizes = dict(self._start.sizes)
        allowed = self._op.allowed_sizes(leading_rank(sizes))
        names = _sizes_in(names_in(self._goals), sizes)
        for name in names[: len(names) - max(0, leading_rank(sizes) - 1)]:
            if len(allowed[name]) <= _RANDOM_SIZES:
                sizes[name] = int(allowed[name][min(self._rng.below(len(allowed[name])) for _ in range(2))])
                continue
            wish = 2 ** self._rng.below(10) * self._rng.choice((1, 1, 3)) + self._rng.choice((0, 0, 1))
            sizes[name] = int(
                allowed[name][min(np.searchsorted(allowed[name], wish), len(allowed[name]) - 1)]
            )
        return replace(self._start, sizes=sizes)

    def _with_rank(self, choice: Choice, rank: int) -> Choice:
        leading = [size for name, size in choice.sizes.items() if name.startswith(LEADING)]
        sizes = ([self._rng.choice((2, 3))] * rank + leading)[len(leading) :] if rank else []
        named = {name: size for name, size in choice.sizes.items() if not name.startswith(LEADING)}
        return replace(choice, sizes={**dict(zip(leading_names(rank), sizes, strict=True)), **named})

    def _fitted(self, choice: Choice, wishes: Sequence[str]) -> Choice | None:
        """With the op's constraints met and the other axes cut, and failing that the wished ones too."""
        allowed = self._op.allowed_sizes(leading_rank(choice.sizes))
        met = [*self._goals, *(wish for wish in wishes if self._meets(choice, [wish]))]
        held = _sizes_in(names_in(met), choice.sizes)
        needed = _sizes_in(names_in(self._goals), choice.sizes)
        order = sorted(allowed, key=lambda name: (name not in needed, name not in held))
        found = []
        for pinned in dict.fromkeys([tuple(held), tuple(needed), *itertools.combinations(needed, 1)]):
            narrowed = {**allowed, **{name: np.array([choice.sizes[name]]) for name in pinned}}
            wanted = {name: choice.sizes[name] for name in order}
            other = replace(choice, sizes=affordable(self._op, narrowed, wanted, None, {}, self._rng))
            if self._meets(other, self._goals):
                if not is_too_big(self._op, other.sizes, _ROOMS[1]):
                    return other
                found.append(other)
        return min(found, key=lambda each: math.prod(each.sizes.values()), default=None)


def _sizes_in(names: set[str], sizes: Mapping[str, Any]) -> list[str]:
    """Named axes first."""
    leading = leading_names(leading_rank(sizes))
    mentioned = [
        name
        for at, name in enumerate(leading)
        if names & {ROWS, AXES[at]} or (INNER in names and name == leading[-1])
    ]
    return [*(name for name in sizes if name in names), *reversed(mentioned)]
