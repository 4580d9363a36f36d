"""The thread that judges, and its queue."""

from __future__ import annotations

import atexit
import collections
import os
import sys
import threading
from collections.abc import Callable

from gpuemu_core.base.errors import one_line
from gpuemu_core.live.config import LOG
from gpuemu_core.live.privacy import described
from gpuemu_core.model.registration import SUSPENDED
from gpuemu_core.plugin.hooks import hook

# Seconds that an exiting program gives the queue, then the check in progress; and that a fork gives the latter.
_EXIT_WAIT, _CANCEL_WAIT, _FORK_WAIT = 10.0, 5.0, 2.0


class Cancelled(BaseException):
    """The program is exiting. Not an Exception, which the oracle would put down to the reference."""


class Worker:
    def __init__(self) -> None:
        self.tick: Callable[[], None] | None = (
            None  # run before each job, at exit, and about once a second while idle
        )
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._working = threading.Lock()
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._added = self._done = self.held = 0
        self._paused = self.closed = False

    def start(self) -> None:
        """Early: a thread inherits its starter's floating-point mode, and XLA's callbacks flush subnormals."""
        with self._changed:
            if self._thread is None and not self.closed:
                thread = threading.Thread(target=self._serve, name="gpuemu", daemon=True)
                thread.start()
                self._thread = thread
                # multiprocessing ends its children with os._exit, which skips atexit.
                if (util := sys.modules.get("multiprocessing.util")) is not None:
                    util.Finalize(None, self.close, exitpriority=0)

    def reserve(self, nbytes: int, limit: float) -> bool:
        with self._changed:
            if self.held + nbytes > limit:
                return False
            self.held += nbytes
            return True

    def release(self, nbytes: int) -> None:
        with self._changed:
            self.held = max(0, self.held - nbytes)

    def add(self, job: Callable[[], None]) -> bool:
        """False if the program is exiting."""
        self.start()
        with self._changed:
            if self.closed:
                return False
            self._jobs.append(job)
            self._added += 1
            self._changed.notify_all()
            return True

    def flush(self, timeout: float | None = None) -> bool:
        """Waits for the jobs added so far, not for those that a busy server keeps adding."""
        if threading.current_thread() is self._thread:
            return False
        with self._changed:
            wanted = self._added
            return self._changed.wait_for(lambda: self._done >= wanted, timeout)

    def set_tick(self, tick: Callable[[], None]) -> None:
        with self._changed:
            self.tick = tick
            self._changed.notify_all()

    def stop_if_closed(self) -> None:
        if self.closed:
            raise Cancelled

    def between_parts(self) -> None:
        """For a long check to call often. Raises Cancelled once the program will wait no longer."""
        self.stop_if_closed()

    def close(self) -> None:
        """A thread that is inside a framework's native code when Python ends can abort the process."""
        if self.closed:
            return
        try:
            self.flush(_EXIT_WAIT)
        finally:
            with self._changed:
                self.closed, waiting = True, self._added - self._done
        if waiting:
            LOG.warning("gpuemu: the program exited with %d calls unchecked; call gpuemu.flush()", waiting)
            self.flush(_CANCEL_WAIT)
        if self.tick:
            self.tick()

    def _serve(self) -> None:
        SUSPENDED.set(True)
        try:
            with self._working:
                hook().gpuemu_worker_started()
        except Exception as error:  # noqa: BLE001 - a plugin must not stop the checks
            LOG.warning("gpuemu: a plugin failed as the worker started: %s", one_line(error))
        while True:
            try:
                self._step()
            except Exception as error:  # noqa: BLE001 - without this thread, `raise` mode would wait for ever
                LOG.error("gpuemu: a check was lost: %s", described(error))

    def _step(self) -> None:
        with self._changed:
            if not self._jobs:
                self._changed.wait(1.0 if self.tick else None)
            job = self._jobs.popleft() if self._jobs else None
        with self._working:
            if self.tick and not self.closed:
                self.tick()
            if job is None:
                return
            try:
                job()
            finally:
                del job
                with self._changed:
                    self._done += 1
                    self._changed.notify_all()

    def _pause(self) -> None:
        # A child would inherit whatever locks a check holds, an import's for one.
        if threading.current_thread() is not self._thread:
            self._paused = self._working.acquire(timeout=_FORK_WAIT)

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._working.release()


WORKER = Worker()
atexit.register(WORKER.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=WORKER._pause, after_in_parent=WORKER._resume, after_in_child=WORKER._reset)
