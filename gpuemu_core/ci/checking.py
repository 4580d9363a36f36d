"""Checking one kernel on a lane: its stored failures, then its campaign."""

from __future__ import annotations

import math
import re
import time
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gpuemu_core.base.errors import NO_SCHEMA, UsageError
from gpuemu_core.ci.plan import Stored, Task
from gpuemu_core.ci.trail import Trail
from gpuemu_core.fuzz.driver import Stopped, drive
from gpuemu_core.fuzz.pool import NeedsOneProcess
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.coverage import Coverage
from gpuemu_core.model.options import Job
from gpuemu_core.model.results import Result
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.steps import Step
from gpuemu_core.plugin.ci import LaneFactory
from gpuemu_core.reproduce import doubted, unjudged

T = TypeVar("T")
R = TypeVar("R")

OUT_OF_TIME = "the time budget ran out"
INTERRUPTED = "the run was interrupted"
# An import or a reference that is silent for this long, or for twenty times a kernel's timeout, has hung.
STALL_SECONDS, _STALL_FACTOR = 600.0, 20
_STUCK_SECONDS, _STUCK_FACTOR = 1.0, 10
# Compiled code piles up in a process.
_KERNELS_PER_PROCESS = 50
_BY_CHANCE = ("nondeterministic", "race")  # A second try that passes would not clear these.
_KILLED = re.compile(r"killed by SIG(KILL|TERM)")


class _Stalled(UsageError):
    pass


class _FailedInCompany(Exception):
    """A case failed in a process that other kernels had used."""


@dataclass
class Progress:
    """How far a kernel has got. A later turn, or a resumed run, carries on from here."""

    header: Header | None = None
    cases: dict[int, CaseResult] = field(default_factory=dict)  # those that `drive` counts, by its numbers
    trail: Trail = field(default_factory=Trail)  # of every step, whether it counts or not
    coverage: Coverage = field(default_factory=Coverage)
    replays: dict[str, CaseResult | str] = field(default_factory=dict)  # or why it is not this op's
    warnings: list[str] = field(default_factory=list)
    stopped: str | None = None
    stuck_for: float = 0.0  # how long a case that was abandoned had been running, if that was unusual
    error: str | None = None
    seconds: float = 0.0

    @property
    def replayed(self) -> list[CaseResult]:
        return [case for case in self.replays.values() if isinstance(case, CaseResult)]

    @property
    def has_failed(self) -> bool:
        return any(case.status == "fail" for case in (*self.replayed, *self.cases.values()))

    @property
    def untried_dtypes(self) -> list[str]:
        tried = {case.dtype for case in self.cases.values()}
        return [dtype for dtype in self.header.dtypes if dtype not in tried] if self.header else []

    def result(self, header: Header) -> Result:
        return Result(header, list(self.cases.values()), self.stopped, self.coverage)

    def if_mended(self, header: Header) -> Result:
        """The campaign with every failure taken for a pass, which shows whether enough of it was checked."""
        cases = [replace(case, status="pass") if case.is_judged else case for case in self.cases.values()]
        return Result(header, cases, self.stopped)

    def to_json(self) -> dict[str, Any]:
        steps = {"counted": list(self.cases), "trail": self.trail.to_json()}
        return {"header": self.header and self.header.to_json(), **steps, "seconds": self.seconds}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Progress:
        trail = Trail.from_json(data["trail"])
        every = {number: trail[number] for number in trail.packed}
        coverage = Coverage.merged(case.coverage for case in every.values() if case.coverage)
        cases = {number: every[number].alone() for number in data["counted"]}
        header = data["header"] and Header.from_json(data["header"])
        return cls(header, cases, trail, coverage, seconds=float(data["seconds"]))


