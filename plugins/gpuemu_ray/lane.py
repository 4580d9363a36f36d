"""A lane whose kernels run on a Ray actor. The driver keeps every result, so a lost actor loses none."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import ray

from gpuemu_core.sdk.basics import HEARTBEAT, UsageError, one_line, read_bytes, write_atomically
from gpuemu_core.sdk.campaigns import MAX_FILE_BYTES, ExecutorRequest, Store
from gpuemu_core.sdk.kernels import CaseResult, Header, Job
from gpuemu_ray.actor import NodeActor

MAX_PROJECT_BYTES = 200 << 20
_ATTEMPTS = 4
_CLOSE_SECONDS = 10


class Seat:
    """A place on the cluster, and the actor that holds it at present."""

    def __init__(self, request: ExecutorRequest) -> None:
        self.request = request
        self.actor: Any = None
        self.is_prepared = False

    def occupy(self) -> Any:
        if self.actor is None:
            self.actor = ray.remote(NodeActor).options(num_cpus=1, num_gpus=self.request.gpus).remote()
        return self.actor

    def vacate(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor, self.is_prepared = None, False

    def tell(self, method: str) -> None:
        """An actor that does not answer is ended, and its worker with it."""
        try:
            if self.actor is not None:
                ray.get(getattr(self.actor, method).remote(), timeout=_CLOSE_SECONDS)
        except ray.exceptions.RayError:
            self.vacate()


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

    def run(self, index: int) -> CaseResult:
        return self._kept(*self._ask("run", index))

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
        for _ in range(_ATTEMPTS):
            try:
                if not self._seat.is_prepared:
                    self._prepare()
                    if action != "open":
                        self._wait(self._seat.actor.open.remote(self._job))
                return self._wait(getattr(self._seat.actor, action).remote(argument))
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), UsageError | RuntimeError):
                    raise UsageError(str(cause)) from None  # The actor is well, and its worker refused.
                self._seat.vacate()
                lost = one_line(error)
        raise UsageError(f"its Ray worker was lost {_ATTEMPTS} times in a row: {lost}")

    def _prepare(self) -> None:
        actor, request = self._seat.occupy(), self._seat.request
        theirs, ours = self._wait(actor.version.remote()), importlib.metadata.version("gpuemu")
        if theirs != ours:
            raise UsageError(f"a Ray node has gpuemu {theirs}, and this machine {ours}")
        if not self._wait(actor.enter.remote(str(request.root), dict(request.sources))):
            files = {name: read_bytes(request.root / name, MAX_FILE_BYTES) for name in request.sources}
            if sum(map(len, files.values())) > MAX_PROJECT_BYTES:
                limit = f"{MAX_PROJECT_BYTES >> 20} MiB"
                raise UsageError(f"the project is over {limit}; check it out at {request.root} on every node")
            self._wait(actor.unpack.remote(files))
        self._seat.is_prepared = True

    def _wait(self, reference: Any) -> Any:
        while True:
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(reference, timeout=HEARTBEAT)
            try:
                self._heartbeat()
            except Exception:
                self._seat.vacate()  # It is busy with what nobody waits for now.
                raise
