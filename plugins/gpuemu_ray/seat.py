"""A place on the cluster, which outlasts the actors that hold it."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import ray

from gpuemu_core.sdk.basics import HEARTBEAT, UsageError, one_line
from gpuemu_core.sdk.campaigns import ExecutorRequest

_ATTEMPTS = 4
_CLOSE_SECONDS = 10


class Seat:
    def __init__(self, request: ExecutorRequest, kind: type) -> None:
        self.request, self._kind = request, kind
        self.actor: Any = None
        self.is_prepared = False

    def occupy(self) -> Any:
        if self.actor is None:
            self.actor = ray.remote(self._kind).options(num_cpus=1, num_gpus=self.request.gpus).remote()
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

    def persist(self, attempt: Callable[[], Any]) -> Any:
        """Tries again on a new actor if this one is lost. Raises RuntimeError if that goes on."""
        for _ in range(_ATTEMPTS):
            try:
                return attempt()
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), UsageError | RuntimeError):
                    raise cause from None  # The actor is well, and its worker refused.
                self.vacate()
                lost = one_line(error)
        raise RuntimeError(f"its Ray worker was lost {_ATTEMPTS} times in a row: {lost}")

    def check_version(self, heartbeat: Callable[[], None]) -> None:
        theirs = self.wait(self.occupy().version.remote(), heartbeat)
        if theirs != (ours := importlib.metadata.version("gpuemu")):
            raise UsageError(f"a Ray node has gpuemu {theirs}, and this machine {ours}")

    def wait(self, reference: Any, heartbeat: Callable[[], None]) -> Any:
        while True:
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(reference, timeout=HEARTBEAT)
            try:
                heartbeat()
            except Exception:
                self.vacate()  # It is busy with what nobody waits for now.
                raise
