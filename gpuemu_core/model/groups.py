"""Failures grouped by their cause, as far as the runs show one."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import msgspec

from gpuemu_core.base.settings import Count
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.severity import SEVERITIES, Severity

SHOWN_WHOLE, _SHOWN = 3, 10


@dataclass(frozen=True)
class Cause:
    """What a failure shows of where it comes from. None, or no lines, where it does not show that."""

    kind: str
    fault: str | None = None  # logic or precision
    output: str | None = None
    lines: tuple[str, ...] = ()  # the finding's or the store's; several if it is one of them

    @classmethod
    def of(cls, case: CaseResult) -> Cause:
        verdict, details = case.verdict, case.verdict.details
        if "file" in details and "line" in details:
            lines = [f"{PurePath(str(details['file'])).name}:{details['line']}"]
        else:
            lines = details.get("stored_at") or ([case.raised_at] if case.raised_at else [])
        return cls(str(case.kind), verdict.cause, verdict.output, tuple(sorted(lines)))

    @property
    def vagueness(self) -> tuple[int, int]:
        return (not self.fault) + (not self.lines), len(self.lines)

    def covers(self, vaguer: Cause) -> bool:
        """Whether the other says nothing that this one contradicts. Only a wrong output may lack its line."""
        if (vaguer.kind, vaguer.output) != (self.kind, self.output) or vaguer.fault not in (None, self.fault):
            return False
        return not set(vaguer.lines).isdisjoint(self.lines) if vaguer.lines else bool(self.output)

    def __str__(self) -> str:
        output = self.output and f"in {self.output}"
        lines = f"at {' or '.join(self.lines)}" if self.lines else None
        return " ".join(filter(None, [self.kind, output, lines, self.fault and f"({self.fault})"]))


@dataclass(frozen=True)
class Group:
    cause: Cause
    severities: Mapping[Severity, Count]  # how many of its failures have each, worst first
    cases: Sequence[CaseResult]  # The first is the plainest of the worst. A run's JSON may hold only some.

    @property
    def count(self) -> int:
        return sum(self.severities.values())

    @property
    def severity(self) -> Severity:
        return min(self.severities, key=SEVERITIES.index)

    @property
    def urgency(self) -> tuple[int, int]:
        return SEVERITIES.index(self.severity), -self.count

    @property
    def tally(self) -> str:
        parts = ", ".join(f"{count} {severity}" for severity, count in self.severities.items())
        return f"{self.count} failure{'s' * (self.count > 1)}" + f" ({parts})" * (len(self.severities) > 1)

    def __str__(self) -> str:
        return f"[{self.severity}] {self.cause}: {self.tally}"

    def to_json(self) -> dict[str, Any]:
        counts = {"severity": self.severity, "count": self.count, "severities": dict(self.severities)}
        cause = {**vars(self.cause), "lines": list(self.cause.lines)}
        return {**cause, **counts, "seeds": [format_seed(case.seed) for case in self.cases]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], failures: Iterable[CaseResult]) -> Group:
        by_seed = {format_seed(case.seed): case for case in failures}
        first, *others = (by_seed[seed] for seed in data["seeds"])
        return cls(msgspec.convert(data, Cause), data["severities"], [first, *others])


def by_cause(failures: Iterable[CaseResult], telling_size: int = 1) -> list[Group]:
    """Worst first, then largest. A plain case is contiguous, called once, and near `telling_size` elements."""
    shown: dict[Cause, list[CaseResult]] = defaultdict(list)
    for case in failures:
        shown[Cause.of(case)].append(case)
    # A failure that shows less of its cause, as a very large one may, joins the commonest that it fits.
    merged: dict[Cause, list[CaseResult]] = defaultdict(list)
    for cause in sorted(shown, key=lambda each: (each.vagueness, -len(shown[each]), str(each))):
        merged[next((known for known in merged if known.covers(cause)), cause)] += shown[cause]

    def plainness(case: CaseResult) -> tuple[object, ...]:
        size = case.verdict.total or sum(map(math.prod, case.shapes.values()))
        distance = abs(math.log(max(size, 1)) - math.log(telling_size))
        return SEVERITIES.index(_severity(case)), bool(case.layouts), case.history == "primed", distance

    groups = []
    for cause, cases in merged.items():
        cases.sort(key=plainness)
        groups.append(Group(cause, dict(Counter(map(_severity, cases))), cases))
    return sorted(groups, key=lambda group: group.urgency)


def described(groups: Sequence[Group], whole: int = SHOWN_WHOLE) -> list[str]:
    """The plainest case of the first few groups, and a line for each of the next."""
    lines = []
    for group in groups[:whole]:
        lines += str(group.cases[0]).split("\n")
        lines += [f"     {group.tally} with this cause"] * (group.count > 1)
    lines += [f"also {each}, such as {format_seed(each.cases[0].seed)}" for each in groups[whole:_SHOWN]]
    if rest := groups[max(whole, _SHOWN) :]:
        lines.append(f"... and {sum(group.count for group in rest)} failures of other causes")
    return lines


def next_steps(failures: Sequence[CaseResult], said: Sequence[str]) -> list[str]:
    """The commands that say more of stored failures, unless a line has named them already."""
    stored = sum(case.stored is not None for case in failures)
    steps = ["`gpuemu explain SEED` shows the cause"] * all("gpuemu explain" not in line for line in said)
    steps += ["`gpuemu failures` lists every failure"] * (stored > 1)
    return ["; ".join(steps)] if stored and steps else []


def _severity(case: CaseResult) -> Severity:
    return case.verdict.severity or "clear"
