"""What `breakpoint()` and `pdb.set_trace()` do in code that gpuemu calls: nothing, or give an audience a prompt."""

from __future__ import annotations

import bdb
import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any, NoReturn, TypeVar

from gpuemu_core.base.audience import advise, handling, tell
from gpuemu_core.base.files import short_path
from gpuemu_core.base.libraries import is_library
from gpuemu_core.base.pauses import is_paused, paused

_Debugger = TypeVar("_Debugger", bound=bdb.Bdb)


class _Hooks:
    """Every debugger that is built on bdb enters by its `set_trace`."""

    usual: tuple[Any, Any] | None = None  # those of Python, or of the user, while ours are in their place
    has_audience = False
    turn: contextlib.ExitStack | None = None


_skipped: set[tuple[str, int]] = set()


def chosen_debugger() -> str | None:
    """What PYTHONBREAKPOINT names: "0" for no debugger, and None for pdb."""
    chosen = os.environ.get("PYTHONBREAKPOINT")
    return None if chosen in ("", "pdb.set_trace") else chosen


@contextlib.contextmanager
def skipping_breakpoints(*, has_audience: bool = False) -> Iterator[None]:
    def hook(*_: object, **__: object) -> None:
        if chosen_debugger() != "0":
            skip(sys._getframe(1))

    def set_trace(debugger: bdb.Bdb, frame: FrameType | None = None) -> None:
        skip(frame or sys._getframe(1))

    def skip(frame: FrameType) -> None:
        note_skipped(frame.f_code.co_filename, frame.f_lineno)

    _Hooks.has_audience = has_audience
    with _hooked(hook, set_trace):
        yield


def note_skipped(file: str, line: int, *, was_reached: bool = True) -> None:
    if (file, line) in _skipped:
        return
    _skipped.add((file, line))
    place = f"{short_path(file)}:{line}"
    if _Hooks.has_audience:
        tell("missed", place if was_reached else None)
    else:
        advice = "remove it, or run `gpuemu reproduce SEED`, which stops there"
        advise(f"breakpoint {file}:{line}", f"the breakpoint at {place} was skipped; {advice}")


@contextlib.contextmanager
def debugging() -> Iterator[None]:
    """Inside `skipping_breakpoints`, for one call. Stepping ends with it."""
    assert _Hooks.usual is not None
    usual_hook, usual_set_trace = _Hooks.usual

    def set_trace(debugger: bdb.Bdb, frame: FrameType | None = None) -> None:
        frame = frame or sys._getframe(1)
        _step_over_libraries(debugger, _package(frame))
        usual_set_trace(served(debugger), frame)

    if chosen_debugger() not in (None, "0"):
        _notice_other_debuggers()
    tracer = sys.gettrace()
    with _hooked(usual_hook, set_trace), contextlib.ExitStack() as _Hooks.turn:
        try:
            yield
        finally:
            sys.settrace(tracer)
            _Hooks.turn = None


def served(debugger: _Debugger) -> _Debugger:
    """Its prompts stop the clocks, `up` leads to the user's code, and quitting it ends the process."""

    def get_stack(innermost: FrameType, traceback: TracebackType | None) -> tuple[list[Any], int]:
        stack, at = type(debugger).get_stack(debugger, innermost, traceback)
        callers = [each for each in stack[:at] if not _is_library(each[0])]
        return [*callers, *stack[at:]], len(callers)

    changed: dict[str, Any] = {"set_quit": _quit, "get_stack": get_stack}
    if interaction := getattr(type(debugger), "interaction", None):
        changed["interaction"] = at_prompt()(functools.partial(interaction, debugger))
    vars(debugger).update(changed)
    return debugger


@contextlib.contextmanager
def at_prompt() -> Iterator[None]:
    with waiting(os.getpid()), handling(signal.SIGINT, signal.default_int_handler):
        yield


@contextlib.contextmanager
def waiting(prompting: int | None = None) -> Iterator[None]:
    """No timeout counts this time, here or in the process that asks."""
    if is_paused():
        yield
        return
    tell("paused", prompting)
    try:
        with paused():
            yield
    finally:
        tell("resumed")


def _step_over_libraries(debugger: bdb.Bdb, own_package: str) -> None:
    """Or `step` would lead into the emulator at each torch op, and `next` out of the kernel into gpuemu."""

    def stop_here(frame: FrameType) -> bool:
        is_foreign = _is_library(frame) or "-packages/" in frame.f_code.co_filename
        return (_package(frame) == own_package or not is_foreign) and type(debugger).stop_here(
            debugger, frame
        )

    vars(debugger)["stop_here"] = stop_here


def _is_library(frame: FrameType) -> bool:
    """A worker's main module is ours, and generated code has no source to show."""
    package = _package(frame)
    return package == "__main__" or is_library(package) or frame.f_code.co_filename.startswith("<")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _quit() -> NoReturn:
    """An exception could be caught by the kernel, or taken for its crash."""
    sys.stdout.flush()
    tell("quit")
    os._exit(0)


@functools.cache
def _notice_other_debuggers() -> None:
    """One that is not built on bdb shows no prompt of ours, so all the rest of the call counts as one."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "builtins.breakpoint"
            and _Hooks.turn
            and _Hooks.usual
            and arguments[0] is _Hooks.usual[0]
        ):
            _Hooks.turn.enter_context(at_prompt())

    sys.addaudithook(audit)


@contextlib.contextmanager
def _hooked(hook: Callable[..., Any], set_trace: Callable[..., Any]) -> Iterator[None]:
    outer, usual = (sys.breakpointhook, bdb.Bdb.set_trace), _Hooks.usual
    _Hooks.usual = usual or outer
    sys.breakpointhook, bdb.Bdb.set_trace = hook, set_trace  # type: ignore[method-assign]
    try:
        yield
    finally:
        sys.breakpointhook, bdb.Bdb.set_trace = outer  # type: ignore[method-assign]
        _Hooks.usual = usual
