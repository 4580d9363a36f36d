"""The thread that judges, and its queue."""

from __future__ import annotations

import collections
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuemu_core.base.errors import one_line
from gpuemu_core.live.budget import BUDGET
from gpuemu_core.live.log import say
from gpuemu_core.live.names import listed
from gpuemu_core.live.privacy import described
from gpuemu_core.model.registration import SUSPENDED
from gpuemu_core.plugin.hooks import hook

# Seconds that an exiting program gives the queue, then the check in progress; and that a fork gives the latter.
_EXIT_WAIT, _CANCEL_WAIT, _FORK_WAIT = 10.0, 5.0, 2.0
# It gives kernels' first checks this long in all, and this long to show each step of progress.
_FIRST_CHECKS_WAIT, _PROGRESS_WAIT = 120.0, 20.0
# A program is idle if it used less than this share of a core over this many seconds.
_IDLE_SHARE, _GLANCE = 0.05, 0.1


class Cancelled(BaseException):
    """The program is exiting. Not an Exception, which the oracle would put down to the reference."""


@dataclass(frozen=True)
class _Job:
    number: int
    run: Callable[[], object]
    first_of: str
    share: float
    cost: Callable[[], float]


class Worker:
    def __init__(self) -> None:
        self._ticks: list[Callable[[], None]] = []
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._working = threading.Lock()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._put_off: collections.deque[_Job] = collections.deque()
        self._current: _Job | None = None
        self._thread: threading.Thread | None = None
        self._added = self._hurried = self._progress = self.held = 0
        self._paused = self._is_idle = self.closed = False
        self._glanced = 0.0, 0.0

    def start(self) -> None:
        """Early: a thread inherits its starter's floating-point mode, and XLA's callbacks flush subnormals."""
        with self._changed:
            if self._thread is None and not self.closed:
                thread = threading.Thread(target=self._serve, name="gpuemu", daemon=True)
                thread.start()
                self._thread = thread

    def reserve(self, nbytes: int, limit: float) -> bool:
        with self._changed:
            if self.held + nbytes > limit:
                return False
            self.held += nbytes
            return True

    def release(self, nbytes: int) -> None:
        with self._changed:
            self.held = max(0, self.held - nbytes)

    def add(
        self,
        run: Callable[[], object],
        first_of: str = "",
        share: float = 0.0,
        cost: Callable[[], float] = float,
    ) -> bool:
        """False if the program is exiting.

        `first_of` names a kernel that, without this job, has parts with no verdict at all. A job with a `share`
        of the time is put off while the program is busy, until the budget has the seconds that it will `cost`.
        """
        self.start()
        with self._changed:
            if self.closed:
                return False
            self._added += 1
            job = _Job(self._added, run, first_of, share, cost)
            (self._put_off if job.share else self._jobs).append(job)
            if not job.share or len(self._put_off) == 1:
                self._changed.notify_all()
            return True

    def hurry(self) -> None:
        """Put off none of the jobs added so far."""
        with self._changed:
            self._hurried = self._added
            self._changed.notify_all()

    def flush(self, timeout: float | None = None) -> bool:
        """Waits for the jobs added so far, not for those that a busy server keeps adding."""
        if threading.current_thread() is self._thread:
            return False
        with self._changed:
            self.hurry()
            wanted = self._added

            def is_done() -> bool:
                oldest = [self._current, *(queue[0] for queue in (self._jobs, self._put_off) if queue)]
                return all(job is None or job.number > wanted for job in oldest)

            return self._changed.wait_for(is_done, timeout)

    def add_tick(self, tick: Callable[[], None]) -> None:
        """It runs on this thread between jobs, and about once a second while there are none."""
        with self._changed:
            if tick not in self._ticks:
                self._ticks.append(tick)
                self._changed.notify_all()

    def stop_if_closed(self) -> None:
        self._progress += 1
        if self.closed:
            raise Cancelled

    def between_parts(self) -> None:
        """For a long check to call often. Raises Cancelled once the program will wait no longer."""
        self.stop_if_closed()
        self._tick()

    def close(self) -> None:
        """A thread that is inside a framework's native code when Python ends can abort the process."""
        if self.closed:
            return
        try:
            if not self.flush(_EXIT_WAIT) and self._finish_first_checks():
                self.flush(_EXIT_WAIT)
        finally:
            with self._changed:
                self.closed, waiting = True, len(self._unfinished())
        if waiting:
            say(
                logging.WARNING,
                f"the program exited with {waiting} calls unchecked; gpuemu.flush() waits for all",
            )
            self.flush(_CANCEL_WAIT)

    def _unfinished(self) -> list[_Job]:
        with self._changed:
            return [*filter(None, [self._current]), *self._jobs, *self._put_off]

    def _finish_first_checks(self) -> bool:
        """True if there were some, and all are now done."""

        def firsts() -> list[str]:
            return [job.first_of for job in self._unfinished() if job.first_of]

        if not (names := firsts()):
            return False
        say(
            logging.WARNING,
            f"not judged yet, so the exit waits for them (Ctrl-C skips this): {listed(names)}",
        )
        deadline, progress = time.monotonic() + _FIRST_CHECKS_WAIT, -1
        with self._changed:
            while firsts() and progress != self._progress and time.monotonic() < deadline:
                progress = self._progress
                self._changed.wait_for(lambda: not firsts(), _PROGRESS_WAIT)
            return not firsts()

    def _serve(self) -> None:
        SUSPENDED.set(True)
        try:
            with self._working:
                hook().gpuemu_worker_started()
        except Exception as error:  # noqa: BLE001 - a plugin must not stop the checks
            say(logging.WARNING, f"a plugin failed as the worker started: {one_line(error)}")
        while True:
            try:
                self._step()
            except Exception as error:  # noqa: BLE001 - without this thread, `raise` mode would wait for ever
                say(logging.ERROR, f"a check was lost: {described(error)}")

    def _step(self) -> None:
        with self._changed:
            job, is_charged = self._next()
            self._current = job
            if job is None:
                self._changed.wait(_GLANCE if self._put_off else 1.0 if self._ticks else None)
        with self._working:
            started = time.perf_counter()
            try:
                if job is not None:
                    job.run()
            finally:
                del job
                if is_charged:
                    BUDGET.caught_up(time.perf_counter() - started)
                with self._changed:
                    self._progress += self._current is not None
                    self._current = None
                    self._changed.notify_all()
            self._tick()

    def _next(self) -> tuple[_Job | None, bool]:
        """And whether its time is taken from a busy program's budget."""
        if self._jobs:
            job = self._jobs[0]
            # One that waits for `flush` must not be overtaken for ever by the samples of a busy server.
            if job.first_of or not self._put_off or self._put_off[0].number > min(job.number, self._hurried):
                return self._jobs.popleft(), False
        if not self._put_off:
            return None, False
        job = self._put_off[0]
        if job.number <= self._hurried or self._program_is_idle():
            return self._put_off.popleft(), False
        return (
            (self._put_off.popleft(), True) if BUDGET.may_catch_up(job.share, job.cost()) else (None, False)
        )

    def _program_is_idle(self) -> bool:
        now, used = time.monotonic(), time.process_time() - time.thread_time()
        if (passed := now - self._glanced[0]) >= _GLANCE:
            # An average over a long quiet spell says nothing of now.
            self._is_idle = passed < 10 * _GLANCE and used - self._glanced[1] < _IDLE_SHARE * passed
            self._glanced = now, used
        return self._is_idle

    def _tick(self) -> None:
        for tick in () if self.closed else self._ticks:
            tick()

    def _pause(self) -> None:
        # A child would inherit whatever locks a check holds, an import's for one.
        if threading.current_thread() is not self._thread:
            self._paused = self._working.acquire(timeout=_FORK_WAIT)

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._working.release()


WORKER = Worker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=WORKER._pause, after_in_parent=WORKER._resume, after_in_child=WORKER._reset)
