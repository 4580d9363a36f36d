"""This machine's cores and memory, and each worker's share of them."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

_BLAS_LIMITS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")  # torch follows the second
_THREAD_LIMITS = ("OMP_NUM_THREADS", *_BLAS_LIMITS)
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def cores() -> int:
    """Those that this process may run on, and that its container's quota pays for."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:  # Without a limit, the first is "max" or -1.
            count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def own_cores() -> int:
    """Under pytest-xdist, the other workers have their shares."""
    sharers = os.environ.get("PYTEST_XDIST_WORKER_COUNT", "")
    return max(1, cores() // max(1, int(sharers) if sharers.isdecimal() else 1))


def free_memory() -> float:
    """In bytes. Infinite where the system does not say."""
    room = [*(size << 10 for size in _numbers(_PROC / "meminfo", "MemAvailable:")), math.inf]
    for group in _groups("memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        # Not the page cache, which gives way.
        used = _numbers(group / "memory.stat", "(?:anon|total_rss)")
        room += [size - sum(used) for size in limit]
    return min(room)


def resident_memory(pid: int) -> int:
    return sum(_numbers(_PROC / str(pid) / "status", "VmRSS:")) << 10


def sharing_cores(jobs: int) -> AbstractContextManager[object]:
    """For starting workers in. Each one's BLAS would otherwise start a thread for every core."""
    from unittest import mock  # It loads asyncio, which most runs never need.

    limited = jobs > 1 and not any(name in os.environ for name in _THREAD_LIMITS)
    limits = dict.fromkeys(_THREAD_LIMITS if limited else (), str(max(1, cores() // jobs)))
    return mock.patch.dict(os.environ, limits)


def with_one_blas_thread() -> dict[str, str]:
    """An environment in which the order of a long sum does not depend on the number of cores or workers."""
    is_chosen = any(name in os.environ for name in _THREAD_LIMITS)
    return {**dict.fromkeys(() if is_chosen else _BLAS_LIMITS, "1"), **os.environ}


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, in either version of the interface."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _numbers(path: Path, label: str = "") -> list[int]:
    pattern = rf"(?m)^{label}\s+(\d+)" if label else r"-?\d+"
    return [int(number) for number in re.findall(pattern, _text(path))]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return path.read_text()
    return ""
