"""Deciding where the next case should go: to what is wanted most, and has been tried least."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.fuzz.guidance.company import Company
from gpuemu_core.fuzz.guidance.history import History, Outcome
from gpuemu_core.fuzz.guidance.targets import Target, size_targets
from gpuemu_core.fuzz.guidance.values import ValueTarget, value_targets
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.seeds import parse_seed, parse_strategy
from gpuemu_core.model.steps import Steering

UNSTEERABLE = "unsteerable"  # in a verdict's details: no case of the op meets the goals
_REVIEW_EVERY = 8  # results
_CAMPAIGN = 100  # What dealt cases reach often enough in so many needs no help.
# How many judged cases should reach a rare piece of code, and a rare trip count, mask or specialisation.
_NEW_CODE, _NEW_OUTCOME = 10, 3
_REFUSALS = 2
# The chances that a case like an earlier one drops its goals, keeps a size or its values, and gets tested values.
_DROPS_GOALS, _KEEPS, _WITH_VALUES = 0.15, 0.3, 0.4
_LARGE, _CASES_PER_LARGE = 2**19, 12
_OPTIONAL_LAG = 4


@dataclass(frozen=True)
class _Wanted:
    keys: tuple[Hashable, ...]  # The first counts its tries. The last says whether it can be had at all.
    wanted: int
    hits: int
    is_optional: bool
    steer: Callable[[Rng, int], Steering]  # given how often it has been tried


class Guide:
    _company: Company  # as of the last review

    def __init__(self, header: Header) -> None:
        self._key = parse_seed(header.options["seed"])
        shapes, values = parse_strategy(header.options["strategy"])
        self._steers_sizes, self._steers_values = shapes != "regular", values == "adversarial"
        self._history, self._reviewed = History(), 0
        self._wanted: list[_Wanted] = []
        self._values: list[ValueTarget] = []
        self._tries: Counter[Hashable] = Counter()
        self._refusals: Counter[Hashable] = Counter()
        self._answered: set[Hashable] = set()  # that have had a case which the kernel took
        self._awaited: dict[int, tuple[Hashable, ...]] = {}
        self._seen = self._large = 0

    @property
    def wanted(self) -> int:
        """How many more cases it would like, at most."""
        return sum(
            max(0, each.wanted - self._tries[each.keys[0]]) for each in self._wanted if not each.is_optional
        )

    def learn(self, number: int, steering: Steering | None, case: CaseResult) -> None:
        keys = self._awaited.pop(number, ())
        if UNSTEERABLE in case.verdict.details:
            # The search for sizes may have been unlucky, which that for an input or a scalar cannot be.
            self._refusals.update(
                keys if steering and steering.goals and steering.is_needed else keys * _REFUSALS
            )
            return
        self._history.add(case, steering)
        self._seen += 1
        if case.status == "rejected":
            self._refusals.update(keys)
        else:
            self._answered.update(keys)
            self._large += steering is not None and sum(map(np.prod, case.shapes.values())) > _LARGE

    def steer(self, number: int, *, or_optional: bool, afresh: bool = False) -> Steering | None:
        """None if nothing is wanted now. `afresh` takes in the latest results, however few."""
        if len(self._history.rows) >= self._reviewed + (1 if afresh else _REVIEW_EVERY):
            self._review()
        awaited = {key for keys in self._awaited.values() for key in keys}

        def is_open(each: _Wanted) -> bool:
            key = each.keys[-1]
            is_doubtful = key not in self._answered and (key in awaited or self._refusals[key] >= _REFUSALS)
            return (
                self._tries[each.keys[0]] < each.wanted
                and not is_doubtful
                and (or_optional or not each.is_optional)
            )

        def urgency(each: _Wanted) -> float:
            return max(self._tries[each.keys[0]], each.hits) / each.wanted + _OPTIONAL_LAG * each.is_optional

        chosen = min(filter(is_open, self._wanted), key=urgency, default=None)
        if chosen is None:
            return None
        rng = Rng(self._key, "steer", number)
        steering = chosen.steer(rng, self._tries[chosen.keys[0]])
        if self._tries[chosen.keys[0]] and not _changes_values(steering):
            steering = self._with_any_values(steering, rng)
        self._tries.update(chosen.keys)
        self._awaited[number] = chosen.keys
        has_room = self._large * _CASES_PER_LARGE <= max(self._seen, _CAMPAIGN)
        taken, accepting = self._history.taken(), self._company.guards(~self._history.refused)
        return replace(
            steering,
            wishes=tuple(dict.fromkeys([*accepting, *steering.wishes])),
            dtypes=taken.dtypes,
            ranks=taken.ranks,
            is_needed=not chosen.is_optional,
            may_be_large=has_room and not chosen.is_optional,
        )

    def _review(self) -> None:
        history = self._history
        history.tabulate()
        self._reviewed = len(history.rows)
        targets: dict[frozenset[str], Target] = {}
        for target in size_targets(history) if self._steers_sizes else ():
            same = [targets.get(key := frozenset(target.goals), target), target]
            targets[key] = min(same, key=lambda each: (each.is_optional, -each.wanted))
        self._company = Company(history, targets.values())
        self._wanted = list(self._rare_outcomes()) if self._steers_sizes else []
        for target in (*targets.values(), *self._company.pairs()):
            met = history.where(target.goals) & history.among(target.cases)
            if self._is_rare(met, target.wanted) and (met.any() or history.may_hold(target.goals)):
                keys, hits = (frozenset(target.goals),), int((met & history.judged).sum())
                steer = partial(self._towards, target, met)
                self._wanted.append(_Wanted(keys, target.wanted, hits, target.is_optional, steer))
        self._values = list(value_targets(history)) if self._steers_values else []
        for each in self._values:
            steer = partial(self._with_values, each)
            wanted = _Wanted((each.steering, each.need), 1, 0, each.is_optional, steer)
            # The optional ones are few, and must not wait behind every optional size.
            self._wanted.insert(0 if each.is_optional else len(self._wanted), wanted)

    def _is_rare(self, cases: np.ndarray, wanted: int) -> bool:
        history = self._history
        hits = cases & history.judged
        to_come = max(0, _CAMPAIGN - len(hits)) * (hits & history.dealt).sum() / max(1, history.dealt.sum())
        return bool(hits.sum() + to_come < wanted)

    def _rare_outcomes(self) -> Iterator[_Wanted]:
        """Outcomes that the same cases reached lie on one path, and are pursued as one."""
        history = self._history
        paths: dict[tuple[int, ...], list[Outcome]] = {}
        for outcome, cases in history.outcomes.items():
            if len(cases) < 4 * _NEW_CODE and not history.refused[cases].all():
                paths.setdefault(tuple(at for at in cases if not history.refused[at]), []).append(outcome)
        for path, outcomes in paths.items():
            code = [(site, what) for site, what in outcomes if what is None or site.kind == "branch"]
            was_steered = history.rows[path[0]].steering is not None
            if not (code or was_steered or any(site.kind != "variant" for site, _ in outcomes)):
                continue
            keys, wanted, reached = (
                tuple(code or outcomes),
                _NEW_CODE if code else _NEW_OUTCOME,
                history.among(path),
            )
            if self._is_rare(reached, wanted):
                self._answered.update(keys)
                steer = partial(self._like, keys[0], reached)
                yield _Wanted(keys, wanted, int((reached & history.judged).sum()), not code, steer)

    def _towards(self, target: Target, met: np.ndarray, rng: Rng, tries: int) -> Steering:
        guards = self._company.guards(self._history.among(target.cases), rng if tries else None)
        return Steering(
            target.reason, target.goals, (*guards, *self._company.variety(met, target.goals, rng, tries))
        )

    def _with_values(self, target: ValueTarget, rng: Rng, tries: int) -> Steering:
        guards = self._company.guards(self._history.among(target.cases)) if target.cases else []
        return replace(target.steering, wishes=(*guards, *target.steering.wishes))

    def _with_any_values(self, steering: Steering, rng: Rng) -> Steering:
        """Values that the code tests may matter only on a rare path."""
        able = [
            each.steering for each in self._values if each.need in self._answered and not each.is_optional
        ]
        if not able or not rng.chance(_WITH_VALUES):
            return steering
        return replace(rng.choice(able), reason=steering.reason, goals=steering.goals, wishes=steering.wishes)

    def _like(self, outcome: Outcome, reached: np.ndarray, rng: Rng, tries: int) -> Steering:
        """Keeps some of what a case that reached it had. What proves not to matter is kept no more."""
        parent = self._history.rows[rng.choice(np.flatnonzero(reached).tolist())]
        before = parent.steering or Steering("")
        if not self._history.where(before.goals)[reached].all() or rng.chance(_DROPS_GOALS):
            before = replace(before, goals=())
        guards = self._company.guards(reached, rng)
        sizes = [f"{name} == {parent.variables[name]}" for name in self._history.dims if rng.chance(_KEEPS)]
        needs_values = _changes_values(before) or rng.chance(_KEEPS)
        return replace(
            before,
            reason=f"{PurePath(outcome[0].file).name}:{outcome[0].line}",
            wishes=(*guards, *self._company.variety(reached, before.goals, rng, tries), *sizes),
            family=parent.family if needs_values and self._steers_values else None,
        )


def _changes_values(steering: Steering) -> bool:
    return bool(steering.planted or steering.spread or steering.position or steering.scaled_to)
