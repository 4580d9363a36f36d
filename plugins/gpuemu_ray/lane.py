"""A lane whose kernels run on a Ray actor. The driver keeps every result, so a lost actor loses none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gpuemu_core.sdk.basics import UsageError, read_bytes, write_atomically
from gpuemu_core.sdk.campaigns import MAX_FILE_BYTES, Store
from gpuemu_core.sdk.kernels import CaseResult, Header, Job, Step
from gpuemu_ray.seat import Seat

MAX_PROJECT_BYTES = 200 << 20


class RayLane:
    survives_crashes = True
    header: Header

    def __init__(self, seat: Seat, heartbeat: Callable[[], None]) -> None:
        self._seat, self._heartbeat = seat, heartbeat
        self._store = Store(seat.request.store)
        self._job: Job | None = None

    def open(self, job: Job) -> Header:
        self._job = job
        self.header = cast(Header, self._ask("open", job))
        return self.header

    def run(self, step: Step) -> CaseResult:
        return self._kept(*self._ask("run", step))

    def replay(self, path: str) -> CaseResult:
        return self._kept(*self._ask("replay", read_bytes(Path(path), MAX_FILE_BYTES)))

    def close(self) -> None:
        if self._seat.is_prepared:
            self._seat.tell("close")

    def _kept(self, case: CaseResult, snapshot: bytes | None) -> CaseResult:
        if snapshot is None:
            return case
        path = self._store.path_for(self.header, case.seed)
        try:
            write_atomically(path, snapshot)
        except OSError as error:
            warning = f"failures could not be stored in {self._store.folder}: {error.strerror}"
            return replace(case, verdict=replace(case.verdict, warnings=(*case.verdict.warnings, warning)))
        return replace(case, stored=str(path))

    def _ask(self, action: str, argument: object) -> Any:
        def attempt() -> Any:
            if not self._seat.is_prepared:
                self._prepare()
                if action != "open":
                    self._wait(self._seat.actor.open.remote(self._job))
            return self._wait(getattr(self._seat.actor, action).remote(argument))

        try:
            return self._seat.persist(attempt)
        except RuntimeError as error:
            raise UsageError(str(error)) from None

    def _prepare(self) -> None:
        self._seat.check_version(self._heartbeat)
        actor, request = self._seat.actor, self._seat.request
        if not self._wait(actor.enter.remote(str(request.root), dict(request.sources))):
            files = {name: read_bytes(request.root / name, MAX_FILE_BYTES) for name in request.sources}
            if sum(map(len, files.values())) > MAX_PROJECT_BYTES:
                limit = f"{MAX_PROJECT_BYTES >> 20} MiB"
                raise UsageError(f"the project is over {limit}; check it out at {request.root} on every node")
            self._wait(actor.unpack.remote(files))
        self._seat.is_prepared = True

    def _wait(self, reference: Any) -> Any:
        return self._seat.wait(reference, self._heartbeat)
