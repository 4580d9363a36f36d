"""A batch's unit of work, and its answer."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, EXIT_USAGE, UsageError
from gpuemu_core.base.text import inert_json
from gpuemu_core.base.versions import base_versions
from gpuemu_core.candidates.batch.sources import check_problem
from gpuemu_core.candidates.tasks import Report, Settings, Source, Task, exit_status

FORMAT = 1
# The causes that say nothing of a candidate's code. Each may be gone next time, so none is resumed.
BAD_INPUT, UNREADABLE, WORKER_FAILED = "bad_input", "unreadable", "error"
TRANSIENT = (BAD_INPUT, UNREADABLE, WORKER_FAILED)
_GRAVEST_FIRST = (EXIT_FAULT, EXIT_USAGE, EXIT_UNJUDGED, EXIT_PASSED)


@dataclass(frozen=True)
class Entry:
    index: int
    labels: Mapping[str, Any]  # what its answer repeats: the candidate, the problem, a request's id
    work: Task | Report  # a report, if there is nothing to run
    earlier: Report | None = None  # from the run that is resumed

    @functools.cached_property
    def key(self) -> str | None:
        """The same for tasks that must get the same verdict."""
        if not isinstance(task := self.work, Task):
            return None
        parts = [task.problem.text, task.candidate.text, msgspec.to_builtins(task.settings), _version()]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def answered(self, report: Report) -> Answer:
        task = self.work
        hashes = (task.problem.sha256, task.candidate.sha256) if isinstance(task, Task) else None
        return Answer(self.index, self.labels, self.key, report, hashes)


@dataclass(frozen=True)
class Answer:
    index: int
    labels: Mapping[str, Any]
    key: str | None
    report: Report
    hashes: tuple[str, str] | None = None  # of the problem's source and the candidate's, if both were read

    @property
    def status(self) -> int:
        return EXIT_USAGE if self.report.cause == BAD_INPUT else exit_status(self.report.verdict)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self.labels, **msgspec.to_builtins(self.report), "key": self.key}

    def to_line(self) -> str:
        return inert_json(self.to_json())


def gravest(*statuses: int) -> int:
    return min(statuses, key=_GRAVEST_FIRST.index)


def bad_input(why: object) -> Report:
    return Report(verdict="unjudged", reason=" ".join(str(why).splitlines()), cause=BAD_INPUT)


def worker_failed(why: str) -> Report:
    return Report(verdict="unjudged", reason=why, cause=WORKER_FAILED)


def prepare(
    problem: Callable[[], Source], candidate: Callable[[], Source], settings: Settings
) -> Task | Report:
    """Reads both. The problem's fault comes first, since it is never the candidate's."""
    read, unreadable = None, ""
    try:
        read = candidate()
    except UsageError as error:
        unreadable = str(error)
    try:
        check_problem(reference := problem(), read)
    except UsageError as error:
        return bad_input(error)
    if read is None:
        return Report(verdict="broken", reason=unreadable, cause=UNREADABLE, feedback=(unreadable,))
    return Task(reference, read, settings)


@functools.cache
def _version() -> str:
    return base_versions()["gpuemu"]
