"""Choosing which cases a campaign runs, in this process or in a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from gpuemu_core.fuzz.accepted_cases import accepted_seeds
from gpuemu_core.inputs.long_sums import FIRST_LONG_SUM
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.options import Options
from gpuemu_core.model.results import Result
from gpuemu_core.model.seeds import MAX_CONFIGS
from gpuemu_core.run.gaps import FIRST_GAP, gap_numbers
from gpuemu_core.run.messages import breaks_the_device

# How often a config is offered again after the cases that drew it were rejected or inconclusive.
_CONFIG_RETRIES = 6
_CASES_PER_LONG_SUM = 4


class Runner(Protocol):
    header: Header
    survives_crashes: bool

    def run(self, index: int) -> CaseResult: ...


def drive(
    runner: Runner,
    on_case: Callable[[CaseResult], None] = lambda case: None,
    stop: Callable[[], str | None] = lambda: None,
) -> Result:
    """`stop` is asked before each case, and gives a reason to end early. Ctrl-C ends early too."""
    done: dict[int, CaseResult] = {}
    stopped = None
    try:
        for index in itertools.chain(
            _indices(runner.header, done),
            accepted_seeds(runner.header, done),
            gap_numbers(runner.header, done),
        ):
            if (stopped := stop()) is not None:
                break
            case = runner.run(index)
            if index >= FIRST_GAP and case.status == "rejected":
                continue
            done[index] = case
            on_case(case)
            recovers = runner.survives_crashes or runner.header.device == "emulated"
            if case.kind == "crash" and breaks_the_device(case.message) and not recovers:
                stopped = "a CUDA error left the GPU unusable in this process; `gpuemu fuzz` survives those"
                break
    except KeyboardInterrupt:
        if not runner.survives_crashes:
            raise
        stopped = "interrupted"
    return Result(runner.header, list(done.values()), stopped)


def _indices(header: Header, done: dict[int, CaseResult]) -> Iterator[int]:
    """The cases asked for, then one more for each autotune config that none of them judged.

    If they show a sum in half precision and no failure, long sums follow.
    """
    asked = int(header.options["iterations"])
    yield from range(asked)
    totals = _config_counts(list(done.values()))
    for index in range(asked, asked + _CONFIG_RETRIES * min(max(totals, default=0), MAX_CONFIGS)):
        judged = [at % MAX_CONFIGS for at, case in done.items() if case.is_judged and case.configs]
        if any(index % MAX_CONFIGS % total not in {at % total for at in judged} for total in totals):
            yield index
    suspected = any("narrow_sums" in case.verdict.details for case in done.values())
    if suspected and header.options.get("strategy") == Options.strategy:
        for number in range(asked // _CASES_PER_LONG_SUM):
            if any(case.status == "fail" for case in done.values()):
                return
            yield FIRST_LONG_SUM + number


def _config_counts(cases: Sequence[CaseResult]) -> set[int]:
    return {total for case in cases for _, total in case.configs.values() if total > 1}
