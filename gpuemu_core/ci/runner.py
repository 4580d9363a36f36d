"""One run of the gate, from the project's settings to its result."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

from gpuemu_core.base.errors import UsageError
from gpuemu_core.ci.checking import INTERRUPTED
from gpuemu_core.ci.config import load_config, parse_shard
from gpuemu_core.ci.journal import Journal
from gpuemu_core.ci.lanes import find_executor
from gpuemu_core.ci.model import LABELS, Entry, Run
from gpuemu_core.ci.outputs.text import log
from gpuemu_core.ci.plan import make_plan
from gpuemu_core.ci.provenance import finished
from gpuemu_core.ci.schedule import Schedule
from gpuemu_core.model.pace import parse_budget, parse_jobs
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.plugin.ci import ExecutorRequest
from gpuemu_core.project.settings import load_settings
from gpuemu_core.store.failures import Store


@dataclass(frozen=True)
class Request:
    """As the command line gives it. None leaves a choice to the settings."""

    options: Mapping[str, Any]  # those of a campaign that were given
    budget: str | None = None
    jobs: str | None = None
    shard: str = "1/1"
    strict: bool | None = None
    resume: bool = False
    executor: str = "local"
    address: str | None = None
    gpus: float = 0.0
    gauges: bool = False  # A report may be made of the run, and its figures take more probes.


def run_project(request: Request) -> Run:
    started = time.monotonic()
    settings, store = load_settings(), Store()
    config, shard = load_config(settings), parse_shard(request.shard)
    budget = config.budget if request.budget is None else parse_budget(request.budget)
    jobs = config.jobs if request.jobs is None else parse_jobs(request.jobs)
    executor = find_executor(request.executor)
    if not 0 <= request.gpus < math.inf or (request.gpus > 1 and request.gpus % 1):
        raise UsageError(f"--gpus must be a share of one GPU or a whole number, not {request.gpus:g}")
    given = dict(request.options)
    if request.gpus:
        given.setdefault("device", "cuda")  # Whoever asks for GPUs must not get an emulated pass.
    seed = settings.campaign_options(**given).seed

    with contextlib.chdir(settings.root), mock.patch.dict(os.environ, GPUEMU_DIR=str(store.root)):
        plan = make_plan(settings, config, given, store, shard)
        journal = Journal(store.root, shard, plan.identity)
        if not request.resume:
            journal.clear()
        done = 0

        def announce(entry: Entry) -> None:
            nonlocal done
            done += 1
            log(f"[{done}/{total}] {LABELS[entry.status]} {entry.id} ({entry.seconds:.1f} s)")

        tasks = [task.gauged() if request.gauges else task for task in plan.tasks]
        schedule = Schedule(tasks, journal, budget, announce)
        total = len(schedule.waiting)
        if schedule.resumed:
            log(f"Resuming {schedule.resumed} kernels")
        elif request.resume and journal.refusal:
            log(f"Cannot resume: {journal.refusal}. Starting afresh; stored failures are kept and replayed")
        elif request.resume:
            log("Nothing to resume; starting afresh")
        if total:
            wanted = ExecutorRequest(
                request.executor,
                settings.root,
                store.root,
                plan.sources,
                jobs,
                total,
                request.gpus,
                request.address,
            )
            with executor(wanted) as lanes, _interruptible(schedule):
                schedule.run(lanes)
        entries = schedule.entries()
    if schedule.is_complete:
        journal.clear()
    else:
        log("`gpuemu ci --resume`, with the same options, carries on from here")
    return finished(
        settings.root,
        started,
        entries,
        problems=[*plan.problems, *filter(None, [schedule.interruption])],
        planned=plan.planned,
        shard=shard,
        identity=plan.identity,
        unsearched=plan.unsearched,
        seed=format_seed(seed),
        strict=config.strict if request.strict is None else request.strict,
    )


@contextlib.contextmanager
def _interruptible(schedule: Schedule) -> Iterator[None]:
    """Ctrl-C, or a CI system that cancels the job, ends the run with what it has."""

    def interrupt(number: int, frame: object) -> None:
        schedule.interruption = INTERRUPTED

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
