"""Which of the calls that gpuemu makes of somebody's code may print, and stop at a breakpoint.

All are made `quietly`. For an `Audience`, the first to take each `own_turn` is shown.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import io
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gpuemu_core.base.audience import Grid, advise, is_worker, tell
from gpuemu_core.base.breakpoints import debugging, skipping_breakpoints, waiting
from gpuemu_core.base.files import short_path
from gpuemu_core.base.libraries import is_library
from gpuemu_core.base.pauses import share_with_forks
from gpuemu_core.base.text import inert

IMPORT, EARLIER_CALL, KERNEL, REFERENCE = "import", "earlier call", "kernel", "reference"
_STDIN, _STDOUT, _STDERR = 0, 1, 2
_QUOTED = 60  # characters of a hidden print
_LIBC = ctypes.CDLL(None)


@dataclass
class _State:
    terminal: dict[int, int] | None = None  # once there is an audience: where a shown call's streams lead
    turns: set[str] = field(default_factory=set)
    program: Grid | None = None
    mode: Literal["usual", "quiet", "shown"] = "usual"
    is_campaign: bool = False
    told: set[str] = field(default_factory=set)  # files whose prints are known to be hidden
    open_line: str | None = None  # the label of a printf that has not ended its line


_state = _State()
_forever = contextlib.ExitStack()
_is_left_alone = contextvars.ContextVar("gpuemu_left_alone", default=False)


def attend(wish: Mapping[str, Any] | None) -> None:
    """In a worker, on each request. From an audience's first wish on, it shows only what they ask for."""
    if wish is None:
        return
    _state.turns, _state.program = set(wish["turns"]), wish["program"] and tuple(wish["program"])
    if _state.terminal is None:
        _state.terminal = {_STDIN: os.dup(_STDIN), **dict.fromkeys((_STDOUT, _STDERR), os.dup(_STDERR))}
        share_with_forks()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A crash would lose the rest.
        sys.stdin = io.TextIOWrapper(_Unhurried(_STDIN, closefd=False), errors="replace")
        _forever.enter_context(_disconnected(_STDIN))  # Nobody would see a hidden call wait for input.
        _forever.enter_context(quietly())


def another_turn(turn: str) -> None:
    if _state.terminal is not None and _state.turns:
        _state.turns.add(turn)


@contextlib.contextmanager
def own_turn(turn: str) -> Iterator[None]:
    if turn not in _state.turns:
        yield
        return
    assert _state.terminal is not None
    _state.turns.remove(turn)
    with _in_mode("shown"), _pointed(_state.terminal), debugging():
        try:
            yield
        finally:
            _end_line()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Prints are hidden, and breakpoints are skipped."""
    if _state.mode != "shown":
        with contextlib.nullcontext() if _is_left_alone.get() else _Hush.needed():
            yield
        return
    stepping = sys.gettrace()  # A debugger must not follow into what nobody sees.
    sys.settrace(None)
    try:
        with _hushed():
            yield
    finally:
        sys.settrace(stepping)


@contextlib.contextmanager
def as_campaign() -> Iterator[None]:
    """Quietly, but for one line that says where the prints have gone."""
    usual, _state.is_campaign = _state.is_campaign, True
    try:
        with quietly():
            yield
    finally:
        _state.is_campaign = usual


@contextlib.contextmanager
def as_in_python() -> Iterator[None]:
    """For a caller who stores no failure, and so cannot see its prints or stop in it by `gpuemu reproduce`."""
    token = _is_left_alone.set(True)
    try:
        yield
    finally:
        _is_left_alone.reset(token)


def is_in_a_call() -> bool:
    """As against a program that runs by itself, whose prints are as on a GPU."""
    return _state.mode != "usual" and threading.get_ident() not in _Hush.bystanders


def is_shown(program: Sequence[int] | None = None) -> bool:
    return _state.mode == "shown" and (program is None or _state.program in (None, tuple(program)))


def note_launch(kernel: str, grid: Grid) -> None:
    if _state.program and is_shown():
        tell("launched", kernel, grid)


def note_hidden_print(file: str, line: int, text: str) -> None:
    if _state.mode == "shown" or file in _state.told:
        return
    if _state.terminal is not None:
        tell("missed", None)
    elif _state.is_campaign:
        quoted = " ".join(text.split())[:_QUOTED]
        advice = "a campaign hides prints; `gpuemu reproduce SEED` shows those of one case"
        advise(f"print {file}", f'{short_path(file)}:{line} prints "{quoted}", and {advice}')
    else:
        return
    _state.told.add(file)


def show_labelled(label: str, texts: Iterable[str]) -> None:
    """What a device prints. Neither making the texts nor writing them is the kernel's time."""
    with waiting():
        if _state.open_line != label:
            _end_line()
        pieces = []
        for piece in re.findall(r".*\n|.+", "".join(texts)):
            text, end, _ = piece.expandtabs().partition("\n")
            pieces.append(inert(text if _state.open_line else f"{label}: {text}") + end)
            _state.open_line = None if end else label
        print("".join(pieces), end="", flush=True)


