"""Places to judge candidates: processes on this machine, or whatever a plugin's executor provides."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from gpuemu_core.base.cores import sharing_cores
from gpuemu_core.base.errors import UsageError
from gpuemu_core.candidates.bench import Bench
from gpuemu_core.plugin.ci import BenchFactory, ExecutorRequest, choose_executor
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.store.failures import Store


def open_benches(request: ExecutorRequest) -> AbstractContextManager[Sequence[BenchFactory]]:
    return choose_executor(request.name, _local, hook().gpuemu_judge_executors())(request)


@contextlib.contextmanager
def _local(request: ExecutorRequest) -> Iterator[Sequence[BenchFactory]]:
    if request.address:
        raise UsageError("--address needs --executor ray")
    jobs = min(request.jobs or 1, request.most)
    with sharing_cores(jobs):
        yield [functools.partial(Bench, Store(request.store))] * jobs
