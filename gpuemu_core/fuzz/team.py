"""Several workers on one campaign's steps, each with a thread that waits for it."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from gpuemu_core.base.children import HEARTBEAT
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.steps import Step

Outcome = CaseResult | Exception  # An error counts only when its step's turn comes.


class Team:
    """Steps start in the order in which they are expected. A member joins when there is work for it.

    `join` gives a worker that is ready, or raises. `perform` runs a step on one.
    """

    def __init__(
        self, first: Worker, size: int, join: Callable[[], Worker], perform: Callable[[Worker, Step], Outcome]
    ) -> None:
        self._first, self._size, self._join, self._perform = first, size, join, perform
        self._lock = threading.Lock()
        self._has_work, self._has_news = threading.Condition(self._lock), threading.Condition(self._lock)
        self._waiting: deque[Step] = deque()
        self._running: set[int] = set()
        self._outcomes: dict[int, Outcome] = {}
        self._threads: list[threading.Thread] = []
        self._is_paused = self._is_over = False

    def expect(self, steps: Sequence[Step]) -> None:
        with self._lock:
            begun = self._running | self._outcomes.keys()
            self._waiting = deque(step for step in steps if step.number not in begun)
            self._has_work.notify(len(self._waiting))
            while len(self._threads) < min(self._size, len(self._waiting) + len(self._running)):
                arguments = (None if self._threads else self._first,)
                thread = threading.Thread(target=self._work, args=arguments, name="gpuemu-team", daemon=True)
                thread.start()
                self._threads.append(thread)

    def outcome(self, step: Step, heartbeat: Callable[[], None]) -> Outcome:
        with self._lock:
            is_expected = (
                step.number in self._running or step.number in self._outcomes or step in self._waiting
            )
        if not is_expected:
            self.expect([step])
        self._wait_until(lambda: step.number in self._outcomes, heartbeat)
        with self._lock:
            return self._outcomes.pop(step.number)

    @contextlib.contextmanager
    def resting(self, heartbeat: Callable[[], None]) -> Iterator[None]:
        """Inside, no member runs anything."""
        with self._lock:
            self._is_paused = True
        self._wait_until(lambda: not self._running, heartbeat)
        yield
        with self._lock:
            self._is_paused = False
            self._has_work.notify_all()

    def close(self) -> None:
        """A member that is busy ends when its worker's heartbeat raises. The first worker stays open."""
        with self._lock:
            self._is_over = True
            self._has_work.notify_all()
        for thread in self._threads:
            thread.join()

    def _wait_until(self, is_so: Callable[[], bool], heartbeat: Callable[[], None]) -> None:
        while True:
            with self._lock:
                if self._has_news.wait_for(is_so, HEARTBEAT):
                    return
            heartbeat()

    def _work(self, given: Worker | None) -> None:
        try:
            worker = given or self._join()
        except Exception:  # noqa: BLE001 - as when a module holds a port or a lock; the others do its share
            return
        with contextlib.nullcontext() if given else worker:
            while (step := self._next()) is not None:
                outcome = self._perform(worker, step)
                with self._lock:
                    self._running.remove(step.number)
                    self._outcomes[step.number] = outcome
                    self._has_news.notify()

    def _next(self) -> Step | None:
        with self._lock:
            self._has_work.wait_for(lambda: self._is_over or (self._waiting and not self._is_paused))
            if self._is_over:
                return None
            self._running.add((step := self._waiting.popleft()).number)
            return step
