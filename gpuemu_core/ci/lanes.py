"""Places to run kernels: processes on this machine, or whatever a plugin's executor provides."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from gpuemu_core.base.errors import UsageError
from gpuemu_core.fuzz.pool import Pool
from gpuemu_core.plugin.ci import ExecutorRequest, LaneFactory, choose_executor
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.store.failures import Store

Executor = Callable[[ExecutorRequest], AbstractContextManager[Sequence[LaneFactory]]]


def find_executor(name: str) -> Executor:
    return choose_executor(name, _local, hook().gpuemu_ci_executors())


@contextlib.contextmanager
def _local(request: ExecutorRequest) -> Iterator[Sequence[LaneFactory]]:
    if request.gpus or request.address:
        raise UsageError("--gpus and --address need --executor ray; here, --device cuda uses the GPU")
    jobs = request.jobs or 1
    lanes = min(jobs, request.most)
    # With fewer kernels than jobs, each campaign gets several processes.
    yield [functools.partial(Pool, Store(request.store), most=jobs // lanes)] * lanes
