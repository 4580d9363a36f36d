"""This machine's cores, and each worker's share of them."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from unittest import mock

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def sharing_cores(jobs: int) -> AbstractContextManager[object]:
    """For starting workers in. Each one's BLAS would otherwise start a thread for every core."""
    limited = jobs > 1 and not any(name in os.environ for name in _THREAD_LIMITS)
    limits = dict.fromkeys(_THREAD_LIMITS if limited else (), str(max(1, cores() // jobs)))
    return mock.patch.dict(os.environ, limits)
