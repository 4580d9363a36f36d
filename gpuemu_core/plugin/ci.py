"""What plugins hand to `gpuemu ci` and `judge`: further gates, other places to run kernels, and a report writer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from gpuemu_core.base.errors import unknown
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.options import Job
from gpuemu_core.model.steps import Step

T = TypeVar("T")


@dataclass(frozen=True)
class GateFinding:
    level: Literal["error", "warning"]
    message: str
    file: str = ""  # absolute, or relative to the project
    line: int = 0


@dataclass(frozen=True)
class GateResult:
    status: Literal["pass", "fail", "inconclusive"]
    summary: str
    findings: Sequence[GateFinding] = ()
    unchecked: str = ""  # what a gate that fails could not check besides, which no known failure excuses


@dataclass(frozen=True)
class Gate:
    """A check besides fuzzing. `run` is called in a process of its own, in the project's root.

    If it raises or dies, the gate is reported as one that could not run.
    """

    name: str  # unique, and the same in every clone
    run: Callable[[], GateResult]
    command: str = ""  # runs this check alone


class Lane(Protocol):
    """Somewhere to run one kernel at a time. Used from one thread."""

    header: Header
    survives_crashes: bool

    def open(self, job: Job) -> Header:
        """Load a kernel. Raises UsageError if that fails."""

    def run(self, step: Step) -> CaseResult:
        """Run one case. A failure's snapshot is in the driver's store when this returns."""

    def replay(self, path: str) -> CaseResult:
        """Run the snapshot at this path on the driver."""

    def close(self) -> None:
        """End the kernel's process. The next `open` starts a fresh one."""


# Takes a function to call a few times a second while the lane waits, which raises to abandon the wait.
LaneFactory = Callable[[Callable[[], None]], Lane]


class CandidateBench(Protocol):
    """Somewhere to judge one candidate at a time. Used from one thread."""

    def judge(self, task: Any) -> Any:
        """From the sdk's `Task` to its `Report`, with any failure in the driver's store.

        Raises UsageError if the problem is at fault. After any other exception the bench is closed.
        """

    def close(self) -> None: ...


BenchFactory = Callable[[Callable[[], None]], CandidateBench]  # takes what a LaneFactory takes


@dataclass(frozen=True)
class ExecutorRequest:
    name: str
    root: Path
    store: Path
    sources: Mapping[str, str]  # the project's files, relative to its root, and the SHA-256 of each
    jobs: int | None  # None: as many as fit
    most: int  # more lanes than this would have nothing to do
    gpus: float  # for each lane
    address: str | None = None


def choose_executor(name: str, local: T, offered: Iterable[Mapping[str, T]]) -> T:
    executors = {"local": local} | {key: each for offer in offered for key, each in offer.items()}
    if name not in executors:
        raise unknown("executor", name, executors)
    return executors[name]
