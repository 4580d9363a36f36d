"""Counts per kernel, and the log lines that go with them."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from gpuemu_core.live.config import LOG
from gpuemu_core.live.privacy import places
from gpuemu_core.live.sampler import Sampler
from gpuemu_core.model.verdict import Verdict

# After the first, the 10th, the 100th and so on, a repeat is logged if this many seconds have passed.
_REMINDER = 600.0
_MOST_REASONS = 64
# Why a part has no verdict, where nothing stands in the way of one.
NOT_YET = "its turn had not come"


@dataclass(frozen=True)
class KernelStats:
    calls: int = 0
    passed: int = 0
    failed: int = 0
    inconclusive: int = 0
    pending: int = 0  # in the queue
    unsampled: int = 0  # of a class already checked, and not drawn
    skipped: Mapping[str, int] = field(default_factory=dict)  # due, but not checked: by reason
    last_failure: Verdict | None = None
    seconds: float = 0.0  # spent copying and judging

    @property
    def checked(self) -> int:
        return self.passed + self.failed


class Part:
    """Stands for the kernel of a named piece of a call."""


class Tally:
    """Kernels that one definition makes many times over share one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_kernel = False  # and not only a part of one
        self.samplers: set[Sampler] = set()
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._outcomes: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._logged: dict[Hashable, tuple[int, float]] = {}
        self.records: dict[str, list[str]] = {}  # for each class of call that was stored, how to replay it
        self._retired = self._pending = 0
        self._seconds = 0.0
        self._last_failure: Verdict | None = None

    def retire(self, sampler: Sampler) -> None:
        with self._lock:
            self.samplers.discard(sampler)
            self._retired += sampler.calls

    def begun(self) -> None:
        with self._lock:
            self._pending += 1

    def withdrawn(self) -> None:
        """A call that was begun is unsampled after all."""
        with self._lock:
            self._pending = max(0, self._pending - 1)

    def add_part(self, verdict: Verdict) -> None:
        """No sampler counts the calls of a part."""
        with self._lock:
            self._retired += 1
            self.begun()
            self.ended(verdict, 0.0)

    def ended(self, outcome: Verdict | str, seconds: float) -> None:
        with self._lock:
            self._pending = max(0, self._pending - 1)
            self._seconds += seconds
            if isinstance(outcome, str):
                has_room = outcome in self._skipped or len(self._skipped) < _MOST_REASONS
                self._skipped[outcome if has_room else "other"] += 1
            else:
                self._outcomes[outcome.status] += 1
                self._last_failure = outcome if outcome.status == "fail" else self._last_failure

    def log_once(self, level: int, topic: Hashable, message: str, error: BaseException | None = None) -> None:
        if self._count(topic)[0] == 1:
            LOG.log(level, "gpuemu: %s", message, extra={"kernel": self.name})
            if error is not None:
                LOG.debug("gpuemu: where that came from:\n%s", places(error))

    def log_folded(self, kind: str, message: str) -> None:
        count, quiet_for = self._count(kind)
        if str(count).rstrip("0") == "1" or quiet_for > _REMINDER:
            self._logged[kind] = count, time.monotonic()
            times = f" ({count} times so far)" * (count > 1)
            extra = {"kernel": self.name, "kind": kind, "count": count}
            LOG.log(logging.WARNING, "gpuemu: %s is wrong%s: %s", self.name, times, message, extra=extra)

    def stats(self) -> KernelStats:
        with self._lock:
            calls = self._retired + sum(sampler.calls for sampler in list(self.samplers))
            due = self._outcomes.total() + self._skipped.total() + self._pending
            return KernelStats(
                calls=calls,
                passed=self._outcomes["pass"],
                failed=self._outcomes["fail"],
                inconclusive=self._outcomes["inconclusive"],
                pending=self._pending,
                unsampled=max(0, calls - due),
                skipped=dict(self._skipped),
                last_failure=self._last_failure,
                seconds=self._seconds,
            )

    def _count(self, topic: Hashable) -> tuple[int, float]:
        with self._lock:
            now = time.monotonic()
            if topic not in self._logged and len(self._logged) > 4 * _MOST_REASONS:
                return 2, 0.0
            count, logged = self._logged.get(topic, (0, now))
            self._logged[topic] = count + 1, logged
            return count + 1, now - logged


TALLIES: dict[Hashable, Tally] = {}


def tally_for(name: str, module: str, definition: Hashable) -> Tally:
    """A second kernel of the same name gets its module's, and any further one a number."""
    if (tally := TALLIES.get((name, module, definition))) is None:
        taken = {tally.name: tally for tally in list(TALLIES.values())}
        if name in taken and (module == Part.__module__ or not taken[name].is_kernel):
            tally = taken[name]  # A layer has one name, whether it runs eagerly or as part of a graph.
        else:
            numbered = (f"{module}.{name}#{n}" for n in itertools.count(2))
            choices = itertools.chain([name, f"{module}.{name}"], numbered)
            tally = Tally(next(choice for choice in choices if choice not in taken))
        tally.is_kernel |= module != Part.__module__
    return TALLIES.setdefault((name, module, definition), tally)


def stats() -> dict[str, KernelStats]:
    """What has become of each decorated kernel's calls in this process."""
    return {tally.name: tally.stats() for tally in list(TALLIES.values())}
