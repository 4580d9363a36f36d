"""Running a campaign in a worker process, so that a crash or a hang costs one case."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuemu_core.base.audience import Audience
from gpuemu_core.base.children import Ended, Link, Server
from gpuemu_core.base.copies import Copy, Origin
from gpuemu_core.base.cores import resident_memory, with_one_blas_thread
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.showing import IMPORT
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.options import Job
from gpuemu_core.model.pace import Patience
from gpuemu_core.model.steps import Step
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.run.messages import breaks_the_device
from gpuemu_core.store.failures import Store

if TYPE_CHECKING:
    from gpuemu_core.fuzz.campaign import Campaign

# The emulator times its own launches, with a better message; the worker's clock only backs it up.
_EMULATOR_GRACE = 10.0
# A compiler may keep code for every shape, so a process that has grown this much since it was warm is replaced.
_WARM_STEPS, _MOST_GROWTH = 100, 192 << 20
_MODULE = "gpuemu_core.fuzz.worker"


class WorkerDied(Exception):
    def __init__(self, verdict: Verdict, in_kernel: bool, from_outside: bool) -> None:
        super().__init__(verdict.message)
        self.verdict, self.in_kernel, self.from_outside = verdict, in_kernel, from_outside


class Worker:
    """One process at a time, started on demand. Use it from one thread; it can serve many jobs in turn."""

    survives_crashes = True
    header: Header

    def __init__(
        self,
        store: Store | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        *,
        audience: Audience | None = None,
        holding: Path | None = None,
    ) -> None:
        """`heartbeat` raises to abandon a wait, even for an import or a reference, which have no timeout.

        `holding` is as for `run`, and takes the failures of `run_seed` and `replay`.
        """
        self.audience, self.holding = audience, holding
        self._store, self._heartbeat = store or Store(), heartbeat
        self._process: Link | None = None
        self._origin: Origin | None = None
        self._begin(None, 0.0)

    def _begin(self, job: Job | None, timeout: float) -> None:
        self._job, self._timeout, self._grace = job, timeout, _EMULATOR_GRACE
        self.patience, self._call_first = Patience(), True
        self._steps = self._warm_memory = 0
        self._first_ended: dict[str, Any] | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def open(self, job: Job, shown: Sequence[str] = ()) -> Header:
        """Here and below, `shown` names the turns that the audience is to see."""
        self._begin(job, job.options.timeout)
        return self.load(shown)

    def adopt(self, campaign: Campaign) -> None:
        """Its process is a copy of this one, so the kernel need have no name."""
        from gpuemu_core.fuzz.worker import handler_for  # Only a worker needs what this imports.

        self._begin(None, campaign.subject.options.timeout)
        campaign.warm()
        self._process = Copy.of_this_process(functools.partial(handler_for, campaign), self._heartbeat)
        self._take(campaign.header)

    def origin(self) -> Origin | None:
        """The loaded process, to make copies of, if that is safe."""
        assert self._process is not None
        is_adopted = self._job is None
        return Origin(self._process) if is_adopted or self._process.ask({"do": "can_fork"}) else None

    def another(self, origin: Origin | None) -> Worker:
        """For the same job, with the same patience and the same knowledge of the first call."""
        other = copy.copy(self)
        other._process, other._origin = None, origin
        return other

    @property
    def memory(self) -> int:
        return resident_memory(self._process.pid) if self._process else 0

    def run(self, step: Step, holding: Path | None = None) -> CaseResult:
        """With `holding`, a failure is put there, and is in the store once that has released it."""
        result = self._case("run", step.to_json(), holding)
        self._steps += 1
        if self._steps == _WARM_STEPS:
            self._warm_memory = self.memory
        elif self._steps > _WARM_STEPS and self.memory > self._warm_memory + _MOST_GROWTH:
            self.close()
        return result

    def run_seed(self, seed: int, shown: Sequence[str] = ()) -> CaseResult:
        return self._case("run_seed", seed, self.holding, shown)

    def replay(self, path: str, shown: Sequence[str] = ()) -> CaseResult:
        return self._case("replay", path, self.holding, shown)

    def ask(self, action: str, argument: Any, **more: Any) -> Any:
        """If the kernel takes the worker down, a new one records that as the case's verdict."""
        ended = None
        deaths = 0
        while True:
            if self._process is None:
                self.load()
            try:
                return self._exchange({"do": action, "argument": argument, "ended": ended, **more})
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

    def load(self, shown: Sequence[str] = ()) -> Header:
        self._steps = 0
        if self._origin is not None:
            with contextlib.suppress(Ended):
                self._process = self._origin.copy(self._heartbeat)
                return self.header
        if self._job is None:
            raise UsageError("the process from which the workers are forked was killed")
        while True:
            request = {"do": "open", "argument": self._job.to_json(), "store": str(self._store.root)}
            first = {"call_first": self._call_first, "ended": self._first_ended}
            wish = self.audience and self.audience.wish(IMPORT, *shown, is_last=False)
            try:
                self._take(
                    Header.from_json(self._exchange({**request, **first, "wish": wish}, first_call=True))
                )
            except WorkerDied as death:
                if not death.in_kernel or not self._call_first:
                    raise UsageError(f"loading {self._job.target} killed its process: {death}") from None
                self._call_first = False
                self._first_ended = None if death.from_outside else death.verdict.to_json()
            else:
                return self.header

    def _take(self, header: Header) -> None:
        self.header, self._grace = header, _EMULATOR_GRACE if header.device == "emulated" else 0.0

    def _case(
        self, action: str, argument: Any, holding: Path | None, shown: Sequence[str] = ()
    ) -> CaseResult:
        wish = self.audience and self.audience.wish(*shown, is_last=bool(shown))
        result = CaseResult.from_json(self.ask(action, argument, holding=holding and str(holding), wish=wish))
        if result.status == "fail":
            self._first_ended = None
        if result.kind == "crash" and breaks_the_device(result.message):
            self.close()
        return result

    def _exchange(self, request: Mapping[str, Any], first_call: bool = False) -> Any:
        self._process = self._process or Server(
            _MODULE, self._heartbeat, with_one_blas_thread(), self.audience
        )
        # As it stands now: a later case in another process may hang meanwhile.
        patience = Patience() if first_call else copy.copy(self.patience)
        called_at: float | None = None
        limit = longest = 0.0

        def on_note(slowness: int) -> float:
            nonlocal called_at, limit, longest
            if called_at is not None:
                longest = max(longest, time.monotonic() - called_at)
            called_at = time.monotonic() if slowness else None
            limit = patience.limit(self._timeout) * slowness
            limit += min(self._grace, limit) if patience.has_hung else self._grace
            return limit if slowness else math.inf

        try:
            reply = self._process.ask({**request, "patience": vars(patience)}, on_note)
        except Ended as ended:
            self.close()
            if ended.status is None:
                verdict = failed("timeout", f"the kernel did not return within {limit:.3g} s")
                self.patience.learn(longest, hung=True)
            else:
                verdict = failed("crash", f"the process {ended}")
            # No kernel sends these to itself: somebody stopped the worker, or the system ran out of memory.
            from_outside = ended.status in (-signal.SIGKILL, -signal.SIGTERM)
            raise WorkerDied(verdict, called_at is not None, from_outside) from None
        self.patience.learn(longest, hung=isinstance(reply, dict) and reply.get("kind") == "timeout")
        return reply
