"""Which calls are checked: each new class, then a sample within a time budget."""

from __future__ import annotations

import itertools
import math
import random
import sys
import threading
import time
from collections.abc import Callable, Hashable
from typing import Literal

from gpuemu_core.live.keys import bucketed, skeleton

# Ever coarser views of a call, and how many new ones of each are checked whatever they cost.
_TIERS: tuple[tuple[Callable[[Hashable], Hashable], int], ...] = (
    (lambda key: key, 64),
    (bucketed, 192),
    (skeleton, 64),
)
_MOST_KEYS = 4096
_DEFAULT_RATE = 0.01
_MOST_RETRIES = 2
_MOST_IN_FLIGHT = 8
# Seconds of checking that an idle process can save up.
_BURST = 0.1
# Seconds beyond which a check, of a whole model say, is too dear to spend on every length or to buy on credit.
_DEAR = 2.0

# A site's first call; its own wish; a class not checked before; the sample rate; the time budget.
Reason = Literal["first", "sweep", "new", "sample", "budget"]


class TimeBudget:
    """Seconds that all kernels' samples may take, earned as a share of the time that passes."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._credit, self._updated, self._in_flight = _BURST, time.monotonic(), 0

    def take(self, share: float, estimate: float) -> bool:
        with self._lock:
            now = time.monotonic()
            self._credit = min(_BURST, self._credit + share * (now - self._updated))
            self._updated = now
            if not share or self._credit <= 0 or self._in_flight >= _MOST_IN_FLIGHT:
                return False
            self._credit -= estimate
            self._in_flight += 1
            return True

    def settle(self, estimate: float, spent: float) -> None:
        with self._lock:
            self._credit += estimate - spent
            self._in_flight = max(0, self._in_flight - 1)


BUDGET = TimeBudget()


class Sampler:
    """A wrapper skips everything here while `next(counter) < due_at` and its key is in `seen`."""

    def __init__(self, rate: float | None, time_share: float) -> None:
        self._rate, self._time_share = rate, time_share
        self.cost = self._cpu_cost = 0.0  # seconds that the last check took
        self._is_dear, self._rests_until = False, 0.0
        self._insists = False
        self.reset()

    def reset(self) -> None:
        self.counter = itertools.count()
        self.seen: set[Hashable] = set()
        self._lock = threading.RLock()
        self._random = random.Random()
        self._classes: list[set[Hashable]] = [set() for _ in _TIERS]
        self._retries: dict[Hashable, int] = {}
        self._owed: set[Hashable] = set()
        self._uncounted, self._is_first = 0, True
        self._schedule()

    @property
    def calls(self) -> int:
        return self._counted() - self._uncounted

    def note_cost(self, seconds: float, cpu_seconds: float) -> None:
        """One slow check may have waited for a core or an import. Two in a row are dear."""
        self._is_dear = min(cpu_seconds, self._cpu_cost) > _DEAR
        self.cost, self._cpu_cost = seconds, cpu_seconds
        rest = seconds / self._time_share if self._is_dear and self._time_share else 0
        self._rests_until = time.monotonic() + rest

    def insist(self, insists: bool) -> None:
        with self._lock:
            self._insists = insists
            self._schedule()

    def uncount(self) -> None:
        """The call just counted was gpuemu's own."""
        with self._lock:
            self._uncounted += 1

    def decide(self, key: Hashable) -> Reason | None:
        """Why to check the call just counted, if at all. After "budget", settle with BUDGET."""
        with self._lock:
            is_unseen = key not in self.seen
            if is_unseen:
                if len(self.seen) >= _MOST_KEYS:
                    self.seen.clear()
                self.seen.add(key)
                if self._is_new(key) and not self._insists:
                    is_first, self._is_first = self._is_first, False
                    return "first" if is_first else "new"
            if self._insists:
                self._is_first = False
                return "sweep"
            is_due = self._counted() > self.due_at
            if is_due:
                self._schedule()
            if self._rate is not None:
                return "sample" if is_due else None
            is_wanted = (is_due or is_unseen) and time.monotonic() >= self._rests_until
            return "budget" if is_wanted and BUDGET.take(self._time_share, self.cost) else None

    def again(self, key: Hashable, *, always: bool = False) -> None:
        """The check said nothing about this class, so its next call is checked too."""
        with self._lock:
            tries = self._retries.get(key, 0)
            if not always and (tries >= _MOST_RETRIES or len(self._retries) >= _TIERS[0][1] * 4):
                return
            if len(self._owed) < _MOST_KEYS:
                if not always:
                    self._retries[key] = tries + 1
                self._owed.add(key)
                self.seen.discard(key)

    def _is_new(self, key: Hashable) -> bool:
        is_new = key in self._owed
        self._owed.discard(key)
        for (view, limit), known in list(zip(_TIERS, self._classes, strict=True))[self._is_dear :]:
            if len(known) < limit and (seen_as := view(key)) not in known:
                known.add(seen_as)
                is_new = True
        return is_new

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
