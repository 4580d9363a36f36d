"""Which cases a campaign runs, and in what order. It follows from the seed and the results alone."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from gpuemu_core.fuzz.accepted_cases import accepted_seeds
from gpuemu_core.fuzz.dealer import FIRST_VARIED
from gpuemu_core.fuzz.guidance.guide import Guide
from gpuemu_core.fuzz.ranks import RankDeck
from gpuemu_core.inputs.long_sums import FIRST_LONG_SUM
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.coverage import Coverage
from gpuemu_core.model.seeds import MAX_CONFIGS, deals_everything, is_blind
from gpuemu_core.model.signature import leading_rank
from gpuemu_core.model.steps import RecordedCase, Steering, Step
from gpuemu_core.model.unreached import has_gaps
from gpuemu_core.run.dealing import PLAIN_CASES, may_be_longest
from gpuemu_core.run.gaps import FIRST_GAP, gap_numbers

_FIRST_RECORDED = 2**20  # past any number that can be asked for
# How often a config is offered again after the cases that drew it were rejected or inconclusive.
_CONFIG_RETRIES = 6
_CASES_PER_LONG_SUM = 4
# While cases are steered, few are settled ahead, so that each result soon bears on the next.
_AHEAD_WHILE_STEERING, _MOST_AHEAD = 8, 64
_FIRST_STEERED, _ALWAYS_COVERED, _STEERED_CLOSELY = 20, 32, 400
_STEERINGS_PER_PLACE = 3  # that are refused, before the dealt case runs as it is
_FEWEST_FOR_MORE = 50  # iterations, for steered cases to be added to them
# So many failures show the fault well enough: of dealt cases, and of all.
_ENOUGH_DEALT, _ENOUGH_FAILURES = 3, 12


class Schedule:
    """Iterate over it, and `record` each step's result before asking for the next.

    `ahead` holds the steps that follow, which are already settled: other processes may start on them.
    """

    def __init__(self, header: Header) -> None:
        self._header = header
        self._asked, self._dealt = int(header.options["iterations"]), 0
        self._strategy = header.options["strategy"]
        self.ahead: deque[Step] = deque()
        self.done: dict[int, CaseResult] = {}
        self.coverage = Coverage()
        self._guide = None if is_blind(self._strategy) else Guide(header)
        self._ranks = RankDeck(header)
        self._refused_at: dict[int, int] = {}  # the rank at which a dealt case was, by its number
        self._axes = 0  # of the first input, besides the leading ones
        self._counts: Counter[str] = Counter()
        self._mixes_up_shapes = False
        self._has_gaps = True  # Once all the code has been reached, dealt cases are spared the recording.
        self._named_sizes: dict[str, tuple[int, ...]] = {}

    @property
    def header(self) -> Header:
        refused = {*self._header.refused_ranks, *(self._axes + rank for rank in self._ranks.refused)}
        return replace(self._header, refused_ranks=tuple(sorted(refused)))

    @property
    def to_add(self) -> int:
        """Roughly how many cases would follow if dealing ended now."""
        if self._counts["fail"]:
            return 0
        long_sums = self._dealt // _CASES_PER_LONG_SUM * bool(self._counts["narrow_sums"])
        taken = len(self.done) - self._counts["rejected"]
        accepted = self._dealt // 2 - taken if 4 * taken < self._dealt else 0
        return long_sums + accepted + min(self._dealt, self._guide.wanted if self._guide else 0)

    def cut(self) -> int:
        """Goes on as a campaign of the fewest iterations that is still possible would, and returns that number."""
        self._asked = min(self._asked, self._dealt + 2)
        self._header = replace(self._header, options={**self._header.options, "iterations": self._asked})
        return self._asked

    def __iter__(self) -> Iterator[Step]:
        while self._dealt < self._asked - 1:
            self.ahead.append(self._varied(self._dealt))
            self._dealt += 1
            closely = self._is_steering and self._dealt < _STEERED_CLOSELY
            yield from self._until(
                min(self._dealt // 2 + 1, _AHEAD_WHILE_STEERING if closely else _MOST_AHEAD)
            )
        recorded = msgspec.convert(self._header.recorded, list[RecordedCase])
        self.ahead += [
            replace(self._step(at), recorded=case) for at, case in enumerate(recorded, _FIRST_RECORDED)
        ]
        # The last may give way to the first call, so it has to know of every failure.
        yield from self._until(0)
        self._dealt += 1
        yield replace(self._step(self._asked - 1), is_last=True)
        yield from self._more_steered()
        yield from map(self._step, self._configs())
        yield from self._long_sums()
        header, done = self._header, self.done
        yield from map(self._step, itertools.chain(accepted_seeds(header, done), gap_numbers(header, done)))

    def record(self, step: Step, case: CaseResult) -> bool:
        """Whether the case counts. One that the kernel refused does not, if it was added or varied."""
        self._mixes_up_shapes |= case.kind in ("crash", "shape")
        if named := case.verdict.details.get("named_sizes"):
            known = self._named_sizes.get(case.dtype, ())
            self._named_sizes[case.dtype] = tuple(dict.fromkeys([*known, *named]))
        if case.coverage is not None:
            self.coverage = Coverage.merged([self.coverage, case.coverage])
            self._counts["covered"] += 1
            if self._counts["covered"] >= _ALWAYS_COVERED and (
                not self._has_gaps or self._counts["covered"] % _AHEAD_WHILE_STEERING == 0
            ):
                self._has_gaps = has_gaps(self.coverage)
        if self._guide is not None and self._is_steering and step.records_coverage:
            self._guide.learn(step.number, step.steering, case)
        if step.number >= FIRST_GAP and case.status == "rejected":
            self._try_again(step)
            return False
        refused_at = self._refused_at.pop(step.number % FIRST_VARIED, None)
        if case.status != "rejected":
            self._ranks.note_taken(case)
            self._axes = len(next(iter(case.shapes.values()), ())) - leading_rank(case.sizes)
            if refused_at is not None:
                self._ranks.note_refused(refused_at)
        self._counts[case.status] += 1
        self._counts["dealt and failed"] += case.status == "fail" and step.steering is None
        self._counts["narrow_sums"] += "narrow_sums" in case.verdict.details
        self.done[step.number] = replace(case, coverage=None)
        return True

    @property
    def _is_steering(self) -> bool:
        is_shown = (
            self._counts["dealt and failed"] >= _ENOUGH_DEALT or self._counts["fail"] >= _ENOUGH_FAILURES
        )
        return self._guide is not None and not is_shown and not self._mixes_up_shapes

    def _until(self, left: int) -> Iterator[Step]:
        while len(self.ahead) > left:
            yield self.ahead.popleft()

    def _step(self, number: int, steering: Steering | None = None, rank: int | None = None) -> Step:
        return Step(
            number,
            steering=steering,
            rank=rank,
            records_coverage=self._has_gaps or steering is not None or rank is not None,
            has_failed=bool(self._counts["fail"]),
            mixes_up_shapes=self._mixes_up_shapes,
            named_sizes=dict(self._named_sizes),
        )

    def _varied(self, place: int, attempt: int = 1) -> Step:
        """The case that is dealt to this place: steered if something is wanted, or else perhaps at another rank."""
        if place < PLAIN_CASES or may_be_longest(place) or attempt > _STEERINGS_PER_PLACE:
            return self._step(place)
        number = attempt * FIRST_VARIED + place
        rank = self._ranks.deal(place) if attempt == 1 else None
        steering = None
        if self._guide is not None and self._is_steering and place >= _FIRST_STEERED and rank is None:
            steering = self._guide.steer(number, or_optional=place % 2 == 0)
        return self._step(place) if steering is None and rank is None else self._step(number, steering, rank)

    def _try_again(self, step: Step) -> None:
        attempt, place = divmod(step.number, FIRST_VARIED)
        if (step.steering or step.rank is not None) and place < self._asked:
            if step.rank is not None:
                self._refused_at[place] = step.rank
            self.ahead.append(self._varied(place, attempt + 1) if step.steering else self._step(place))

    def _more_steered(self) -> Iterator[Step]:
        """While something is still wanted and nothing has failed, up to as many again as were asked for."""
        limit = len(self.done) + self._asked * (self._asked >= _FEWEST_FOR_MORE)
        for place in range(self._asked, _STEERINGS_PER_PLACE * self._asked):
            if self._guide is None or self._counts["fail"] or len(self.done) + len(self.ahead) >= limit:
                break
            if may_be_longest(place):
                continue
            number = FIRST_VARIED + place
            while (steering := self._guide.steer(number, or_optional=False, afresh=not self.ahead)) is None:
                if not self.ahead:
                    return
                yield self.ahead.popleft()
            self.ahead.append(self._step(number, steering))
            yield from self._until(_AHEAD_WHILE_STEERING)
        yield from self._until(0)

    def _configs(self) -> Iterator[int]:
        """One more case for each autotune config that none has judged."""
        totals = {total for case in self.done.values() for _, total in case.configs.values() if total > 1}
        for more in range(_CONFIG_RETRIES * min(max(totals, default=0), MAX_CONFIGS)):
            number = self._asked + more
            judged = [at % MAX_CONFIGS for at, case in self.done.items() if case.is_judged and case.configs]
            if any(number % MAX_CONFIGS % total not in {at % total for at in judged} for total in totals):
                yield number

    def _long_sums(self) -> Iterator[Step]:
        """For a kernel that sums in half precision and has not failed."""
        if self._counts["narrow_sums"] and deals_everything(self._strategy):
            for number in range(self._asked // _CASES_PER_LONG_SUM):
                if self._counts["fail"]:
                    break
                self.ahead.append(self._step(FIRST_LONG_SUM + number))
                yield from self._until(min(number, _AHEAD_WHILE_STEERING))
            yield from self._until(0)
