"""Which targets have gone together so far, and which never have."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.fuzz.guidance.history import History
from gpuemu_core.fuzz.guidance.targets import SIDE, Target
from gpuemu_core.fuzz.guidance.variables import IS, RANK, names_in

_MOST_GUARDS, _MOST_TARGETS, _MOST_PAIRS = 8, 64, 24
_PAIRED = 3  # cases for two sides at once
_VARIED_AT_ONCE = 3
_LEAST_DOUBT, _MOST_DOUBT = 0.2, 0.75
_OTHER_FORM = 0.25  # the chance of asking for a rank, and for a layout


class Company:
    def __init__(self, history: History, targets: Iterable[Target]) -> None:
        self._history, self._taken = history, history.taken()
        found = [(target, history.where(target.goals) & history.judged) for target in targets]
        self._met = [(target, cases) for target, cases in found if cases.any()]
        self._ranks = [f"{RANK} == {rank}" for rank in self._taken.ranks if len(self._taken.ranks) > 1]
        self._layouts = [f"{IS}{name} == 1" for name in self._taken.layouts]
        # float32 comes second, so that a target with two cases has two widths of element.
        dtypes = sorted(self._taken.dtypes[1:], key=lambda name: name != "float32")
        self._dtypes = [f"{IS}{name} == 1" for name in (*self._taken.dtypes[:1], *dtypes)]
        sides = [target.goals[0] for target, _ in found if target.wanted == SIDE]
        self._tests = list(dict.fromkeys([*sides, *self._layouts, *self._dtypes, *self._ranks]))

    def guards(self, cases: np.ndarray, rng: Rng | None = None) -> list[str]:
        """What holds in all these cases and not in every other, the rarest first. With `rng`, only some of it."""
        if cases.all() or not cases.any():
            return []
        truths = {test: self._history.where([test]) for test in self._tests}
        shares = {test: float(truth.mean()) for test, truth in truths.items() if truth[cases].all()}
        guards = sorted((test for test in shares if shares[test] < 1), key=shares.__getitem__)[:_MOST_GUARDS]
        # The more cases agree on a test, the less likely that is to be chance.
        count = int(cases.sum())
        doubts = {
            test: min(max(1.5 * shares[test] ** count, _LEAST_DOUBT / count), _MOST_DOUBT) for test in guards
        }
        return [test for test in guards if rng is None or not rng.chance(doubts[test])]

    def variety(self, cases: np.ndarray, goals: Sequence[str], rng: Rng, tries: int) -> list[str]:
        """Another dtype, and some targets that other cases have met and none of these has."""
        unmet = [each.goals for each, met in self._met if cases.any() and not (met & cases).any()]
        others = [each for each in rng.shuffled(unmet) if self._may_meet(goals, each)][:_VARIED_AT_ONCE]
        forms = [
            rng.choice(each)
            for each in (self._ranks, self._layouts)
            if tries and each and rng.chance(_OTHER_FORM)
        ]
        dtype = self._dtypes[tries % len(self._dtypes)]
        return [dtype, *(" and ".join(f"({goal})" for goal in each) for each in others), *forms]

    def pairs(self) -> list[Target]:
        """A side of a test with another, or with an edge on its line, never met together. Neighbours come first."""
        met = sorted(self._met, key=lambda each: each[0].wanted != SIDE)[:_MOST_TARGETS]
        apart = [
            (one, other)
            for (one, first), (other, second) in itertools.combinations(met, 2)
            if _is_a_pair(one, other)
            and not (first & second).any()
            and self._may_meet(one.goals, other.goals)
        ]
        apart.sort(
            key=lambda two: (two[0].is_optional + two[1].is_optional, abs(two[0].line[1] - two[1].line[1]))
        )
        return [_both(*two) for two in apart[:_MOST_PAIRS]]

    def _may_meet(self, one: Sequence[str], other: Sequence[str]) -> bool:
        return _seem_to_agree(one, other) and self._history.may_hold([*one, *other])


def _is_a_pair(one: Target, other: Target) -> bool:
    return one.wanted == SIDE and (other.wanted == SIDE or (one.line == other.line and not other.is_optional))


def _both(one: Target, other: Target) -> Target:
    goals, is_optional = (
        tuple(dict.fromkeys([*one.goals, *other.goals])),
        one.is_optional or other.is_optional,
    )
    return Target(
        one.line, goals, 1 if is_optional else _PAIRED, min(one.cases, other.cases, key=len), is_optional
    )


def _seem_to_agree(one: Sequence[str], other: Sequence[str]) -> bool:
    """Two tests of one size mostly exclude each other, unless one is of its remainder and the other is a bound."""
    for both in itertools.product(one, other):
        first, second = both
        if first != second and names_in([first]) == names_in([second]):
            is_exact = any("==" in goal and "%" not in goal and not goal.startswith("not") for goal in both)
            if is_exact or first in second or second in first or "%" not in first + second:
                return False
    return True
