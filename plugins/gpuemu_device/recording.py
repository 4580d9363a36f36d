"""What a session of either kind has seen, and which session each thread is in."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gpuemu_core.base.errors import KernelFault
from gpuemu_core.model.observation import DeviceRecord, Launch, Narrowing
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_device.archs import Arch

NOT_THE_USER = {"torch", "gpuemu_device", "contextlib"}  # engines add their own packages


class Recording:
    """The part of a session that does not depend on the device."""

    def __init__(self, request: SessionRequest, arch: Arch | None) -> None:
        self.request = request
        self.arch = arch  # None on a real GPU
        self.launches: list[Launch] = []
        self.faults: list[KernelFault] = []  # kept even if the user's code swallows them
        self.in_trial = False
        self.tuning: tuple[str | None, int] = (None, 1)  # the config being launched, and out of how many
        self.unseen = False  # something computed where neither an engine nor torch's dispatcher shows it
        self.results: list[Any] = []  # allocations that the caller collects, which no kernel gets back
        self.computed = False  # a torch op did arithmetic on the device
        self._narrowings: dict[Narrowing, None] = {}
        self._warnings: dict[str, None] = {}

    @property
    def narrowings(self) -> Sequence[Narrowing] | None:
        if self.unseen or not (self.launches or self.computed):
            return None
        return tuple(self._narrowings)

    @property
    def warnings(self) -> Sequence[str]:
        return tuple(self._warnings)

    def record(self) -> DeviceRecord:
        return DeviceRecord(tuple(self.launches), self.narrowings, tuple(self.faults), warnings=self.warnings)

    def narrow(self, narrowings: Iterable[Narrowing]) -> None:
        if not self.in_trial:
            self._narrowings.update(dict.fromkeys(narrowings))

    def note(self, message: str) -> None:
        self._warnings[message] = None

    def warn(self, message: str) -> None:
        """A note that also reaches those who never look at the session."""
        if message not in self._warnings:
            self.note(message)
            warnings.warn(f"gpuemu: {message}", RuntimeWarning, stacklevel=_user_depth())

    def found(self, fault: KernelFault) -> KernelFault:
        self.faults.append(fault)
        return fault

    def launched(self, kernel: str, grid: tuple[int, ...], constants: Mapping[str, int]) -> None:
        if not self.in_trial:
            self.launches.append(Launch(kernel, grid, constants, *self.tuning))


class _Thread(threading.local):
    session: Recording | None = None


_thread = _Thread()


def current() -> Recording | None:
    return _thread.session


def emulating() -> Recording | None:
    """This thread's innermost session, if that is an emulated one."""
    session = _thread.session
    return session if session is not None and session.arch is not None else None


@contextmanager
def inside(session: Recording | None) -> Iterator[None]:
    outer, _thread.session = _thread.session, session
    try:
        yield
    finally:
        _thread.session = outer


def user_frame() -> FrameType:
    """The innermost frame on the stack that is not in torch, an engine or this package."""
    return sys._getframe(_user_depth() - 1)


def user_line() -> tuple[str, int]:
    frame = user_frame()
    return frame.f_code.co_filename, frame.f_lineno


def _user_depth() -> int:
    """That frame as a `stacklevel` for the caller."""
    frame: Any = sys._getframe(1)
    depth = 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in NOT_THE_USER:
        frame, depth = frame.f_back, depth + 1
    return depth
