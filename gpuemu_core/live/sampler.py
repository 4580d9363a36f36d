"""Which calls are checked: a kernel's first, those that show something new, and a sample of the rest."""

from __future__ import annotations

import itertools
import math
import random
import sys
import threading
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from gpuemu_core.live.budget import BUDGET, LOST_AFTER
from gpuemu_core.live.coverage import Coverage, Novelty

# Keys that are remembered: by one kernel, by all together, and by each however many there are.
_MOST_KEYS, _MOST_KEYS_IN_ALL, _FEWEST_KEYS = 4096, 65536, 256
_DEFAULT_RATE = 0.01
_MOST_RETRIES, _MOST_RETRIED, _MOST_FIRSTS = 2, 256, 4
# Seconds beyond which a check, of a whole model say, is too dear to spend on every length.
_DEAR = 2.0
# Seconds that a check is taken to cost until one has been timed: about the least that any does.
_GUESS = 0.002
# For each novelty: the part of the budget's advance that it must leave, and the CPU seconds that one check
# of it may take. So lengths that grow by one cannot use up what a new remainder or dtype will need.
_TERMS = {
    Novelty.FORM: (0.0, math.inf),
    Novelty.ALIGNMENT: (0.05, 5.0),
    Novelty.VECTOR_TAIL: (0.15, 0.5),
    Novelty.TILE_TAIL: (0.25, 0.1),
    Novelty.WIDE_TAIL: (0.6, 0.01),
    Novelty.SIZE: (0.7, 0.005),
}
# A kernel whose turn has come lowers its demand for novelty by one step for each so many classes it lets pass.
_PATIENCE = 3
# The share of the queue that checks on the advance may fill. The rest is for those that must be made.
_ROOM = 0.5
# Optional checks are worth a busy program's time if they take so many seconds, for so many kernels: not a model's.
_CHEAP, _FEW = 0.025, 16

# A site's first call; its own wish; a class not checked before; the sample rate; the time budget.
Reason = Literal["first", "sweep", "new", "sample", "budget"]

_remembered: dict[int, int] = {}  # about how many keys each sampler holds
_numbers = itertools.count()


@dataclass(frozen=True)
class Choice:
    reason: Reason
    paid: float = 0.0  # seconds, in advance
    novelty: Novelty | None = None  # if it was chosen for that alone, and paid for from the advance
    features: dict[int, Novelty] = field(default_factory=dict)


