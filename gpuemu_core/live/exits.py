"""Having the last word, in the many ways in which a server's process ends without running `atexit`."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class _Process:
    def __init__(self, *, is_forked: bool) -> None:
        self.is_forked, self.has_forked = is_forked, False
        self.has_ended = self.is_ending = self.is_terminated = False
        self.finalizer: Any = None


_callbacks: list[Callable[[], None]] = []
_process = _Process(is_forked=False)


def at_end(callback: Callable[[], None], *, is_late: bool = False) -> None:
    """Runs once in this process, and in each that is forked from it. A late one may be added by another."""
    _hook()
    if callback in _callbacks:
        return
    _callbacks.insert(len(_callbacks) if is_late else 0, callback)
    if not (is_late or _process.has_ended):
        # Ahead of the frameworks that have been imported by now, which checks still need.
        atexit.unregister(_end)
        atexit.register(_end)


def is_asked_for() -> bool:
    """Whoever runs the program has switched checks on, and not only whoever wrote it."""
    values = (os.environ.get(name, "").strip().lower() for name in ("GPUEMU_MODE", "GPUEMU_WATCH"))
    return any(value not in ("", "0", "false", "no", "off", "none") for value in values)


def is_command() -> bool:
    """gpuemu's own command line, which loads kernels for other ends."""
    return "gpuemu.cli" in sys.modules


def is_forked() -> bool:
    return _process.is_forked


def is_worker() -> bool:
    processes = sys.modules.get("multiprocessing.process")
    return is_forked() or (processes is not None and processes.parent_process() is not None)


def has_workers() -> bool:
    starters = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
    return _process.has_forked or (not is_worker() and any(name in sys.modules for name in starters))


def outlast_termination() -> None:
    """For a process that has checks to lose. Call it again in a forked one."""
    # multiprocessing ends its children with os._exit, and forgets their finalizers as they start.
    util = sys.modules.get("multiprocessing.util")
    if util is not None and not (_process.finalizer and _process.finalizer.still_active()):
        _process.finalizer = util.Finalize(None, _end, exitpriority=0)
    # A library that merely decorates its kernels leaves the program's signals alone.
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and (is_asked_for() or is_worker()) and _is_fatal(signal.SIGTERM):
        with contextlib.suppress(ValueError):  # not the main interpreter
            signal.signal(signal.SIGTERM, _terminated)


def _end() -> None:
    if _process.has_ended:
        return
    _process.has_ended = _process.is_ending = True
    try:
        for callback in _callbacks:
            callback()
    finally:
        _process.is_ending = False
        if _process.is_terminated:
            os.kill(os.getpid(), signal.SIGTERM)


def _terminated(number: int, frame: FrameType | None) -> None:
    if signal.getsignal(number) is not _terminated:
        return  # The program has taken the signal over, and only calls the handler that it found.
    signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
    _process.is_terminated = True
    if not _process.has_ended:
        _end()
    elif not _process.is_ending:  # A pool terminates the workers that it has just told to exit.
        os.kill(os.getpid(), number)


def _is_fatal(number: int) -> bool:
    """`signal.getsignal` misses handlers in native code. No signal is fatal to a container's first process."""
    import ctypes

    handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number)
    return not handler and os.getpid() != 1


@functools.cache
def _hook() -> None:
    raise_signal = signal.raise_signal

    @functools.wraps(raise_signal)
    def end_and_raise(number: int, /) -> None:
        # Once it has shut down, uvicorn dies of the signal that stopped it.
        if number in (signal.SIGTERM, signal.SIGINT) and _is_fatal(number):
            _end()
        raise_signal(number)

    signal.raise_signal = end_and_raise
    atexit.register(_end)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_parent=_has_forked, after_in_child=_forked)


def _has_forked() -> None:
    _process.has_forked = True


def _forked() -> None:
    vars(_process).update(vars(_Process(is_forked=True)))
    if signal.getsignal(signal.SIGTERM) is _terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
