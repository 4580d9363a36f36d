"""Which cases a campaign runs, and in what order. It follows from the seed and the results alone."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from gpuemu_core.fuzz.accepted_cases import accepted_seeds
from gpuemu_core.inputs.long_sums import FIRST_LONG_SUM
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.coverage import Coverage
from gpuemu_core.model.options import Options
from gpuemu_core.model.seeds import MAX_CONFIGS
from gpuemu_core.model.steps import Step
from gpuemu_core.run.gaps import FIRST_GAP, gap_numbers

# How often a config is offered again after the cases that drew it were rejected or inconclusive.
_CONFIG_RETRIES = 6
_CASES_PER_LONG_SUM = 4
_MOST_AHEAD = 64


class Schedule:
    """Iterate over it, and `record` each step's result before asking for the next.

    `ahead` holds the steps that follow, which are already settled: other processes may start on them.
    """

    def __init__(self, header: Header) -> None:
        self._header = header
        self._asked = int(header.options["iterations"])
        self.ahead: deque[Step] = deque()
        self.done: dict[int, CaseResult] = {}
        self.coverage = Coverage()
        self._has_failed = self._mixes_up_shapes = False
        self._named_sizes: dict[str, tuple[int, ...]] = {}

    def __iter__(self) -> Iterator[Step]:
        for number in range(self._asked):
            # The last may give way to the first call, so it has to know of every failure.
            yield from self._until(0 if number == self._asked - 1 else min(number // 2 + 1, _MOST_AHEAD))
            self.ahead.append(self._step(number))
        yield from self._until(0)
        header, done = self._header, self.done
        for number in itertools.chain(
            self._configs(), self._long_sums(), accepted_seeds(header, done), gap_numbers(header, done)
        ):
            yield self._step(number)

    def record(self, step: Step, case: CaseResult) -> bool:
        """Whether the case counts. An added one that the kernel refused does not."""
        self._has_failed |= case.status == "fail"
        self._mixes_up_shapes |= case.kind in ("crash", "shape")
        if named := case.verdict.details.get("named_sizes"):
            known = self._named_sizes.get(case.dtype, ())
            self._named_sizes[case.dtype] = tuple(dict.fromkeys([*known, *named]))
        if case.coverage is not None:
            self.coverage = Coverage.merged([self.coverage, case.coverage])
        if step.number >= FIRST_GAP and case.status == "rejected":
            return False
        self.done[step.number] = replace(case, coverage=None)
        return True

    def _until(self, left: int) -> Iterator[Step]:
        while len(self.ahead) > left:
            yield self.ahead.popleft()

    def _step(self, number: int) -> Step:
        return Step(
            number,
            records_coverage=True,
            has_failed=self._has_failed,
            mixes_up_shapes=self._mixes_up_shapes,
            named_sizes=dict(self._named_sizes),
        )

    def _configs(self) -> Iterator[int]:
        """One more case for each autotune config that none has judged."""
        totals = {total for case in self.done.values() for _, total in case.configs.values() if total > 1}
        for more in range(_CONFIG_RETRIES * min(max(totals, default=0), MAX_CONFIGS)):
            number = self._asked + more
            judged = [at % MAX_CONFIGS for at, case in self.done.items() if case.is_judged and case.configs]
            if any(number % MAX_CONFIGS % total not in {at % total for at in judged} for total in totals):
                yield number

    def _long_sums(self) -> Iterator[int]:
        """For a kernel that sums in half precision and has not failed."""
        suspected = any("narrow_sums" in case.verdict.details for case in self.done.values())
        if suspected and self._header.options.get("strategy") == Options.strategy:
            for number in range(self._asked // _CASES_PER_LONG_SUM):
                if self._has_failed:
                    return
                yield FIRST_LONG_SUM + number
