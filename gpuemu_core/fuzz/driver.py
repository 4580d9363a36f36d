"""Running a campaign's schedule, in this process or in a worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from gpuemu_core.fuzz.schedule import Schedule
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.results import Result
from gpuemu_core.model.steps import Step
from gpuemu_core.run.messages import breaks_the_device


class Runner(Protocol):
    header: Header
    survives_crashes: bool

    def run(self, step: Step) -> CaseResult: ...


def drive(
    runner: Runner,
    on_case: Callable[[CaseResult], None] = lambda case: None,
    stop: Callable[[], str | None] = lambda: None,
) -> Result:
    """`stop` is asked before each case, and gives a reason to end early. Ctrl-C ends early too."""
    schedule, stopped = Schedule(runner.header), None
    try:
        for step in schedule:
            if (stopped := stop()) is not None:
                break
            case = runner.run(step)
            if not schedule.record(step, case):
                continue
            on_case(case)
            recovers = runner.survives_crashes or runner.header.device == "emulated"
            if case.kind == "crash" and breaks_the_device(case.message) and not recovers:
                stopped = "a CUDA error left the GPU unusable in this process; `gpuemu fuzz` survives those"
                break
    except KeyboardInterrupt:
        if not runner.survives_crashes:
            raise
        stopped = "interrupted"
    return Result(schedule.header, list(schedule.done.values()), stopped, schedule.coverage)
