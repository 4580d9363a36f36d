"""A bench whose candidates run on a Ray actor. A task that is lost with its actor is sent to the next."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuemu_core.sdk.basics import write_atomically
from gpuemu_core.sdk.campaigns import Report, Store, Task
from gpuemu_ray.seat import Seat


class RayBench:
    def __init__(self, seat: Seat, heartbeat: Callable[[], None]) -> None:
        self._seat, self._heartbeat = seat, heartbeat
        self._store = Store(seat.request.store)

    def judge(self, task: Task) -> Report:
        return self._kept(*self._seat.persist(lambda: self._attempt(task)))

    def close(self) -> None:
        if self._seat.is_prepared:
            self._seat.tell("close")

    def _attempt(self, task: Task) -> Any:
        if not self._seat.is_prepared:
            self._seat.check_version(self._heartbeat)
            self._seat.is_prepared = True
        return self._seat.wait(self._seat.actor.judge.remote(task), self._heartbeat)

    def _kept(self, report: Report, snapshot: bytes | None) -> Report:
        if snapshot is None or report.stored is None:
            return report
        path = self._store.folder / Path(report.stored).name
        try:
            write_atomically(path, snapshot)
        except OSError as error:
            warning = f"the failure could not be stored in {self._store.folder}: {error.strerror}"
            return replace(report, stored=None, replay=None, feedback=(*report.feedback, warning))
        return replace(report, stored=str(path))