class Checker:
    """Kernels of one file share a process, which saves importing their framework again.

    So that no verdict depends on how the work was split, a failure counts only in a process that has run no
    other kernel, and a process in which something failed runs no further one.
    """

    def __init__(self, make_lane: LaneFactory, stop: Callable[[], str | None]) -> None:
        self._stop = stop
        self._lane = make_lane(self._heartbeat)
        self.module: str | None = None
        self._earlier_kernels = 0
        self._job: Job | None = None
        self._asked_at, self._patience, self._slowest = 0.0, math.inf, 0.0

    def close(self) -> None:
        self._lane.close()
        self.module, self._earlier_kernels, self._job = None, 0, None

    def check(self, task: Task, progress: Progress, turn_is_over: Callable[[], bool]) -> None:
        """Adds to `progress`. Once its turn is over, it stops as soon as there is enough for a verdict."""
        if task.module != self.module or self._earlier_kernels >= _KERNELS_PER_PROCESS:
            self.close()
        started = time.monotonic()
        progress.stopped = None
        try:
            self._attempt_twice(task, progress, turn_is_over)
        except Stopped as stop:
            progress.stopped = str(stop)
            self.close()
        except (UsageError, RuntimeError) as error:
            progress.error = str(error)
        self._earlier_kernels += self._job is not None
        if progress.has_failed:
            self.close()
        progress.seconds += time.monotonic() - started

    def _attempt_twice(self, task: Task, progress: Progress, turn_is_over: Callable[[], bool]) -> None:
        kept, doubt = (dict(progress.cases), progress.trail.copy()), None
        try:
            return self._attempt(task, progress, turn_is_over)
        except _FailedInCompany as failure:
            progress.cases, progress.trail = kept
            doubt = str(failure)
        except UsageError as error:
            may_be_others_doing = self._earlier_kernels or _KILLED.search(str(error))
            if not may_be_others_doing or NO_SCHEMA in str(error) or isinstance(error, _Stalled):
                raise
        self.close()
        self._attempt(
            task, progress, turn_is_over if doubt is None else lambda: progress.has_failed and turn_is_over()
        )
        if doubt and not progress.has_failed:
            progress.warnings.append(f"it passes alone, but failed after other kernels of its file: {doubt}")

    def _attempt(self, task: Task, progress: Progress, turn_is_over: Callable[[], bool]) -> None:
        self.module, self._job, self._slowest = task.module, None, 0.0
        if task.job is not None:
            progress.header = self._open(task.job)
        for stored in sorted(task.stored, key=lambda stored: stored.job.options.grad):
            if stored.path not in progress.replays:
                progress.replays[stored.path] = self._replay(stored, progress)
        if task.job is None:
            return
        kept = dict(progress.cases), progress.trail.copy()
        try:
            self._open(task.job)
            self._fuzz(task, progress, turn_is_over)
        except NeedsOneProcess as difference:
            progress.cases, progress.trail = kept
            progress.warnings.append(str(difference))
            self.close()
            self.module = task.module
            self._open(task.job)
            self._fuzz(task, progress, turn_is_over)

    def _open(self, job: Job) -> Header:
        if job != self._job:
            self._job, self._patience = None, max(STALL_SECONDS, _STALL_FACTOR * job.options.timeout)
            self._wait_for(self._lane.open, job)
            self._job = job
        return self._lane.header

    def _replay(self, stored: Stored, progress: Progress) -> CaseResult | str:
        record = stored.record
        # Live checking used the kernel's own op, whatever it called it.
        is_own_op = record.origin == "live" and not record.header.op_target
        try:
            header = self._open(stored.job)
            if not is_own_op and record.header.op != header.op:
                return f"it was judged as {record.header.op}, and the kernel's op is {header.op}"
            case = doubted(record, header, self._case(self._lane.replay, stored.path, progress))
        except UsageError as error:
            if self._earlier_kernels or _KILLED.search(str(error)) or isinstance(error, _Stalled):
                raise
            return unjudged(record.case, str(error))
        progress.header = progress.header or header
        return replace(case, stored=case.stored or stored.path)

    def _fuzz(self, task: Task, progress: Progress, turn_is_over: Callable[[], bool]) -> None:
        header, at_first, latest = self._lane.header, len(progress.cases), -1
        trail, ended = progress.trail, list[Stopped]()

        def run(step: Step) -> CaseResult:
            nonlocal latest
            if (latest := step.number) in trail:
                return trail[latest]
            try:
                trail.add(latest, case := self._case(self._lane.run, step, progress))
            except Stopped as stop:
                ended.append(stop)
                raise
            return case

        def expect(steps: Sequence[Step]) -> None:
            if hasattr(self._lane, "expect"):
                self._lane.expect([step for step in steps if step.number not in trail])

        def count(case: CaseResult) -> None:
            progress.cases[latest] = case.alone()

        def give_way() -> str | None:
            if len(progress.cases) == at_first or not turn_is_over():
                return None
            is_enough = not progress.untried_dtypes and progress.if_mended(header).ok
            return OUT_OF_TIME if is_enough or (progress.has_failed and not task.known) else None

        runner = types.SimpleNamespace(header=header, survives_crashes=True, run=run, expect=expect)
        result = drive(runner, count, give_way)
        progress.header, progress.stopped, progress.coverage = result.header, result.stopped, result.coverage
        if ended:
            raise ended[0]

    def _case(self, action: Callable[[T], CaseResult], argument: T, progress: Progress) -> CaseResult:
        try:
            case = self._wait_for(action, argument)
        except Stopped:
            # A kernel that hangs must not pass just because the budget ended before its timeout did.
            waited = time.monotonic() - self._asked_at
            progress.stuck_for = (
                waited if waited > max(_STUCK_SECONDS, _STUCK_FACTOR * self._slowest) else 0.0
            )
            raise
        self._slowest = max(self._slowest, time.monotonic() - self._asked_at)
        if case.status == "fail" and self._earlier_kernels and case.kind not in _BY_CHANCE:
            raise _FailedInCompany(f"seed {format_seed(case.seed)}, {case.kind}")
        return case

    def _wait_for(self, action: Callable[[T], R], argument: T) -> R:
        self._asked_at = time.monotonic()
        self._heartbeat()
        try:
            return action(argument)
        except _Stalled:
            self.close()
            raise

    def _heartbeat(self) -> None:
        if reason := self._stop():
            raise Stopped(reason)
        if time.monotonic() - self._asked_at > self._patience:
            raise _Stalled(f"its import or its reference did not return within {self._patience:g} s")
