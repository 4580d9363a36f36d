"""Places to run kernels: processes on this machine, or whatever a plugin's executor provides."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from unittest import mock

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.ci.config import cores
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.plugin.ci import ExecutorRequest, LaneFactory
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.store.failures import Store

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

Executor = Callable[[ExecutorRequest], AbstractContextManager[Sequence[LaneFactory]]]


def find_executor(name: str) -> Executor:
    executors: dict[str, Executor] = {"local": _local}
    for offered in hook().gpuemu_ci_executors():
        executors |= offered
    if name not in executors:
        raise unknown("executor", name, executors)
    return executors[name]


@contextlib.contextmanager
def _local(request: ExecutorRequest) -> Iterator[Sequence[LaneFactory]]:
    if request.gpus or request.address:
        raise UsageError("--gpus and --address need --executor ray; here, --device cuda uses the GPU")
    jobs = min(request.jobs or 1, request.most)
    # Every worker's BLAS would otherwise start a thread for each core.
    limited = jobs > 1 and not any(name in os.environ for name in _THREAD_LIMITS)
    limits = dict.fromkeys(_THREAD_LIMITS if limited else (), str(max(1, cores() // jobs)))
    with mock.patch.dict(os.environ, limits):
        yield [functools.partial(Worker, Store(request.store))] * jobs
