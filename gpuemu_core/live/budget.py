"""The time that checks may take. One budget covers the process, however many kernels it watches."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from typing import Protocol

# Seconds of samples that an idle process can save up.
_BURST = 0.1
# A sample that takes longer is saved up for beforehand, apart, so that cheap ones need not wait for it.
_SLOW = 0.25
# While a process warms up, checks that can wait get this share of its time as well.
_WARM_UP, _WARM_UP_SHARE = 60.0, 0.03
# New classes may borrow what the budget earns in this many seconds, once: 8 seconds by default. Slow checks have
# an advance of their own, and one of them counts as a second at most, so that there are a few.
_ADVANCE, _MOST_BORROWED = 1600.0, 1.0
# Samples that may be under way at once, and the seconds after which one that never came back is given up.
_MOST_UNSETTLED, LOST_AFTER = 2, 300.0


class Payer(Protocol):
    turn: float | None  # the seconds that have been paid for its next sample

    @property
    def cost(self) -> float: ...


@dataclass
class _Account:
    credit: float
    cap: float
    waiting: dict[Payer, None] = field(default_factory=dict)  # in the order of their turns
    promised: float = 0.0  # of its advance, to checks in the queue
    borrowed: float = 0.0


class TimeBudget:
    """A share of the time that passes is earned, and split evenly among the uses that have need of it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._updated = time.monotonic()
        self._begun: dict[Payer, float] = {}
        self._warm_at: float | None = None
        self._quick, self._slow = _Account(_BURST, _BURST), _Account(0.0, 0.0)
        # A short script is over before these first credits are.
        self._backlog, self._choosing = _Account(0.5, _BURST), _Account(1.0, _BURST)

    def ask(self, payer: Payer, share: float) -> None:
        """Join the line for a sample. Its turn is paid for when it is given, and keeps until it is used."""
        with self._lock:
            if payer not in self._quick.waiting and payer not in self._slow.waiting:
                self._account_for(payer.cost).waiting[payer] = None
            self._slow.cap = next((first.cost for first in self._slow.waiting), 0.0)
            self._earn(share)
            for account in (self._quick, self._slow):
                while account.waiting:
                    first = next(iter(account.waiting))
                    if account.credit < (first.cost if account is self._slow else 0):
                        break
                    del account.waiting[first]
                    first.turn = first.cost
                    self._account_for(first.turn).credit -= first.turn

    def may_begin(self, paid: float, share: float) -> bool:
        """Turns that were paid for too cheaply must not all be used before that has shown."""
        with self._lock:
            self._earn(share)
            unsettled = sum(self._updated < begun + LOST_AFTER for begun in self._begun.values())
            return unsettled < _MOST_UNSETTLED and self._account_for(paid).credit >= -_SLOW

    def begin(self, payer: Payer) -> None:
        with self._lock:
            self._begun[payer] = time.monotonic()

    def settle(self, payer: Payer, paid: float, spent: float) -> None:
        with self._lock:
            self._begun.pop(payer, None)
            self._account_for(paid).credit += paid - spent

    def may_choose(self, share: float) -> bool:
        """Telling whether a class is new takes time too."""
        if self._choosing.credit <= 0 and time.monotonic() > self._updated + _BURST:
            with self._lock:
                self._earn(share)
        return self._choosing.credit > 0

    def chose(self, seconds: float) -> None:
        with self._lock:
            self._warm_at = self._warm_at or time.monotonic() + _WARM_UP  # from the process's first check
            self._choosing.credit -= seconds

    def may_catch_up(self, share: float, estimate: float) -> bool:
        """Whether a check that was put off may now take time from a busy program."""
        with self._lock:
            self._backlog.cap = max(_BURST, estimate)
            self._earn(share)
            return self._backlog.credit >= (estimate if estimate > _SLOW else 0)

    def caught_up(self, seconds: float) -> None:
        with self._lock:
            self._backlog.credit -= seconds

    @property
    def is_warming_up(self) -> bool:
        return self._warm_at is None or time.monotonic() < self._warm_at

    def advance_left(self, share: float, cost: float, *, is_settled: bool = False) -> float:
        """From 1 to 0, for checks of this cost. Unless `is_settled`, those in the queue count at their estimates."""
        account = self._account_for(cost)
        used = account.borrowed + (0.0 if is_settled else account.promised)
        return max(0.0, 1 - used / (share * _ADVANCE)) if share else 0.0

    def borrow(self, estimate: float) -> None:
        with self._lock:
            self._account_for(estimate).promised += min(estimate, _MOST_BORROWED)

    def repay(self, estimate: float, spent: float) -> None:
        with self._lock:
            self._account_for(estimate).promised -= min(estimate, _MOST_BORROWED)
            self._account_for(spent).borrowed += min(spent, _MOST_BORROWED)

    def _account_for(self, seconds: float) -> _Account:
        return self._slow if seconds > _SLOW else self._quick

    def _earn(self, share: float) -> None:
        then, self._updated = self._updated, time.monotonic()
        backlog = self._backlog
        if self._warm_at is not None and then < self._warm_at and backlog.credit < backlog.cap:
            extra = _WARM_UP_SHARE * (min(self._updated, self._warm_at) - then)
            backlog.credit = min(backlog.cap, backlog.credit + extra)
        income = share * (self._updated - then)
        needy = [
            each for each in (self._quick, self._slow, backlog, self._choosing) if each.credit < each.cap
        ]
        needy.sort(key=lambda each: each.cap - each.credit)
        for at, account in enumerate(needy):
            part = min(income / (len(needy) - at), account.cap - account.credit)
            account.credit += part
            income -= part


BUDGET = TimeBudget()
