"""One call that is due: copying it, judging it, and counting what became of it."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import textwrap
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gpuemu_core.base.errors import BrokenReference, Undefined, ValidationError
from gpuemu_core.base.text import inert_lines
from gpuemu_core.live.checks import QUEUE_FULL, Check, Copier, Finding, Retry
from gpuemu_core.live.names import listed
from gpuemu_core.live.observer import Observer
from gpuemu_core.live.privacy import without_numbers
from gpuemu_core.live.reporter import Reporter
from gpuemu_core.live.sampler import Choice, Reason
from gpuemu_core.live.tallies import NOT_YET, Part
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.plugin.live import NotNow, Unchecked

# For a call that no sampler chose.
NO_KEY = object()
_MOST_EXAMPLES, _LONGEST_DOUBT = 32, 100
_MOST_RAISED = 3  # parts whose failures one exception spells out
# Seconds: what a sample is taken to cost after a sweep, and what no import takes.
_PART_OF_A_SWEEP, _SLOWEST_IMPORT = 0.5, 5.0


class Declined(Exception):
    """Whoever makes the check has no use for this call after all. It counts as unsampled."""


class _Failure(NamedTuple):
    verdict: Verdict
    shown: Verdict  # without users' data
    text: str  # for the program's own eyes


class _Running(threading.local):
    attempt: Callable[[], Attempt | None] | None = None

    def outermost(self) -> Attempt | None:
        """The attempt whose kernel this thread is running."""
        found = self.attempt() if self.attempt else None
        return found if found is not None and found._choice is not None and not found._is_queued else None


_running = _Running()


class Attempt:
    def __init__(
        self,
        site: Reporter,
        key: Hashable = NO_KEY,
        choice: Choice | None = None,
        gaps: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self.site, self._key, self._choice, self._gaps = site, key, choice, gaps
        self.reason: Reason = choice.reason if choice else "new"
        # A layer has those inside it checked on the same call, and first. They go with it, and at its expense.
        self._outer = _running.outermost()
        if choice is not None and self._outer is None:
            _running.attempt = weakref.ref(self)
        self._is_optional: bool = choice is not None and choice.novelty is not None
        if self._outer is not None:
            self._is_optional = self._outer._is_optional and (self._is_optional or choice is None)
        self._is_dropped = self._is_queued = False
        self._inner_seconds = self._inner_cpu_seconds = 0.0
        # In `raise` mode nothing waits in the queue.
        self.copier = Copier(site.config.queue_size if site.mode == "warn" else math.inf)
        self.observer = Observer(self.copier)
        self.is_generated = False  # Its inputs are made up.
        self.is_private = True  # They may hold users' data, or real weights.
        self.is_twin = False
        self.can_wait = False  # Nothing that the check reads can change.
        self._check: Check | None = None
        self._seconds = self._cpu_seconds = 0.0
        self._is_begun = False
        self._raised: BaseException | None = None
        self._alarms: list[str] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Goes round the kernel."""
        try:
            with self.observer.watching():
                yield
        except BaseException:
            if self.observer.is_stopped:
                self._queue(lambda: None)  # The caller gets the device's own error, and no other.
            else:
                self.abandon()
            raise

    def abandon(self) -> None:
        self._end(Retry("the kernel raised"))

    def open(self, check: Callable[[], Check]) -> bool:
        self.site.tally.begun()
        self._is_begun = True
        return self._step(lambda: setattr(self, "_check", check()))

    def refuse(self, error: Exception) -> None:
        self._end(error)
        self._raise()

    def finish(self, result: Any, current: Callable[[Any], Any] = lambda array: array) -> None:
        check = self._check
        assert check is not None
        self._queue(lambda: None if self.observer.is_stopped else check.finish(result, current))
        self._raise()

    def _queue(self, copy: Callable[[], None]) -> None:
        check, self._check, done = self._check, None, threading.Event()
        self._is_queued = True
        assert check is not None

        def job() -> None:
            try:
                self._judge(check)
            finally:
                done.set()

        def queue() -> None:
            copy()
            sampler, choice = self.site.sampler, self._choice
            share = sampler.time_share if self._may_be_put_off(check) else 0.0
            first_of = self.site.name if self.reason in ("first", "sweep") else ""
            if not WORKER.add(job, first_of, share, lambda: sampler.cost):
                raise Unchecked("exiting")
            if share and choice and sampler.must_hurry(choice, WORKER.held / self.copier.limit):
                WORKER.hurry()

        if self._step(queue) and self.site.mode == "raise":
            done.wait()

    def _may_be_put_off(self, check: Check) -> bool:
        if self.reason != "new" or self.is_generated or self.site.mode != "warn":
            return False
        if self._outer is not None:
            return self._is_optional and self._outer._may_be_put_off(check)
        if self._choice is None:
            return False
        can_wait = self._is_optional or self.can_wait or getattr(check, "can_wait", False)
        return can_wait and not self.site.sampler.is_perishable

    def settle(self, *, is_judged: bool = False) -> None:
        choice, self._choice = self._choice, None
        if choice is not None:
            self.site.sampler.settle(choice, *self._cost(), is_judged=is_judged)
        elif self._outer is not None:
            self._outer._inner_seconds += self._seconds
            self._outer._inner_cpu_seconds += self._cpu_seconds

    def _cost(self) -> tuple[float, float]:
        return self._seconds + self._inner_seconds, self._cpu_seconds + self._inner_cpu_seconds

    def _is_wanted(self) -> bool:
        if self._outer is not None:
            return not self._is_optional or self._outer._is_wanted()
        self._is_dropped |= self._choice is not None and not self.site.sampler.is_still_wanted(self._choice)
        return not self._is_dropped

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """What is done inside is charged to the time budget."""
        started, cpu = time.perf_counter(), time.thread_time()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - started
            self._cpu_seconds += time.thread_time() - cpu

    def _step(self, step: Callable[[], None]) -> bool:
        try:
            with self.timed():
                step()
        except Exception as error:  # noqa: BLE001 - counted and logged; it must not reach the request
            self.refuse(error)
            return False
        except BaseException:
            self._end(Retry("interrupted"))
            raise
        return True

    def _raise(self) -> None:
        raised, self._raised = self._raised, None
        if raised is not None and self.site.mode == "raise":
            raise raised
        while self._alarms:  # A test runner hides the log of a test that passes, but not its warnings.
            warnings.warn(f"gpuemu: {inert_lines(self._alarms.pop(0))}", RuntimeWarning, stacklevel=1)

    def _judge(self, check: Check) -> None:
        sampler, modules = self.site.sampler, len(sys.modules)
        if not self._is_wanted():
            self._end(Declined())
            return
        outcome: Verdict | BaseException
        try:
            with self.timed():
                WORKER.stop_if_closed()
                finding = check.judge()
                if finding.example and len(self.site.signatures) < _MOST_EXAMPLES:
                    self.site.signatures[finding.example] = None
                if not self.is_generated:
                    self.site.note_shapes(finding, check)
                outcome = self._report(finding, check)
        except BaseException as error:  # noqa: BLE001 - even a reference that calls sys.exit is only counted
            outcome = inconclusive(str(error)) if isinstance(error, Undefined) else error
        if self.reason == "sweep":
            sampler.note_cost(*(min(each, _PART_OF_A_SWEEP) for each in self._cost()))
        elif len(sys.modules) == modules or self._cpu_seconds > _SLOWEST_IMPORT:
            sampler.note_cost(*self._cost())  # An import says nothing of what the next check will cost.
        try:
            self._end(outcome)
        finally:
            del outcome  # An exception's traceback holds this frame, and with it the copies.

    def _report(self, finding: Finding, check: Check) -> Verdict:
        """Stores and logs a failure. Returns the verdict without users' data."""
        wrong: list[_Failure] = []
        for name, found, part_check in finding.parts:
            part = _part_of(self.site, name)
            if found.verdict.status == "fail":
                wrong.append(self._tell(part, found, part_check))
            if part.tally is not self.site.tally:
                verdict = wrong[-1].shown if found.verdict.status == "fail" else found.verdict
                part.tally.add_part(verdict, is_generated=self.is_generated)
        if not wrong and finding.verdict.status == "fail":
            if self.site.explain is not None:
                finding = replace(finding, verdict=self.site.explain(finding, check))
            wrong.append(self._tell(self.site, finding, check))
        if not wrong:
            return finding.verdict
        if self.site.mode == "raise":
            texts = [failure.text for failure in wrong[:_MOST_RAISED]]
            texts += [f"and {len(wrong) - _MOST_RAISED} more parts are wrong"] * (len(wrong) > _MOST_RAISED)
            self._raised = ValidationError("\n".join(texts), wrong[0].verdict)
        return wrong[0].shown

    def _tell(self, site: Reporter, finding: Finding, check: Check) -> _Failure:
        verdict = finding.verdict
        shown, notes = site.report(finding, check, is_private=self.is_private)
        if site.mode != "raise":
            site.tally.log_folded(str(verdict.kind), "; ".join([f"{verdict.kind}: {shown.message}", *notes]))
        lines = [f"{site.name} is wrong: {verdict.kind}: {verdict.message}", *verdict.diagnosis, *notes]
        return _Failure(verdict, shown, "\n  ".join(dict.fromkeys(lines)))

    def _end(self, outcome: Verdict | BaseException) -> None:
        site = self.site
        site.last_bytes = self.copier.wanted or site.last_bytes
        self.copier.release()
        while isinstance(outcome, BrokenReference) and isinstance(outcome.__cause__, Unchecked):
            outcome = outcome.__cause__
        if isinstance(outcome, Unchecked) and str(outcome) in site.left_to_others:
            outcome = Declined()
        is_judged = isinstance(outcome, Verdict) and outcome.status != "inconclusive"
        self.settle(is_judged=is_judged and not self.is_generated)  # A real call is still to come.
        is_crowded_out = isinstance(outcome, Retry) and str(outcome) == QUEUE_FULL
        if is_crowded_out and not self._is_optional:
            WORKER.hurry()
        elif is_crowded_out and self._outer is not None:
            self._outer._is_dropped = True
        if not self._is_begun:
            site.tally.begun()
        # A sweep asks again at the next call, and an optional check was never due.
        if isinstance(outcome, Declined) or (
            is_crowded_out and (self._is_optional or self.reason == "sweep")
        ):
            site.tally.withdrawn()
            return
        counted = (
            self._follow_verdict(outcome) if isinstance(outcome, Verdict) else self._follow_skip(outcome)
        )
        site.tally.ended(counted, self._seconds, is_generated=self.is_generated)
        by_reason: dict[str, list[str]] = {}
        for part, reason in self._gaps().items():
            by_reason.setdefault(reason, []).append(part)
        for reason in by_reason.keys() - {NOT_YET}:
            self._sound_alarm(f"in {site.name}, {listed(by_reason[reason])}", reason)

    def _follow_verdict(self, verdict: Verdict) -> Verdict:
        site = self.site
        if verdict.status == "fail" and site.mode == "raise":
            self._again(always=True)  # A class that raised must raise again.
        elif verdict.status == "inconclusive":
            reason = without_numbers(verdict.message)
            site.tally.last_doubt = "inconclusive: " + textwrap.shorten(
                reason, _LONGEST_DOUBT, placeholder=" …"
            )
            site.tally.log_once(
                logging.INFO, reason[:60], f"a call of {site.name} could not be judged: {reason}"
            )
            if not self._again():  # A warm-up call on zeros proves nothing.
                self._sound_alarm(site.name, site.tally.last_doubt)
        return verdict

    def _follow_skip(self, error: BaseException) -> str:
        site = self.site
        # The first calls of hundreds of layers can fill the queue, and are then tried again.
        is_usual = site.request.kind is not None and isinstance(error, Retry) and str(error) == QUEUE_FULL
        reason = QUEUE_FULL if is_usual else site.skip_reason(error)
        # Compiled code that cannot run in float64 on a CPU is nobody's mistake.
        is_excused = isinstance(error, Unchecked) or (self.is_twin and isinstance(error, BrokenReference))
        if site.mode == "raise" and isinstance(error, Exception) and not is_excused:
            self._raised = error
        always = isinstance(error, NotNow) or reason == QUEUE_FULL or self._raised is not None
        is_retried = (always or isinstance(error, Retry)) and self._again(always=always)
        site.sampler.is_perishable |= isinstance(error, Retry) and "changed" in reason
        if not is_retried and reason not in ("exiting", "interrupted", "the kernel raised"):
            site.tally.lasting_reasons.add(reason)
            self._sound_alarm(site.name, reason)
        return reason

    def _again(self, *, always: bool = False) -> bool:
        return self._key is NO_KEY or self.site.sampler.again(self._key, always=always)

    def _sound_alarm(self, what: str, reason: str) -> None:
        """Whoever asks for `raise` mode takes silence for a pass."""
        if self.site.mode == "raise":
            message = f"{what} goes UNCHECKED, though the mode is raise: {reason}"
            if self.site.tally.log_once(logging.ERROR, ("alarm", reason), message):
                self._alarms.append(message)


def _part_of(whole: Reporter, name: str) -> Reporter:
    part = Reporter(Part, replace(whole.request, name=name, target=None, op_target=None))
    part.public, part.module, part.config, part.mode = whole.public, whole.module, whole.config, whole.mode
    part.saving = whole.saving
    return part
