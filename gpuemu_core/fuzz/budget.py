"""Choosing a campaign's number of cases as it runs, so that it ends on time."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import replace

from gpuemu_core.fuzz.schedule import Schedule
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.options import MAX_ITERATIONS, Options
from gpuemu_core.model.results import Result

_RECENT = 200  # cases that tell the pace; the first ones, which compile, soon drop out
_ADDED_CASE = 2  # An added case takes about so many times as long as a dealt one.
_ENOUGH_FAILURES = 100  # Without an end, a wrong kernel would fill the disk.
_TOO_SHORT = "the budget of {:g} s ran out"


class Budget:
    """The time runs from when this is made. The campaign ends as one of that many iterations would."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def begin(self, empty: Result, jobs: int) -> None:
        self._asked, self._jobs = int(empty.header.options["iterations"]), jobs
        # A short budget lowers the bar no further than to that of a default campaign.
        self._needed = _with_iterations(empty, min(self._asked, Options.iterations)).needed
        self._times: deque[float] = deque(maxlen=_RECENT)
        self._failures = 0
        self._cut: tuple[int, str] | None = None

    def count(self, case: CaseResult, schedule: Schedule) -> None:
        self._times.append(now := time.monotonic())
        self._failures += case.status == "fail"
        if self._cut is not None:
            return
        pace = (now - self._times[0]) / max(1, len(self._times) - 1)
        to_come = len(schedule.ahead) + _ADDED_CASE * self._jobs * schedule.to_add
        if now + pace * to_come >= self._deadline:
            self._cut = schedule.cut(), f"the budget of {self._seconds:g} s was used"
        elif self._failures >= _ENOUGH_FAILURES and self._asked == MAX_ITERATIONS:
            self._cut = schedule.cut(), f"{_ENOUGH_FAILURES} cases had failed"

    def stop(self, schedule: Schedule) -> str | None:
        """Added cases run even after the time, unless there is no pass for them to complete."""
        is_hopeless = time.monotonic() >= self._deadline and len(schedule.done) < self._needed
        return _TOO_SHORT.format(self._seconds) if is_hopeless else None

    def concluded(self, result: Result) -> Result:
        least = min(self._asked, Options.iterations)
        if self._cut is None or result.stopped:
            return _with_iterations(result, least) if result.stopped else result
        iterations, reason = self._cut
        if iterations == self._asked:
            return result
        result = replace(result, stopped=f"{reason}; --iterations {iterations} runs the same cases")
        is_thin = not result.failed and result.passed < self._needed
        return _with_iterations(result, max(iterations, least) if is_thin else iterations)


def _with_iterations(result: Result, iterations: int) -> Result:
    options = {**result.header.options, "iterations": iterations}
    return replace(result, header=replace(result.header, options=options))