class Sampler:
    """A wrapper skips everything here while `next(counter) < due_at` and its key is in `seen`."""

    def __init__(self, rate: float | None, time_share: float) -> None:
        self._rate, self.time_share, self._number = rate, time_share, next(_numbers)
        self.coverage = Coverage()
        self.has_promise = True  # that its first classes are checked whatever they cost
        self.is_perishable = False  # A check of it has been lost by waiting.
        self._costs: list[tuple[float, float]] = []  # of the last two checks: seconds, and those of CPU
        self._insists = False
        _remembered[self._number] = 0
        weakref.finalize(self, _remembered.pop, self._number).atexit = False
        self.reset()

    def reset(self) -> None:
        self.counter = itertools.count()
        self.seen: set[Hashable] = set()
        self.turn: float | None = None
        self._is_in_line = False
        self._lock = threading.RLock()
        self._random = random.Random()
        self._retries: dict[Hashable, int] = {}
        self._owed: set[Hashable] = set()
        self._set_aside: set[Hashable] | None = None
        self.uncounted = self._passed_over = self._chosen = self._firsts = 0
        self._is_first, self._has_verdict, self._rests_until = True, False, 0.0
        self.coverage.reset()
        self._schedule()

    @property
    def calls(self) -> int:
        return self._counted() - self.uncounted

    @property
    def cost(self) -> float:
        return self._costs[-1][0] if self._costs else _GUESS

    @property
    def _cpu_cost(self) -> float:
        """One slow check may have had something to compile, so this is the lesser of two."""
        return min((seconds for _, seconds in self._costs), default=_GUESS)

    def note_cost(self, seconds: float, cpu_seconds: float) -> None:
        self._costs = [*self._costs[-1:], (seconds, cpu_seconds)]

    def insist(self, insists: bool) -> None:
        with self._lock:
            self._insists = insists
            self._schedule()

    def uncount(self) -> None:
        """The call just counted was gpuemu's own."""
        with self._lock:
            self.uncounted += 1

    def decide(self, key: Hashable, queued: float = 0.0) -> Choice | None:
        """Whether to check the call just counted, with this share of the queue in use. Settle each choice."""
        with self._lock:
            is_unseen, is_due = key not in self.seen, self._counted() > self.due_at
            if not (is_unseen or is_due):
                return None
            if is_unseen:
                self._remember(key)
            if is_due:
                self._schedule()
            if reason := self._duty(key, is_unseen, is_due):
                return self._choose(Choice(reason, features=self._unseen(key) if reason != "sample" else {}))
            is_fresh = is_unseen and (self._set_aside is None or key not in self._set_aside)
            if is_fresh and queued < _ROOM and (choice := self._on_advance(key, queued)):
                return self._choose(choice)
            return self._in_turn(key, is_due) if self._rate is None and self.time_share else None

    def must_hurry(self, choice: Choice, queued: float) -> bool:
        """Whether putting more checks off would soon cost one. After the warm-up, an optional one may be lost."""
        if choice.novelty is None:
            return queued > _ROOM
        is_cheap = self._cpu_cost <= _CHEAP and (self.has_promise or len(_remembered) <= _FEW)
        return queued > _ROOM / 5 and is_cheap and BUDGET.is_warming_up

    def is_still_wanted(self, choice: Choice) -> bool:
        """Checks can turn out dearer than they were thought to be when this one was queued."""
        return choice.novelty is None or self._can_afford(choice.novelty, is_settled=True)

    def settle(self, choice: Choice, seconds: float, cpu_seconds: float, *, is_judged: bool) -> None:
        with self._lock:
            self._rests_until = 0.0
            if choice.reason == "budget":
                BUDGET.settle(self, choice.paid, seconds)
            elif choice.novelty is not None:
                BUDGET.repay(choice.paid, cpu_seconds)
            self._has_verdict |= is_judged
            if not is_judged:
                self.coverage.forget(choice.features)
                # A warm-up may be on zeros, or far too large, and its shape may never come again.
                self._is_first |= not self._has_verdict and self._firsts < _MOST_FIRSTS

    def again(self, key: Hashable, *, always: bool = False) -> bool:
        """The check said nothing about this class, so its next call is checked too. False once that is given up."""
        with self._lock:
            if not always:
                tries, most = self._retries.get(key, 0), _MOST_RETRIED if self.has_promise else _MOST_FIRSTS
                if tries >= _MOST_RETRIES or len(self._retries) >= most:
                    return False
                self._retries[key] = tries + 1
            if len(self._owed) < _MOST_KEYS and (self.has_promise or not self._has_verdict):
                self._owed.add(key)
                self.seen.discard(key)
            return True

    def see_again(self, key: Hashable) -> None:
        """Undoes taking a key out of `seen`, which brings its next call past the wrapper."""
        with self._lock:
            if key not in self._owed:
                self.seen.add(key)

    def _duty(self, key: Hashable, is_unseen: bool, is_due: bool) -> Reason | None:
        """Why this call is checked whatever the budget."""
        is_owed = key in self._owed
        self._owed.discard(key)
        if is_unseen and self.has_promise:
            is_dear = len(self._costs) > 1 and self._cpu_cost > _DEAR
            is_owed |= self.coverage.is_promised(key, is_dear=is_dear)
        if self._is_first and (is_unseen or self._insists):
            self.coverage.members += not self._firsts
            self._is_first, self._firsts = False, self._firsts + 1
            return "sweep" if self._insists else "first"
        if self._insists:
            return "sweep"
        if is_owed:
            return "new" if self._has_verdict or self.has_promise else "first"
        return "sample" if is_due and self._rate is not None else None

    def _on_advance(self, key: Hashable, queued: float) -> Choice | None:
        if self._rate is not None and self.has_promise:
            return None  # A sample rate takes the place of the time budget.
        if not (BUDGET.may_choose(self.time_share) and self._can_afford(Novelty.FORM)):
            return None
        features = self._unseen(key)
        novelty = min(features.values(), default=Novelty.NONE)
        if novelty is Novelty.NONE or not self._can_afford(novelty):
            return None
        if novelty > Novelty.TILE_TAIL and queued > _ROOM / 4:
            return None
        if novelty is not Novelty.FORM and self._leaves_to_others(key):
            return None
        BUDGET.borrow(paid := self._cpu_cost)
        return Choice("new", paid, novelty, features)

    def _can_afford(self, novelty: Novelty, *, is_settled: bool = False) -> bool:
        reserve, dearest = _TERMS[novelty]
        if self._cpu_cost > dearest or (self.is_perishable and novelty > Novelty.ALIGNMENT):
            return False
        return BUDGET.advance_left(self.time_share, self._cpu_cost, is_settled=is_settled) > reserve

    def _leaves_to_others(self, key: Hashable) -> bool:
        """Otherwise a model's first layer would take every new length."""
        shared = self.coverage
        # If the last class that was left is still there, the others are no longer called.
        if self._number in shared.recent and shared.left_for_others in (None, hash(key)):
            shared.left_for_others = hash(key)
            return True
        shared.left_for_others = None
        shared.recent = [self._number, *shared.recent][: shared.members - 1]
        return False

    def _in_turn(self, key: Hashable, is_due: bool) -> Choice | None:
        if (self._is_in_line and self.turn is None and not is_due) or time.monotonic() < self._rests_until:
            return None
        if self.turn is None:
            self._is_in_line = True
            BUDGET.ask(self, self.time_share)
        if self.turn is None or not BUDGET.may_begin(self.turn, self.time_share):
            return None
        features = self._unseen(key)
        has_choice = self._set_aside is not None or len(self.seen) > self._chosen
        if has_choice and min(features.values(), default=Novelty.NONE) * _PATIENCE > self._passed_over:
            if self._set_aside is None:  # Each class then comes by once more, and its repeats do not.
                self._set_aside, self.seen = self.seen, {key}
            self._passed_over += _PATIENCE if is_due else 1
            return None
        if self._set_aside is not None:
            self._set_aside |= self.seen
            self._set_aside -= self._owed
            self.seen = self._set_aside
            self._set_aside = None
        paid, self.turn, self._passed_over = self.turn, None, 0
        self._is_in_line = False
        BUDGET.begin(self)
        return self._choose(Choice("budget", paid, features=features))

    def _choose(self, choice: Choice) -> Choice:
        self.coverage.note(choice.features)
        self._chosen += bool(choice.features)
        if choice.reason == "budget" or not self._has_verdict:
            self._rests_until = time.monotonic() + LOST_AFTER  # until it is known what this one cost
        return choice

    def _unseen(self, key: Hashable) -> dict[int, Novelty]:
        started = time.thread_time()
        features = self.coverage.unseen(key, self._number)
        BUDGET.chose(time.thread_time() - started)
        return features

    def _remember(self, key: Hashable) -> None:
        held = len(self.seen)
        if held > _MOST_KEYS or (held and held % _FEWEST_KEYS == 0):
            _remembered[self._number] = held
            if held >= _MOST_KEYS or sum(_remembered.values()) > _MOST_KEYS_IN_ALL:
                self.seen.clear()
                self._chosen = _remembered[self._number] = 0
        self.seen.add(key)

    def _schedule(self) -> None:
        # Random gaps: a fixed one would fall into step with a model's layers.
        rate = _DEFAULT_RATE if self._rate is None else self._rate
        if self._insists:
            self.due_at = 0
        elif 0 < rate < 1:
            gap = int(min(math.log1p(-self._random.random()) / math.log1p(-rate), sys.maxsize))
            self.due_at = self._counted() + gap
        else:
            self.due_at = 0 if rate else sys.maxsize

    def _counted(self) -> int:
        # The only way to read an itertools.count, which alone counts across threads without a lock.
        return int(repr(self.counter)[len("count(") : -1])
