"""One call that is due: copying it, judging it, and counting what became of it."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpuemu_core.base.errors import BrokenReference, Undefined, ValidationError, one_line
from gpuemu_core.live import checks, records
from gpuemu_core.live.checks import Check, Copier, Finding, Misfit, Retry
from gpuemu_core.live.sampler import BUDGET
from gpuemu_core.live.worker import WORKER, Cancelled
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.plugin.live import NotNow, Unchecked

if TYPE_CHECKING:
    from gpuemu_core.live.site import LiveSite

# For a call that no sampler chose.
NO_KEY = object()


class Attempt:
    """One call that is due. As a context, it notices that the kernel raised."""

    def __init__(self, site: LiveSite, key: Hashable, *, is_budgeted: bool) -> None:
        self._site, self._key = site, key
        self._estimate = site.sampler.cost if is_budgeted else None
        # In `raise` mode nothing waits in the queue.
        self.limit = site.config.queue_size if site.mode == "warn" else math.inf
        self.copier = Copier(self.limit)
        self.is_private = True
        self._check: Check | None = None
        self._seconds, self._is_begun = 0.0, False
        self._raised: BaseException | None = None

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.abandon()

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
        check, done = self._check, threading.Event()
        assert check is not None

        def job() -> None:
            try:
                self._judge(check)
            finally:
                done.set()

        def queue() -> None:
            check.finish(result, current)
            if not WORKER.add(job):
                raise Unchecked("exiting")

        self._check = None
        if self._step(queue) and self._site.mode == "raise":
            done.wait()
            self._raise()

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
            self._site.observed.note(finding)
            verdict = self._report(finding, check)
        except BaseException as error:  # noqa: BLE001 - even a reference that calls sys.exit is only counted
            end(inconclusive(str(error)) if isinstance(error, Undefined) else error)
        else:
            end(verdict)

    def _report(self, finding: Finding, check: Check) -> Verdict:
        """Stores and logs a failure. Returns the verdict without users' data."""
        site, verdict = self._site, finding.verdict
        if verdict.status != "fail":
            return verdict
        if site.explain is not None:
            verdict = site.explain(finding, check)
            finding = replace(finding, verdict=verdict)
        notes = [
            *verdict.diagnosis,
            f"called with {records.describe_call(check.forms, check.scalars)}",
        ]
        notes += filter(None, [verdict.details.get("operation")])
        notes += [f"it would pass as {other}" for other in filter(None, [verdict.details.get("passes_as")])]
        notes += self._store(finding, check)
        shown = records.without_values(verdict) if self.is_private else verdict
        if site.mode == "raise":
            lines = [f"{site.name} is wrong: {verdict.kind}: {verdict.message}", *notes]
            self._raised = ValidationError("\n  ".join(lines), verdict)
        else:
            site.tally.log_folded(str(verdict.kind), "; ".join([f"{verdict.kind}: {shown.message}", *notes]))
        return replace(shown, comparison=None)

    def _store(self, finding: Finding, check: Check) -> list[str]:
        site = self._site
        stored, identity = site.tally.records, records.identity_of(finding, check.forms, check.scalars)
        if identity in stored or len(stored) >= records.MOST_PER_KERNEL:
            return stored.get(identity, [])
        stored[identity] = []
        try:
            path, replay = records.store_failure(
                finding,
                check.forms,
                check.scalars,
                name=site.name,
                target=site.request.target or records.spell_kernel(site.public, site.module, site.name),
                op_target=site.request.op_target,
                snapshot_bytes=site.config.snapshots,
            )
        except Exception as error:  # noqa: BLE001 - the failure itself is still reported
            site.tally.log_once(
                logging.WARNING, "store", f"failures cannot be stored: {one_line(error)}", error
            )
            return []
        try:
            hook().gpuemu_live_failure(path=path)
        except Exception as error:  # noqa: BLE001 - likewise
            site.tally.log_once(
                logging.WARNING, "hook", f"a plugin could not take a failure: {one_line(error)}"
            )
        stored[identity].append(f"replay with: {replay}")
        return stored[identity]

    def _end(self, outcome: Verdict | BaseException) -> None:
        site = self._site
        site.last_bytes = self.copier.wanted or site.last_bytes
        self.copier.release()
        self.settle(self._seconds)
        if isinstance(outcome, Verdict):
            # A warm-up call on zeros proves nothing, and a class that raised must raise again.
            retry, always = not outcome.ok, outcome.status == "fail"
            retry = retry and (site.mode == "raise" or not always)
            if outcome.status == "inconclusive":
                message = f"a call of {site.name} could not be judged: {outcome.message}"
                site.tally.log_once(logging.INFO, outcome.message[:60], message)
            counted: Verdict | str = outcome
        else:
            while isinstance(outcome, BrokenReference) and isinstance(outcome.__cause__, Unchecked):
                outcome = outcome.__cause__
            counted = self._explain_skip(outcome)
            always = isinstance(outcome, NotNow) or counted == checks.QUEUE_FULL or self._raised is not None
            retry = always or isinstance(outcome, Retry)
        if retry and self._key is not NO_KEY:
            site.sampler.again(self._key, always=always)
        if not self._is_begun:
            site.tally.begun()
        site.tally.ended(counted, self._seconds)

    def _explain_skip(self, error: BaseException) -> str:
        site = self._site
        if isinstance(error, Cancelled):
            return "exiting"
        if isinstance(error, Unchecked):
            detail = f": {error.detail}" if isinstance(error, Misfit) else ""
            level = logging.WARNING if detail or str(error) == checks.QUEUE_FULL else logging.INFO
            site.tally.log_once(level, str(error), f"calls of {site.name} go unchecked: {error}{detail}")
            return str(error)
        is_reference = isinstance(error, BrokenReference)
        reason = "reference failed" if is_reference else "error in gpuemu"
        text = str(error) if is_reference else f"{site.name} could not be checked: {one_line(error)}"
        site.tally.log_once(logging.WARNING, reason, text, error)
        # Compiled code that cannot run in float64 on a CPU is nobody's mistake.
        is_twin = getattr(vars(site).get("contract"), "twin_of", None) is not None
        if site.mode == "raise" and isinstance(error, Exception) and not (is_reference and is_twin):
            self._raised = error
        return reason
