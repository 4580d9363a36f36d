"""Counts per kernel, and the log lines that go with them."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from gpuemu_core.live.log import LOG, say
from gpuemu_core.live.names import family_of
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
    # Of `passed` and `failed`, the checks on inputs that gpuemu made up, and that are no call's own.
    generated_passed: int = 0
    generated_failed: int = 0

    @property
    def generated(self) -> int:
        return self.generated_passed + self.generated_failed

    @property
    def real(self) -> int:
        return self.checked - self.generated

    @property
    def checked(self) -> int:
        return self.passed + self.failed


class Part:
    """Stands for the kernel of a named piece of a call."""


class Tally:
    """Kernels that one definition makes many times over share one."""

    failing = 0  # how many have failed at all

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_kernel = False  # and not only a part of one
        self.is_watched = self.is_in_script = self.was_called_before_fork = False
        self.kind: str | None = None  # of what `auto` found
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
        self._generated: Counter[str] = Counter()
        self._gaps: dict[str, Mapping[str, str]] = {}
        self.last_doubt = "inconclusive"
        self.lasting_reasons: set[str] = set()  # for a skip, which trying again would not mend

    @property
    def was_called_by_gpuemu(self) -> bool:
        return any(sampler.uncounted for sampler in list(self.samplers))

    def note_gaps(self, site: str, gaps: Mapping[str, str]) -> None:
        """They are kept here, since a graph may be gone by the time that the program exits."""
        with self._lock:
            self._gaps.pop(site, None)
            if gaps and len(self._gaps) < _MOST_REASONS:
                self._gaps[site] = gaps

    def gaps(self) -> dict[str, str]:
        with self._lock:
            return {part: reason for each in self._gaps.values() for part, reason in each.items()}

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

    def add_part(self, verdict: Verdict, *, is_generated: bool) -> None:
        """No sampler counts the calls of a part."""
        with self._lock:
            self._retired += 1
            self.begun()
            self.ended(verdict, 0.0, is_generated=is_generated)

    def ended(self, outcome: Verdict | str, seconds: float, *, is_generated: bool = False) -> None:
        with self._lock:
            self._pending = max(0, self._pending - 1)
            self._seconds += seconds
            if isinstance(outcome, str):
                has_room = outcome in self._skipped or len(self._skipped) < _MOST_REASONS
                self._skipped[outcome if has_room else "other"] += 1
            else:
                Tally.failing += outcome.status == "fail" and self._last_failure is None
                self._outcomes[outcome.status] += 1
                self._generated[outcome.status] += is_generated
                self._last_failure = outcome if outcome.status == "fail" else self._last_failure

    def log_once(self, level: int, topic: Hashable, message: str, error: BaseException | None = None) -> bool:
        """True if it was logged now. One copy of a layer speaks for all; the report at exit names the others."""
        if self._count(topic)[0] > 1:
            return False
        if self.kind is not None and (family := family_of(self.name)) != self.name:
            kin = (each for each in list(TALLIES.values()) if each is not self and topic in each._logged)
            if any(family_of(each.name) == family for each in kin):
                return False
        say(level, message, kernel=self.name)
        if error is not None:
            LOG.debug("gpuemu: where that came from:\n%s", places(error))
        return True

    def log_folded(self, kind: str, message: str) -> None:
        count, quiet_for = self._count(kind)
        if str(count).rstrip("0") == "1" or quiet_for > _REMINDER:
            self._logged[kind] = count, time.monotonic()
            times = f" ({count} times so far)" * (count > 1)
            text = f"{self.name} is wrong{times}: {message}"
            say(logging.WARNING, text, kernel=self.name, kind=kind, count=count)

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
                generated_passed=self._generated["pass"],
                generated_failed=self._generated["fail"],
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
    """What has become of each watched kernel's calls in this process."""
    return {tally.name: tally.stats() for tally in list(TALLIES.values())}
