"""One call that is due: copying it, judging it, and counting what became of it."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpuemu_core.base.errors import BrokenReference, Undefined, ValidationError
from gpuemu_core.live.checks import QUEUE_FULL, Check, Copier, Finding, Retry
from gpuemu_core.live.observer import Observer
from gpuemu_core.live.privacy import without_numbers
from gpuemu_core.live.reporter import Reporter
from gpuemu_core.live.sampler import BUDGET, Reason
from gpuemu_core.live.tallies import Part
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.plugin.live import NotNow, Unchecked

# For a call that no sampler chose.
NO_KEY = object()
_MOST_EXAMPLES = 32
_MOST_RAISED = 3  # parts whose failures one exception spells out


class Declined(Exception):
    """Whoever makes the check has no use for this call after all. It counts as unsampled."""


class _Failure(NamedTuple):
    verdict: Verdict
    shown: Verdict  # without users' data
    text: str  # for the program's own eyes


class Attempt:
    def __init__(self, site: Reporter, key: Hashable = NO_KEY, reason: Reason = "new") -> None:
        self._site, self._key, self.reason = site, key, reason
        self._estimate = site.sampler.cost if reason == "budget" else None
        # In `raise` mode nothing waits in the queue.
        self.copier = Copier(site.config.queue_size if site.mode == "warn" else math.inf)
        self.observer = Observer(self.copier)
        self.is_private = True
        self.is_twin = False
        self._check: Check | None = None
        self._seconds, self._is_begun = 0.0, False
        self._raised: BaseException | None = None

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
        self._site.tally.begun()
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
        assert check is not None

        def job() -> None:
            try:
                self._judge(check)
            finally:
                done.set()

        def queue() -> None:
            copy()
            if not WORKER.add(job):
                raise Unchecked("exiting")

        if self._step(queue) and self._site.mode == "raise":
            done.wait()

    def settle(self, seconds: float) -> None:
        if self._estimate is not None:
            BUDGET.settle(self._estimate, seconds)
            self._estimate = None

    def _step(self, step: Callable[[], None]) -> bool:
        started = time.perf_counter()
        try:
            step()
        except Exception as error:  # noqa: BLE001 - counted and logged; it must not reach the request
            self._seconds += time.perf_counter() - started
            self.refuse(error)
            return False
        except BaseException:
            self._end(Retry("interrupted"))
            raise
        self._seconds += time.perf_counter() - started
        return True

    def _raise(self) -> None:
        raised, self._raised = self._raised, None
        if raised is not None and self._site.mode == "raise":
            raise raised

    def _judge(self, check: Check) -> None:
        started, cpu = time.perf_counter(), time.thread_time()

        def end(outcome: Verdict | BaseException) -> None:
            self._seconds += time.perf_counter() - started
            self._site.sampler.note_cost(self._seconds, time.thread_time() - cpu)
            self._end(outcome)

        try:
            WORKER.stop_if_closed()
            finding = check.judge()
            if finding.example and len(self._site.signatures) < _MOST_EXAMPLES:
                self._site.signatures[finding.example] = None
            verdict = self._report(finding, check)
        except BaseException as error:  # noqa: BLE001 - even a reference that calls sys.exit is only counted
            end(inconclusive(str(error)) if isinstance(error, Undefined) else error)
        else:
            end(verdict)

    def _report(self, finding: Finding, check: Check) -> Verdict:
        """Stores and logs a failure. Returns the verdict without users' data."""
        wrong: list[_Failure] = []
        for name, found, part_check in finding.parts:
            part = _part_of(self._site, name)
            if found.verdict.status == "fail":
                wrong.append(self._tell(part, found, part_check))
            if part.tally is not self._site.tally:
                part.tally.add_part(wrong[-1].shown if found.verdict.status == "fail" else found.verdict)
        if not wrong and finding.verdict.status == "fail":
            if self._site.explain is not None:
                finding = replace(finding, verdict=self._site.explain(finding, check))
            wrong.append(self._tell(self._site, finding, check))
        if not wrong:
            return finding.verdict
        if self._site.mode == "raise":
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
        site = self._site
        site.last_bytes = self.copier.wanted or site.last_bytes
        self.copier.release()
        self.settle(self._seconds)
        # A sweep asks again at the next call, so a full queue loses it nothing.
        is_put_off = self.reason == "sweep" and isinstance(outcome, Retry) and str(outcome) == QUEUE_FULL
        if is_put_off or isinstance(outcome, Declined):
            site.tally.withdrawn()
            return
        if isinstance(outcome, Verdict):
            # A warm-up call on zeros proves nothing, and a class that raised must raise again.
            retry, always = not outcome.ok, outcome.status == "fail"
            retry = retry and (site.mode == "raise" or not always)
            if outcome.status == "inconclusive":
                reason = without_numbers(outcome.message)
                message = f"a call of {site.name} could not be judged: {reason}"
                site.tally.log_once(logging.INFO, reason[:60], message)
            counted: Verdict | str = outcome
        else:
            while isinstance(outcome, BrokenReference) and isinstance(outcome.__cause__, Unchecked):
                outcome = outcome.__cause__
            counted = site.skip_reason(outcome)
            # Compiled code that cannot run in float64 on a CPU is nobody's mistake.
            is_excused = isinstance(outcome, Unchecked) or (
                self.is_twin and isinstance(outcome, BrokenReference)
            )
            if site.mode == "raise" and isinstance(outcome, Exception) and not is_excused:
                self._raised = outcome
            always = isinstance(outcome, NotNow) or counted == QUEUE_FULL or self._raised is not None
            retry = always or isinstance(outcome, Retry)
        if retry and self._key is not NO_KEY:
            site.sampler.again(self._key, always=always)
        if not self._is_begun:
            site.tally.begun()
        site.tally.ended(counted, self._seconds)


def _part_of(whole: Reporter, name: str) -> Reporter:
    part = Reporter(Part, replace(whole.request, name=name, target=None, op_target=None))
    part.public, part.module, part.config, part.mode = whole.public, whole.module, whole.config, whole.mode
    return part
