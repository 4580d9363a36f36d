"""The person at the terminal: what a process that runs kernels tells them, and what they ask to see."""

from __future__ import annotations

import contextlib
import os
import signal
import termios
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

from gpuemu_core.base.pauses import paused
from gpuemu_core.base.text import remark, visible

Grid = tuple[int, int, int]
Event = Literal[
    "advice",  # a subject, and a line to say once about it
    "missed",  # the place of a breakpoint that was skipped, or None for a print that was hidden
    "launched",  # a kernel of the call that is shown, and its grid
    "paused",  # the process that is at a debugger's prompt, or None if it is printing
    "resumed",
    "quit",
]
_STDIN = 0


class DebuggerQuit(Exception):
    pass


class _Process:
    tell_parent: Callable[[Sequence[Any]], None] | None = None


_advised: set[str] = set()


def report_to(tell_parent: Callable[[Sequence[Any]], None]) -> None:
    _Process.tell_parent = tell_parent


def is_worker() -> bool:
    return _Process.tell_parent is not None


def tell(event: Event, *details: Any) -> None:
    """Only the process that has the terminal can say a thing once, however many workers it has."""
    if _Process.tell_parent is not None:
        _Process.tell_parent([event, *details])
    elif event == "advice" and details[0] not in _advised:
        _advised.add(details[0])
        remark(visible(details[1]))


def advise(subject: str, line: str) -> None:
    tell("advice", subject, line)


class Audience:
    """Somebody who is to see one call of a case. The workers that are given it share standard input."""

    def __init__(self, program: Grid | None = None, *, only: Sequence[str] | None = None) -> None:
        """`only` has the turns to see, in place of all that are offered."""
        self.program, self._only, self._has_seen = program, only, False
        self.has_stopped = self.has_missed = False
        self.has_interfered = False  # They stopped in a call that the verdict rests on.
        self._has_verdict = False
        self.skipped: dict[str, None] = {}  # places of breakpoints
        self.grids: dict[tuple[str, Grid], None] = {}
        self._pause = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._modes = termios.tcgetattr(_STDIN) if os.isatty(_STDIN) else None
        return self

    def __exit__(self, *error: object) -> None:
        self._pause.close()
        if self._modes and self.has_stopped:  # A debugger that is killed leaves the terminal without echo.
            termios.tcsetattr(_STDIN, termios.TCSANOW, self._modes)

    def wants_a_look(self) -> bool:
        """After a quiet search for the failing values: whether to make that call once more, to be shown."""
        self._has_verdict = True
        return self._only is None and not self._has_seen and (self.has_missed or self.program is not None)

    def wish(self, *turns: str, is_last: bool = True) -> dict[str, Any]:
        """For `showing.attend`. Nothing is shown after the last wish, since a case is shown once."""
        granted = [] if self._has_seen else list(turns if self._only is None else self._only)
        self._has_seen |= is_last
        return {"turns": granted, "program": self.program}

    def hear(self, event: Event, *details: Any) -> None:
        if event == "quit":
            raise DebuggerQuit
        if event == "missed":
            self.has_missed = True
            self.skipped |= dict.fromkeys(filter(None, details))
        elif event == "launched":
            self.grids[details[0], tuple(details[1])] = None
        elif event == "resumed":
            self._pause.close()
        elif event == "paused":
            self._pause.enter_context(paused())
            if details[0] is not None:
                self.has_stopped = True
                self.has_interfered |= not self._has_verdict
                self._pause.enter_context(_keys_sent_to(details[0]))
        else:
            tell(event, *details)


@contextlib.contextmanager
def _keys_sent_to(pid: int) -> Iterator[None]:
    """The terminal signals this process alone. After Ctrl-Z, the debugger would go on reading the shell's input."""

    def interrupt(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGINT)

    with handling(signal.SIGINT, interrupt), handling(signal.SIGTSTP, signal.SIG_IGN):
        yield


@contextlib.contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)
