"""Running a campaign in as many processes as there is room for, with the result that one would give."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gpuemu_core.base.copies import Origin
from gpuemu_core.base.cores import free_memory, own_cores
from gpuemu_core.base.files import os_errors
from gpuemu_core.base.text import LOG
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.fuzz.team import Outcome, Team
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.options import Job
from gpuemu_core.model.pace import Patience
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.steps import Step
from gpuemu_core.store.failures import Store

if TYPE_CHECKING:
    from gpuemu_core.fuzz.campaign import Campaign

T = TypeVar("T")

_ROOM_FOR_A_CASE = 512 << 20  # beyond what a loaded worker holds
# Fewer cases than this do not repay a worker's start: one that is forked, and one that has to import.
_CASES_PER_COPY, _CASES_PER_PROCESS = 4, 25


class NeedsOneProcess(Exception):
    """A case went wrong beside others, and not by itself. Nothing has been stored yet."""

    def __init__(self, outcome: Outcome) -> None:
        what = (
            outcome if isinstance(outcome, Exception) else f"seed {format_seed(outcome.seed)}, {outcome.kind}"
        )
        super().__init__(
            f"a case went wrong among others but not by itself ({what}). The kernel may keep state, "
            "share a file or be unsteady, so its campaign starts again in one process"
        )


class _Dismissed(Exception):
    pass


class Pool:
    """Used as a `Worker` is, from one thread. With `jobs=None` it takes every core, or up to `most`.

    Failures are held aside until their steps are asked for, so a case that only ran ahead leaves nothing.
    """

    survives_crashes = True
    header: Header

    def __init__(
        self,
        store: Store | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        jobs: int | None = None,
        most: int | None = None,
    ) -> None:
        self._store, self._heartbeat, self._wanted, self._most = store or Store(), heartbeat, jobs, most
        self._holding = self._store.new_holding()
        self._owner, self._is_ending = threading.current_thread(), False
        self._loaded = self._first = Worker(self._store, self._beat)
        self._team: Team | None = None
        self._origin: Origin | None = None
        self._job: Job | None = None
        self._loner: Job | None = None
        self.jobs, self._was_interrupted = 1, False

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def open(self, job: Job) -> Header:
        self._dismiss()
        self._job = job
        self._gather(self._loaded.open(job))
        return self.header

    def adopt(self, campaign: Campaign) -> None:
        """Works on copies of this process, which must be safe to fork. Ctrl-C is then the caller's own."""
        self.survives_crashes = False
        self._loaded.adopt(campaign)
        self._gather(campaign.header)

    def expect(self, steps: Sequence[Step]) -> None:
        if self._team:
            self._team.expect(steps)

    def run(self, step: Step) -> CaseResult:
        if self._was_interrupted:
            self._was_interrupted = False
            raise KeyboardInterrupt
        if self._team is None:
            outcome = self._perform(self._first, step)
        else:
            outcome = self._confirmed(self._team, step, self._team.outcome(step, self._heartbeat))
        if isinstance(outcome, Exception):
            raise outcome
        if outcome.stored:
            self._release(self._holding / str(step.number), Path(outcome.stored))
        return outcome

    def replay(self, path: str) -> CaseResult:
        return self._first.replay(path)

    def start_again(self) -> None:
        """In one fresh process."""
        assert self._job is not None
        self.close()
        self.open(self._job)

    def close(self) -> None:
        self._dismiss()
        self._loaded.close()

    def _release(self, holding: Path, path: Path) -> None:
        """What is stored must be shown, so a Ctrl-C that comes now waits for the next step."""
        with os_errors(f"cannot store {path}"):
            try:
                self._store.release(holding, path)
            except KeyboardInterrupt:
                self._was_interrupted = True
                if (holding / path.name).exists():
                    self._store.release(holding, path)

    def _gather(self, header: Header) -> None:
        self.header, self._has_failed = header, False
        self.jobs = 1 if self._job and self._job == self._loner else self._wanted or self._room()
        if self.jobs > 1:
            origin = self._loaded.origin() if header.device != "cuda" else None
            if origin is None and self._wanted is None:
                self.jobs = min(self.jobs, max(1, header.options["iterations"] // _CASES_PER_PROCESS))
            # An origin runs no case, so that every copy of it is fresh.
            self._origin = origin
            self._first = self._loaded.another(origin) if origin else self._loaded
        self._team = Team(self._first, self.jobs, self._join, self._perform) if self.jobs > 1 else None

    def _room(self) -> int:
        if self.header.device == "cuda":
            return 1  # Whether a large case fits would depend on what the others hold of the GPU's memory.
        memory = free_memory() / (self._loaded.memory + _ROOM_FOR_A_CASE)
        cases = self.header.options["iterations"] / _CASES_PER_COPY
        return max(1, int(min(self._most or own_cores(), memory, cases)))

    def _join(self) -> Worker:
        worker = self._loaded.another(self._origin)
        try:
            # A server may have recorded more shapes by now, but steps bring their own.
            if replace(worker.load(), recorded=self.header.recorded) != self.header:
                raise _Dismissed  # It has found another device, or the source has changed.
        except BaseException:
            worker.close()
            raise
        return worker

    def _perform(self, worker: Worker, step: Step) -> Outcome:
        try:
            return worker.run(step, self._holding / str(step.number))
        except _Dismissed as dismissed:
            worker.close()
            return dismissed
        except Exception as error:  # noqa: BLE001 - `run` raises it when its step's turn comes
            return error

    def _confirmed(self, team: Team, step: Step, outcome: Outcome) -> Outcome:
        """Processes share files, memory and cores, which is no fault of a kernel's."""
        is_first = _is_wrong(outcome) and not self._has_failed
        if not (is_first or _lacked_memory(outcome)):
            return outcome
        with team.resting(self._heartbeat):
            worker, shared = (
                self._loaded.another(self._origin) if self._origin else self._first,
                self._patience,
            )
            worker.patience = Patience() if is_first else shared
            try:
                again = self._perform(worker, step)
            finally:
                worker.patience = shared
                if self._origin:
                    worker.close()
            if isinstance(again, Exception):
                raise again
            if is_first and not _is_wrong(again):
                self._loner = self._job
                raise NeedsOneProcess(outcome)
        self._has_failed |= _is_wrong(again)
        return again

    @property
    def _patience(self) -> Patience:
        return self._loaded.patience

    def _dismiss(self) -> None:
        self._is_ending = True
        try:
            if self._team:
                self._team.close()
            if self._first is not self._loaded:
                self._first.close()
            elif self._team:
                self._loaded.close()  # A process ends with the thread that started it.
        finally:
            self._team, self._first, self._is_ending = None, self._loaded, False
            shutil.rmtree(self._holding, ignore_errors=True)

    def _beat(self) -> None:
        if threading.current_thread() is self._owner:
            if not self._is_ending:
                self._heartbeat()
        elif self._is_ending:
            raise _Dismissed


def one_or_many(pool: Pool, campaign: Callable[[], T]) -> T:
    """`campaign` drives the open pool. It is called again, on one process, if several prove to differ."""
    try:
        return campaign()
    except NeedsOneProcess as difference:
        LOG.warning(difference)
        pool.start_again()
        return campaign()


def _is_wrong(outcome: Outcome) -> bool:
    return isinstance(outcome, Exception) or outcome.status == "fail"


def _lacked_memory(outcome: Outcome) -> bool:
    return (
        isinstance(outcome, CaseResult) and outcome.status == "inconclusive" and "memory" in outcome.message
    )
