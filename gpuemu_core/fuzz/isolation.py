"""Running a campaign in a worker process, so that a crash or a hang costs one case."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

from gpuemu_core.base.children import Ended, Server
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.options import Job, patience_after_hang
from gpuemu_core.model.steps import Step
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.run.messages import breaks_the_device
from gpuemu_core.store.failures import Store

# The emulator times its own launches, with a better message; the worker's clock only backs it up.
_EMULATOR_GRACE = 10.0


class WorkerDied(Exception):
    def __init__(self, verdict: Verdict, in_kernel: bool, from_outside: bool) -> None:
        super().__init__(verdict.message)
        self.verdict, self.in_kernel, self.from_outside = verdict, in_kernel, from_outside


class Worker:
    """One process at a time, started on demand. Use it from one thread; it can serve many jobs in turn."""

    survives_crashes = True
    header: Header

    def __init__(self, store: Store | None = None, heartbeat: Callable[[], None] = lambda: None) -> None:
        """`heartbeat` raises to abandon a wait, even for an import or a reference, which have no timeout."""
        self._store, self._heartbeat = store or Store(), heartbeat
        self._process: Server | None = None
        self._job: Job | None = None
        self._slowest, self._has_hung, self._grace = 0.0, False, _EMULATOR_GRACE
        self._call_first = True
        self._first_ended: dict[str, Any] | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def open(self, job: Job) -> Header:
        self._job, self._slowest, self._has_hung, self._first_ended = job, 0.0, False, None
        self._call_first = True
        self._grace = _EMULATOR_GRACE
        self._load()
        return self.header

    def run(self, step: Step) -> CaseResult:
        return self._case("run", step.to_json())

    def run_seed(self, seed: int) -> CaseResult:
        return self._case("run_seed", seed)

    def replay(self, path: str) -> CaseResult:
        return self._case("replay", path)

    def ask(self, action: str, argument: Any) -> Any:
        """If the kernel takes the worker down, a new one records that as the case's verdict."""
        ended = None
        deaths = 0
        while True:
            if self._process is None:
                self._load()
            try:
                return self._exchange({"do": action, "argument": argument, "ended": ended})
            except WorkerDied as death:
                deaths += 1
                # A first death that may not be the kernel's doing earns the case a second run.
                if death.in_kernel and (deaths > 1 or not death.from_outside):
                    ended = death.verdict.to_json()
                elif deaths > 1:
                    raise UsageError(
                        f"the worker died outside the kernel, perhaps in the reference: {death}"
                    ) from None

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    def _case(self, action: str, argument: Any) -> CaseResult:
        result = CaseResult.from_json(self.ask(action, argument))
        if result.status == "fail":
            self._first_ended = None
        if result.kind == "crash" and breaks_the_device(result.message):
            self.close()
        return result

    def _load(self) -> None:
        assert self._job is not None
        while True:
            request = {"do": "open", "argument": self._job.to_json(), "store": str(self._store.root)}
            first = {"call_first": self._call_first, "ended": self._first_ended}
            try:
                reply = self._exchange({**request, **first}, first_call=True)
            except WorkerDied as death:
                if not death.in_kernel or not self._call_first:
                    raise UsageError(f"loading {self._job.target} killed its process: {death}") from None
                self._call_first = False
                self._first_ended = None if death.from_outside else death.verdict.to_json()
            else:
                self.header = Header.from_json(reply)
                self._grace = _EMULATOR_GRACE if self.header.device == "emulated" else 0.0
                return

    def _exchange(self, request: Mapping[str, Any], first_call: bool = False) -> Any:
        self._process = self._process or Server("gpuemu_core.fuzz.worker", self._heartbeat)
        called_at: float | None = None

        def on_note(is_calling: bool) -> float:
            nonlocal called_at
            if called_at is not None:
                self._slowest = max(self._slowest, time.monotonic() - called_at)
            called_at = time.monotonic() if is_calling else None
            return self._patience(first_call) if is_calling else math.inf

        try:
            return self._process.ask(request, on_note)
        except Ended as ended:
            self.close()
            if ended.status is None:
                verdict = failed(
                    "timeout", f"the kernel did not return within {self._patience(first_call):.3g} s"
                )
                self._has_hung = True
            else:
                verdict = failed("crash", f"the process {ended}")
            # No kernel sends these to itself: somebody stopped the worker, or the system ran out of memory.
            from_outside = ended.status in (-signal.SIGKILL, -signal.SIGTERM)
            raise WorkerDied(verdict, called_at is not None, from_outside) from None

    def _patience(self, first_call: bool) -> float:
        assert self._job is not None
        full = self._job.options.timeout + self._grace
        if not self._has_hung or first_call:
            return full
        return patience_after_hang(full, self._slowest)
