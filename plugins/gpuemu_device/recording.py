"""What a session of either kind has seen, and which session each thread is in."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from gpuemu_core.sdk.basics import BuildError, KernelFault, Unsupported, inert, one_line
from gpuemu_core.sdk.kernels import Coverage, DeviceRecord, EngineRun, Launch, Narrowing, SessionRequest
from gpuemu_core.sdk.traces import Trace, Work
from gpuemu_device.archs import Arch
from gpuemu_device.blame import is_engines_own
from gpuemu_device.coverage.tally import Tally
from gpuemu_device.streams.timeline import Timeline

Event = Literal["launch", "engine", "warning", "finding", "not checked"]
NOT_THE_USER = {"torch", "gpuemu_device", "contextlib"}  # engines add their own packages


class Tuning(threading.local):
    """What this thread's autotuner is doing."""

    config: str | None = None
    configs = 1  # how many it could choose from
    in_trial = False
    is_generated = False  # torch.compile wrote the kernel, so muting leaves it on


class Recording:
    """The part of a session that does not depend on the device."""

    def __init__(self, request: SessionRequest, arch: Arch | None) -> None:
        self.request = request
        self.arch = arch  # None on a real GPU
        self.outer = current()
        # Work that is under way as a block begins or ends is still under way in the session around it.
        shared = self.outer.timeline if self.outer and self.outer.arch and request.spans != "case" else None
        self.timeline: Timeline = shared or Timeline()
        self.launches: list[Launch] = []
        self.engine_runs: list[EngineRun] = []
        self.raised: list[KernelFault | Unsupported | BuildError] = []
        self.tell: Callable[[Event, str], None] = lambda event, text: None  # is told as things happen
        self.tuning = Tuning()
        self.unseen = False  # something computed where neither an engine nor torch's dispatcher shows it
        self.results: list[Any] = []  # allocations that the caller collects, which no kernel gets back
        self.computed = False  # a torch op did arithmetic on the device
        self.compiled_code_ran: bool | None = None  # None until a function is called under torch.compile
        self.replayable = False  # some launch could be run again in float64
        self.lost = False  # under a sample, something was not computed, so undefined may only mean unknown
        self.derailed: bytes | None = None  # the state of a generator that has skipped numbers
        self.work: Work | None = None  # the launch under way, if its engine is to give it a log
        self.provisos: list[str] = []
        self._failed_launches: dict[str, str] = {}
        self._narrowings: dict[Narrowing, None] = {}
        self._warnings: dict[str, None] = {}
        self._tally = Tally() if request.records_coverage else None

    @property
    def tally(self) -> Tally | None:
        """Where a launch records its coverage, if it is to. An `emulate()` block's counts for the case around it."""
        if self.tuning.in_trial:
            return None
        return self._tally or (self.outer.tally if self.outer and self.request.spans != "case" else None)

    @property
    def trace(self) -> Trace | None:
        """Likewise where work is kept, if it is to be."""
        if self.tuning.in_trial:
            return None
        return self.request.trace or (
            self.outer.trace if self.outer and self.request.spans != "case" else None
        )

    @property
    def narrowings(self) -> Sequence[Narrowing] | None:
        if self.unseen or not (self.launches or self.computed):
            return None
        return tuple(self._narrowings)

    @property
    def warnings(self) -> Sequence[str]:
        return tuple(self._warnings)

    def record(self) -> DeviceRecord:
        return DeviceRecord(
            launches=tuple(self.launches),
            engine_runs=tuple(self.engine_runs),
            narrowings=self.narrowings,
            findings=tuple(each for each in self.raised if isinstance(each, KernelFault)),
            unchecked=tuple(
                f"it was not checked: {each}" for each in self.raised if isinstance(each, Unsupported)
            ),
            failed_launches=dict(self._failed_launches),
            warnings=self.warnings,
            replayable=self.replayable,
            only_ran_eagerly=self.compiled_code_ran is False and not self.launches,
            coverage=self._tally.coverage() if self._tally else Coverage(),
            provisos=self.provisos[:1],
        )

    def narrow(self, narrowings: Iterable[Narrowing]) -> None:
        if not self.tuning.in_trial:
            self._narrowings.update(dict.fromkeys(narrowings))

    def note(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings[message] = None
            self.tell("warning", message)

    def warn(self, message: str) -> None:
        """A note that also reaches those who never look at the session."""
        if message not in self._warnings:
            self.note(message)
            warnings.warn(f"gpuemu: {inert(message)}", RuntimeWarning, stacklevel=_user_depth())

    def found(self, error: KernelFault | Unsupported) -> KernelFault | Unsupported:
        """Keep what is about to be raised, since the user's code may swallow it. Raise what this returns."""
        if error in self.raised:  # on its way up, through nested attempts
            return error
        if isinstance(error, KernelFault) and self._may_come_of_sampling(error):
            error = Unsupported(f"only a sample was computed at this size, which may be why: {error}")
        event: Event = "not checked"
        text = str(error)
        if isinstance(error, KernelFault):
            event, text = "finding", f"{error.kind}: {error}"
            if config := self.tuning.config:
                error.details["config"] = config
                error.add_note(f"autotune config: {config}")
                text += f" (autotune config: {config})"
        for session in self._concerned():
            session.raised.append(error)
            session.tell(event, text)
        return error

    def _may_come_of_sampling(self, fault: KernelFault) -> bool:
        if self.request.sample is None:
            return False
        is_undefined = fault.kind in ("uninitialised_read", "unwritten") or "race" in fault.details
        return fault.kind == "timeout" or (self.lost and is_undefined)

    def exceeds_sample(self, elements: int) -> bool:
        return self.request.sample is not None and elements > self.request.sample.whole

    @contextmanager
    def attempting(self, kernel: str, *, launches: bool = True) -> Iterator[None]:
        """Goes around anything that an engine does to launch a kernel, or only to prepare for that."""
        try:
            yield
        except (KernelFault, Unsupported) as error:
            if (kept := self.found(error)) is not error:
                raise kept from None
            raise
        except Exception as error:
            if is_engines_own(error):
                raise self.found(
                    Unsupported(f"gpuemu itself failed on {kernel}: {one_line(error)}")
                ) from error
            for session in self._concerned():
                session._failed_launches[kernel] = one_line(error)
            raise
        if launches and not self.tuning.in_trial:
            for session in self._concerned():
                session._failed_launches.pop(kernel, None)

    def launched(self, kernel: str, grid: Sequence[int], constants: Mapping[str, int]) -> None:
        if not self.tuning.in_trial:
            while len(grid) > 1 and grid[-1] == 1:
                grid = grid[:-1]
            tuning = self.tuning
            self.launches.append(
                Launch(kernel, tuple(grid), constants, tuning.config, tuning.configs, tuning.is_generated)
            )
            self.tell("launch", kernel)

    def ran(self, kernel: str, engine: str) -> None:
        self.engine_runs.append(EngineRun(kernel, engine))
        self.tell("engine", f"{engine} {kernel}")

    def run_op(self, call: Any, cuda: bool, run: Callable[[], Any]) -> Any:
        """Each emulated torch op passes here, for a session that takes them down."""
        return run()

    def before_launch(self, again: Callable[[Any], None] | None, arguments: Sequence[Any]) -> None:
        """Likewise each launch. `again` repeats it on other arguments; None if that would do harm."""

    def _concerned(self) -> list[Recording]:
        """This session, and those around it in which its faults count too."""
        return [self, *(self.outer._concerned() if self.outer and self.request.spans != "case" else ())]


@dataclass
class Seat:
    """A thread's innermost session. Without one, it is in whichever the thread that started it shares."""

    session: Recording | None = None
    parent: Seat | None = None

    def shared(self) -> Recording | None:
        session = self.session
        while session and session.request.spans == "block":
            session = session.outer
        return session or (self.parent.shared() if self.parent else None)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.seat = Seat()


this_thread = _Thread()


def current() -> Recording | None:
    seat = this_thread.seat
    return seat.session or seat.shared()


def emulating() -> Recording | None:
    """This thread's innermost session, if that is an emulated one."""
    session = current()
    return session if session is not None and session.arch is not None else None


def unsupported(message: str) -> KernelFault | Unsupported:
    """An error to raise, which is on record by then."""
    session, error = current(), Unsupported(message)
    return session.found(error) if session else error


@contextmanager
def inside(session: Recording) -> Iterator[None]:
    seat = this_thread.seat
    outer, seat.session = seat.session, session
    try:
        yield
    finally:
        seat.session = outer


def user_frame() -> FrameType:
    """The innermost frame on the stack that is not in torch, an engine or this package."""
    return sys._getframe(_user_depth() - 1)


def user_line() -> tuple[str, int]:
    frame = user_frame()
    return frame.f_code.co_filename, frame.f_lineno


def here() -> Callable[[], tuple[str, int]]:
    """The user's line, as work on a stream keeps it."""
    frame: Any = sys._getframe(1)
    while frame.f_back and (
        _package(frame.f_globals.get("__name__")) in NOT_THE_USER or _extends_them(frame)
    ):
        frame = frame.f_back
    line = frame.f_code.co_filename, frame.f_lineno
    return lambda: line


def _extends_them(frame: FrameType) -> bool:
    """Whether it is the `run` of a library's own autotuner, whose class derives from an engine's."""
    bases = type(frame.f_locals.get("self")).__mro__[1:] if frame.f_code.co_name == "run" else ()
    return any("run" in vars(base) and _package(base.__module__) in NOT_THE_USER for base in bases)


@functools.lru_cache(1024)
def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _user_depth() -> int:
    """That frame as a `stacklevel` for the caller."""
    frame: Any = sys._getframe(1)
    depth = 1
    while frame.f_back and _package(frame.f_globals.get("__name__")) in NOT_THE_USER:
        frame, depth = frame.f_back, depth + 1
    return depth
