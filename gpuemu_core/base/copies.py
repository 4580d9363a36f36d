"""Servers that are forked from a warm process, and so need not import or compile again."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuemu_core.base.children import Ended, Handle, Link, Note, answer, channel, end_with_parent

_POLL = 0.005
# Their threads serve a terminal, a notebook or a test runner, and no kernel waits for them.
_BYSTANDERS = {"gpuemu_core", "tqdm", "IPython", "ipykernel", "debugpy", "execnet", "pytest_timeout"}
_NOTEBOOK_THREAD = "ZMQbg"
_THREADED_LIBRARY = re.compile(r"/\S*lib[^/\s]*(?:openblas|gomp|iomp5|omp)[^/\s]*\.so\S*")
_THREAD_SETTERS = ("omp", "openblas", "scipy_openblas")
_OMP_PAUSE_HARD = 2


class Copy(Link):
    """A forked server, which leads a group of its own. `wait` is `wait_for` as its parent would run it."""

    def __init__(
        self,
        pid: int,
        ends: Sequence[int],
        wait: Callable[[int, bool], int | None],
        heartbeat: Callable[[], None],
    ) -> None:
        super().__init__(ends, heartbeat)
        self.pid, self._wait = pid, wait

    @classmethod
    def of_this_process(cls, start: Callable[[], Handle], heartbeat: Callable[[], None]) -> Copy:
        return cls(*_fork(start), _wait_for, heartbeat)

    def status(self, wait: float = 0.0) -> int | None:
        deadline = time.monotonic() + wait
        while (status := self._wait(self.pid, False)) is None and time.monotonic() < deadline:
            time.sleep(_POLL)
        return status

    def close(self) -> None:
        for kill in (os.killpg, os.kill):  # It may not have its group yet.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)
        self._wait(self.pid, True)
        super().close()


class Origin:
    """A server that only makes copies of itself, through `serve_copies`. Any thread may ask for one."""

    def __init__(self, server: Link) -> None:
        self._server, self._lock = server, threading.Lock()

    def copy(self, heartbeat: Callable[[], None]) -> Copy:
        """Raises `Ended` if the origin has gone."""
        with self._lock:
            pid = self._server.ask_patiently({"do": "copy"})
            ends, self._server.handed = self._server.handed, []
        return Copy(pid, ends, self._wait, heartbeat)

    def _wait(self, pid: int, reaps: bool) -> int | None:
        with self._lock, contextlib.suppress(Ended):
            status: int | None = self._server.ask_patiently({"do": "wait", "pid": pid, "reaps": reaps})
            return status
        return -signal.SIGKILL  # as the end of its parent does


def serve_copies(request: Mapping[str, Any], note: Note, start: Callable[[], Handle]) -> Any:
    """The origin's side. Each copy calls `start` for its handler."""
    if request["do"] == "wait":
        return _wait_for(request["pid"], request["reaps"])
    gc.freeze()  # A collection would write to every object, and so copy every page.
    pid, ends = _fork(start)
    note(None, ends)
    for descriptor in ends:
        os.close(descriptor)
    return pid


def obstacle_to_forking() -> str | None:
    """What a copy of this process would lack, or would share with it."""
    if sys.platform != "linux" or not Path("/proc/self/task").is_dir():
        return "only Linux shows whether a process is safe to fork"
    for module, name in (("jax", "JAX"), ("tensorflow", "TensorFlow")):
        if module in sys.modules:
            return f"{name} does not survive a fork"
    maps = Path("/proc/self/maps").read_text(errors="replace")
    if "/dev/nvidia" in maps or "/dev/kfd" in maps:
        return "the GPU's driver does not survive a fork"
    if re.search(r"(?m)^\S+ rw.s ", maps):
        return "it holds shared memory, which all copies would write to"
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return "it has started a process, which all copies would talk to"
    if _has_working_threads():
        _end_thread_pools()
        if _has_working_threads():
            return "it has other threads, which a copy would lack"
    return None


def use_one_thread() -> None:
    """For a copy: a pool for every core in each of them would only get in the way."""
    for library in _threaded_libraries():
        for name in (f"{prefix}_set_num_threads{end}" for prefix in _THREAD_SETTERS for end in ("", "64_")):
            if hasattr(library, name):
                getattr(library, name)(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _has_working_threads() -> bool:
    others = {
        ident: frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()
    }
    for frame in others.values():
        stack = (
            str(each.f_globals.get("__package__") or each.f_globals.get("__name__"))
            for each, _ in traceback.walk_stack(frame)
        )
        if _BYSTANDERS.isdisjoint(module.partition(".")[0] for module in stack):
            return True
    threads = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            threads += not (task / "comm").read_text(errors="replace").startswith(_NOTEBOOK_THREAD)
    return threads > len(others) + 1


def _end_thread_pools() -> None:
    """OpenMP and OpenBLAS start theirs again when they next need them."""
    for library in _threaded_libraries():
        if hasattr(library, "omp_pause_resource_all"):
            library.omp_pause_resource_all(_OMP_PAUSE_HARD)
    if not (pid := _fork_quietly()):  # OpenBLAS ends its own at any fork.
        os._exit(0)
    _wait_for(pid, True)
    time.sleep(10 * _POLL)  # An ended thread stays listed for a moment.


def _threaded_libraries() -> list[ctypes.CDLL]:
    libraries = []
    for path in set(_THREADED_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))):
        with contextlib.suppress(OSError):
            libraries.append(ctypes.CDLL(path, os.RTLD_NOLOAD))
    return libraries


def _fork_quietly() -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # They have been looked at.
        return os.fork()


def _fork(start: Callable[[], Handle]) -> tuple[int, list[int]]:
    ours, theirs = channel()
    sys.stdout.flush()
    sys.stderr.flush()
    pid = _fork_quietly()
    for descriptor in theirs if pid else ours:
        os.close(descriptor)
    if pid:
        return pid, ours
    try:
        os.setsid()
        end_with_parent()
        answer(start(), theirs)
    except ConnectionError:
        pass
    except BaseException:  # noqa: BLE001 - nothing may return into the parent's code
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait_for(pid: int, reaps: bool) -> int | None:
    """A child's status, as Popen gives it. Until it is reaped, nobody else can get its number."""
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | (0 if reaps else os.WNOHANG | os.WNOWAIT))
    except ChildProcessError:  # The user's code ignores SIGCHLD.
        return 0
    return ended and (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)
