"""Running a campaign's schedule, in this process or in workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from gpuemu_core.base.lingering import many_calls
from gpuemu_core.fuzz.budget import Budget
from gpuemu_core.fuzz.ledger import Ledger
from gpuemu_core.fuzz.schedule import Schedule
from gpuemu_core.fuzz.sharing import Sharing
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.results import Result
from gpuemu_core.model.steps import Step
from gpuemu_core.run.messages import breaks_the_device

INTERRUPTED = "interrupted"


class Stopped(Exception):
    """A runner abandons its case, and the campaign ends with what it has. The message says why."""


class Runner(Protocol):
    """One with several processes also has `jobs`, and `expect`, which is told of the steps to come."""

    header: Header
    survives_crashes: bool

    def run(self, step: Step) -> CaseResult: ...


@many_calls()
def drive(
    runner: Runner,
    on_case: Callable[[CaseResult], None] = lambda case: None,
    stop: Callable[[], str | None] = lambda: None,
    budget: Budget | None = None,
) -> Result:
    """`stop` is asked before each case, and gives a reason to end early. Ctrl-C ends early too."""
    schedule, ledger, shared, stopped = Schedule(runner.header), Ledger(), Sharing(), None
    expect: Callable[[Sequence[Step]], None] = getattr(runner, "expect", lambda steps: None)
    in_hand: dict[int, CaseResult] = {}  # A stored failure is shown, even if Ctrl-C comes as it is recorded.
    if budget:
        budget.begin(Result(runner.header, []), getattr(runner, "jobs", 1))
    try:
        for settled in schedule:
            if (stopped := stop() or (budget.stop(schedule) if budget else None)) is not None:
                break
            steps = [ledger.allow(each) for each in (settled, *schedule.ahead)]
            expect(steps)
            case = runner.run(step := steps[0])
            in_hand = {step.number: case} if case.status == "fail" else {}
            ledger.settle(step, case.left)
            if not schedule.record(step, shared(replace(case, left=None))):
                continue
            on_case(case)
            if budget:
                budget.count(case, schedule)
            recovers = runner.survives_crashes or runner.header.device == "emulated"
            if case.kind == "crash" and breaks_the_device(case.message) and not recovers:
                stopped = "a CUDA error left the GPU unusable in this process; `gpuemu fuzz` survives those"
                break
    except Stopped as reason:
        stopped = str(reason)
    except KeyboardInterrupt:
        if not runner.survives_crashes:
            raise
        stopped = INTERRUPTED
    late = [case.alone() for number, case in in_hand.items() if number not in schedule.done]
    result = Result(schedule.header, [*schedule.done.values(), *late], stopped, schedule.coverage)
    return budget.concluded(result) if budget else result
