"""A thread for each warm bench, and one that reads ahead of them by a single entry."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence

from gpuemu_core.base.children import HEARTBEAT
from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.candidates.batch.entries import Answer, Entry, bad_input, worker_failed
from gpuemu_core.candidates.tasks import Report, Task
from gpuemu_core.plugin.ci import BenchFactory, CandidateBench


class _Stopped(Exception):
    pass


class Pool:
    """concurrent.futures cannot yield results while its input blocks, nor close a bench on the thread that owns it."""

    def __init__(self, benches: Sequence[BenchFactory]) -> None:
        self.is_stopped = False  # A plain flag, so that a signal handler may set it.
        self._benches = benches
        self._waiting: queue.Queue[Entry | None] = queue.Queue(1)
        self._done: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(2 * len(benches))  # for answers that nobody has taken yet
        self._errors: list[Exception] = []

    def answers(self, entries: Iterable[Entry]) -> Generator[Answer]:
        """As they finish. Once stopped, it still yields those that have. Close it to end the workers."""
        # Nothing can wake a read of standard input, so that thread is not waited for.
        threading.Thread(target=self._feed, args=(entries,), daemon=True).start()
        workers = [threading.Thread(target=self._work, args=(each,), daemon=True) for each in self._benches]
        for worker in workers:
            worker.start()
        try:
            for _ in workers:
                for answer in iter(self._take, None):
                    yield answer
                    self._room.release()
        finally:
            self.is_stopped = True
            for worker in workers:
                worker.join()
        if self._errors:
            raise self._errors[0]

    def _take(self) -> Answer | None:
        while True:  # A signal that lands on another thread is handled only once this one wakes.
            with contextlib.suppress(queue.Empty):
                return self._done.get(timeout=HEARTBEAT)

    def _heartbeat(self) -> None:
        if self.is_stopped:
            raise _Stopped

    def _feed(self, entries: Iterable[Entry]) -> None:
        with contextlib.suppress(_Stopped):
            try:
                for entry in entries:
                    self._offer(entry)
            except _Stopped:
                raise
            except Exception as error:  # noqa: BLE001 - raised by `answers`, after what came before it
                self._errors.append(error)
            for _ in self._benches:
                self._offer(None)

    def _offer(self, entry: Entry | None) -> None:
        while True:
            self._heartbeat()
            with contextlib.suppress(queue.Full):
                return self._waiting.put(entry, timeout=HEARTBEAT)

    def _next(self) -> Entry | None:
        while not self._room.acquire(timeout=HEARTBEAT):
            self._heartbeat()
        while True:
            self._heartbeat()
            with contextlib.suppress(queue.Empty):
                return self._waiting.get(timeout=HEARTBEAT)

    def _work(self, factory: BenchFactory) -> None:
        try:
            with contextlib.suppress(_Stopped), contextlib.closing(_Seat(factory, self._heartbeat)) as seat:
                for entry in iter(self._next, None):
                    work = entry.earlier or entry.work
                    report = seat.judge(work) if isinstance(work, Task) else work
                    self._done.put(entry.answered(report))
        except Exception as error:  # noqa: BLE001 - raised by `answers`
            self._errors.append(error)
            self.is_stopped = True
        finally:
            self._done.put(None)


class _Seat:
    """A bench that starts when it is first needed, and again after it fails."""

    def __init__(self, factory: BenchFactory, heartbeat: Callable[[], None]) -> None:
        self._factory, self._heartbeat = factory, heartbeat
        self._bench: CandidateBench | None = None

    def judge(self, task: Task) -> Report:
        try:
            self._bench = self._bench or self._factory(self._heartbeat)
            report: Report = self._bench.judge(task)
        except UsageError as error:
            return bad_input(error)
        except Exception as error:  # noqa: BLE001 - a defect of ours over one candidate must not end a batch
            self._heartbeat()
            self.close()
            return worker_failed(one_line(error))
        return report

    def close(self) -> None:
        bench, self._bench = self._bench, None
        if bench:
            bench.close()
