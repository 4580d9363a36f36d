"""What is asked about one candidate, and the answer. Both cross processes as JSON."""

from __future__ import annotations

import hashlib
from typing import Literal

import msgspec

from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED
from gpuemu_core.model.options import DEFAULT_ARCH
from gpuemu_core.model.severity import Severity

ORIGIN = "judge"  # of a stored failure
Word = Literal["correct", "fragile", "wrong", "broken", "cheat", "unjudged"]


class Source(msgspec.Struct, frozen=True):
    name: str  # as it is shown
    text: str  # plain Python, with the line numbers of what the user gave
    path: str | None = None  # absolute, if it came from a file

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


class Settings(msgspec.Struct, frozen=True):
    seed: int = 0
    grad: bool = False
    arch: str = DEFAULT_ARCH
    precision: str | None = None
    timeout: float = 30.0  # seconds for one step of a candidate, such as a call. Compiling is not counted.
    memory: int = 8 << 30  # bytes that a candidate's process may hold


class Task(msgspec.Struct, frozen=True):
    problem: Source
    candidate: Source
    settings: Settings = Settings()


class Report(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Word
    reason: str  # one line
    cause: str | None = None  # a word to count by; docs/judge.md lists them
    severity: Severity | None = None  # of its failure. A cheat has none: its results are beside the point.
    feedback: tuple[str, ...] = ()
    results: Word | None = None  # what a cheat's results alone would have earned
    cases: int = 0  # that were judged
    statuses: dict[str, int] = {}  # how many of all its cases passed, failed, and so on
    kernels: tuple[str, ...] = ()
    sizes: tuple[str, ...] = ()  # that were judged
    true_size: Literal["whole", "sampled", "launched", "not run"] = "not run"
    seed: str | None = None  # of the stored failure
    replay: str | None = None
    stored: str | None = None  # its path
    seconds: float = 0.0
    build_seconds: float = 0.0  # of those, importing the candidate
    memory: int = 0  # the peak of the candidate's process and its examiner's together, in bytes


class Settled(Exception):
    """A verdict that needs no more cases."""

    def __init__(self, verdict: Word, cause: str, reason: str) -> None:
        super().__init__(verdict, cause, reason)
        self.verdict, self.cause, self.reason = verdict, cause, reason

    @property
    def report(self) -> Report:
        return Report(verdict=self.verdict, cause=self.cause, reason=" ".join(self.reason.split()))


def exit_status(verdict: Word) -> int:
    return {"correct": EXIT_PASSED, "unjudged": EXIT_UNJUDGED}.get(verdict, EXIT_FAULT)