def _end_line() -> None:
    if _state.open_line:
        _state.open_line = None
        print()


class _Hush:
    """One for all threads, each of which may run a campaign."""

    bystanders: set[int | None] = set()  # noqa: RUF012 - threads that the kernel cannot have started
    callers: Counter[int] = Counter()  # noqa: RUF012 - how deep in it each thread is
    _lock, _stack = threading.Lock(), contextlib.ExitStack()

    @classmethod
    @contextlib.contextmanager
    def needed(cls) -> Iterator[None]:
        thread = threading.get_ident()
        with cls._lock:
            if not cls.callers:
                cls.bystanders = set() if is_worker() else {each.ident for each in threading.enumerate()}
                cls._stack.enter_context(_hushed())
            cls.callers[thread] += 1
            cls.bystanders.discard(thread)
        try:
            yield
        finally:
            with cls._lock:
                cls.callers -= Counter([thread])
                if thread not in cls.callers and not is_worker():
                    cls.bystanders.add(thread)
                if not cls.callers:
                    cls._stack.close()


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if is_worker():  # Native code and a real GPU print too, but another process's streams are not ours.
            stack.enter_context(_disconnected(_STDOUT))
        if sys.stdout and sys.stderr and not isinstance(sys.stdout, _Gate):
            stack.enter_context(_gated("stdout"))
            stack.enter_context(_gated("stderr"))
        stack.enter_context(_in_mode("quiet"))
        stack.enter_context(skipping_breakpoints(has_audience=_state.terminal is not None))
        yield


@contextlib.contextmanager
def _gated(name: Literal["stdout", "stderr"]) -> Iterator[None]:
    usual = getattr(sys, name)
    setattr(sys, name, gate := _Gate(usual, passes_libraries=name == "stderr"))
    try:
        yield
    finally:
        if is_worker() or getattr(sys, name) is gate:  # Or else the user's program has chosen another since.
            setattr(sys, name, usual)


@contextlib.contextmanager
def _in_mode(mode: Literal["quiet", "shown"]) -> Iterator[None]:
    usual, _state.mode = _state.mode, mode
    try:
        yield
    finally:
        _state.mode = usual


@contextlib.contextmanager
def _disconnected(descriptor: int) -> Iterator[None]:
    with open(os.devnull, "r+b", 0) as nowhere, _pointed({descriptor: nowhere.fileno()}):
        yield


@contextlib.contextmanager
def _pointed(wanted: Mapping[int, int]) -> Iterator[None]:
    def point(targets: Mapping[int, int]) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # The user's code may have closed it.
            sys.stdout.flush()
        _LIBC.fflush(None)
        for descriptor, target in targets.items():
            os.dup2(target, descriptor)

    usual = {descriptor: os.dup(descriptor) for descriptor in wanted}
    point(wanted)
    try:
        yield
    finally:
        point(usual)
        for each in usual.values():
            os.close(each)


class _Gate:
    """A stream that drops what is written quietly. Warnings come from libraries, and may pass."""

    def __init__(self, stream: Any, *, passes_libraries: bool) -> None:
        self._stream, self._passes_libraries = stream, passes_libraries

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        # In the user's process, any other thread may be their own.
        if _state.mode != "quiet" or not (is_worker() or threading.get_ident() in _Hush.callers):
            return int(self._stream.write(text) or 0)
        writer = sys._getframe(0)
        while writer.f_back and writer.f_globals.get("__name__") in (__name__, "logging"):
            writer = writer.f_back
        if not is_library(str(writer.f_globals.get("__name__"))):
            note_hidden_print(writer.f_code.co_filename, writer.f_lineno, text)
        elif self._passes_libraries:
            self._stream.write(text)
        return len(text)


class _Unhurried(io.FileIO):
    """Reads no further than it must: the next line may be for a debugger in another process."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(min(-1 if size is None else size, 1))
