"""Dealing tasks to lanes, within a time budget."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from gpuemu_core.ci.checking import OUT_OF_TIME, Checker, Progress
from gpuemu_core.ci.gating import run_gate
from gpuemu_core.ci.journal import Journal
from gpuemu_core.ci.model import Entry
from gpuemu_core.ci.plan import Task
from gpuemu_core.ci.summary import summarise
from gpuemu_core.fuzz.driver import Stopped
from gpuemu_core.plugin.ci import LaneFactory


class Schedule:
    """Under a budget each task gets an equal share of the time left, and further turns if some remains."""

    def __init__(
        self, tasks: Sequence[Task], journal: Journal, budget: float | None, on_entry: Callable[[Entry], None]
    ) -> None:
        self._tasks, self._journal, self._on_entry = tasks, journal, on_entry
        self._deadline = time.monotonic() + (budget or math.inf)
        self._entries = {task.entry.id: task.entry for task in tasks if task.is_settled}
        self._progress: dict[str, Progress] = {}
        self.resumed = 0
        for task in tasks:
            if not task.is_settled and not task.entry.is_gate and (earlier := journal.read(task)):
                self.resumed += 1
                if isinstance(earlier, Entry):
                    self._entries[task.entry.id] = earlier
                else:
                    self._progress[task.entry.id] = earlier
        # What has failed before goes first, and what has had a turn goes last.
        self.waiting = sorted(
            (task for task in tasks if task.entry.id not in self._entries),
            key=lambda task: (task.entry.id in self._progress, not task.stored),
        )
        self._running: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._lanes = 1
        self.interruption: str | None = None

    @property
    def is_complete(self) -> bool:
        return len(self._entries) == len(self._tasks)

    def run(self, lanes: Sequence[LaneFactory]) -> None:
        self._lanes = len(lanes)
        with ThreadPoolExecutor(len(lanes), "gpuemu-lane") as pool:
            for lane in [pool.submit(self._serve, make_lane) for make_lane in lanes]:
                lane.result()

    def entries(self) -> list[Entry]:
        return [self._entries.get(task.entry.id) or self._unfinished(task) for task in self._tasks]

    def _unfinished(self, task: Task) -> Entry:
        return summarise(task, replace(self._progress.get(task.entry.id, Progress()), stopped=self._stop()))

    def _stop(self) -> str | None:
        return self.interruption or (OUT_OF_TIME if time.monotonic() >= self._deadline else None)

    def _serve(self, make_lane: LaneFactory) -> None:
        checker = Checker(make_lane, self._stop)
        try:
            while (turn := self._take(checker.module)) is not None:
                task, until = turn
                entry = self._gate(task) if task.entry.is_gate else self._kernel(checker, task, until)
                with self._lock:
                    self._running[task.module] -= 1
                    if entry is None:
                        self.waiting.append(task)
                    else:
                        self._entries[entry.id] = entry
                        self._on_entry(entry)
        except BaseException:
            self.interruption = "gpuemu itself failed"
            raise
        finally:
            checker.close()

    def _take(self, module: str | None) -> tuple[Task, float] | None:
        """The next task and the end of its turn. A lane keeps to its file, and leaves other lanes theirs."""
        with self._lock:
            if self._stop() or not self.waiting:
                return None
            unstarted = [task for task in self.waiting if task.entry.id not in self._progress]
            task = min(
                unstarted or self.waiting[:1],
                key=lambda task: (not task.stored, task.module != module, self._running[task.module]),
            )
            now = time.monotonic()
            share = (
                (self._deadline - now)
                * self._lanes
                / (len(unstarted or self.waiting) + self._running.total())
            )
            self.waiting[:] = [other for other in self.waiting if other is not task]
            self._running[task.module] += 1
            return task, now + share

    def _kernel(self, checker: Checker, task: Task, until: float) -> Entry | None:
        progress = self._progress.setdefault(task.entry.id, Progress())
        checker.check(task, progress, lambda: time.monotonic() > until and bool(self.waiting))
        if progress.stopped:
            self._journal.keep_progress(task, progress)
            return None
        entry = summarise(task, self._progress.pop(task.entry.id))
        if entry.status != "error":  # Its cause may have been mended outside the project.
            self._journal.keep_entry(task, entry)
        return entry

    def _gate(self, task: Task) -> Entry | None:
        def heartbeat() -> None:
            if reason := self._stop():
                raise Stopped(reason)

        started = time.monotonic()
        try:
            entry = run_gate(task, heartbeat)
        except Stopped:
            return None
        return replace(entry, seconds=round(time.monotonic() - started, 3))
