"""Watching Triton's launches on a real GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from gpuemu_device.patches import Patch, around
from gpuemu_device.sessions.real_gpu import GpuSession, watching
from gpuemu_device.torch_cuda import precision
from gpuemu_device.torch_cuda.storage import allocation_of, has_memory, tensors_in
from gpuemu_triton.runtime.coverage import KernelCoverage
from gpuemu_triton.runtime.specialisations import analysed, integer_constants


def _launch(original: Callable[..., Any], function: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
    session = watching()
    if session is None or kwargs.get("warmup"):
        return original(function, *args, grid=grid, **kwargs)
    seen: dict[str, Any] = {}

    def spy(bound: dict[str, Any]) -> Any:
        seen.update(bound=bound, grid=grid(bound) if callable(grid) else grid)
        return seen["grid"]

    kernel = original(function, *args, grid=spy, **kwargs)
    if seen and all(sizes := [int(size) for size in seen["grid"]]):
        session.launched(kernel.name, sizes, integer_constants(kernel.src))
        _account(session, kernel, seen["bound"])
        if tally := session.tally:
            if not hasattr(kernel, "_gpuemu_coverage"):
                kernel._gpuemu_coverage = KernelCoverage(kernel.src, analysed(kernel))
            kernel._gpuemu_coverage.add(tally, sizes, list(seen["bound"].values()), session.tuning.config)
    return kernel


def _account(session: GpuSession, kernel: Any, bound: dict[str, Any]) -> None:
    passed = {
        name: [allocation_of(each) for each in tensors_in([_base(value)]) if has_memory(each)]
        for name, value in bound.items()
    }
    allocations = [each for found in passed.values() for each in found]
    for allocation in allocations:
        allocation.poisoned, allocation.last_kernel = False, kernel.name
    program = analysed(kernel)
    if program is None:
        session.unseen = True
    elif not session.tuning.in_trial:
        session.narrow(program.narrowings)
        # Nothing shows which arguments a real launch reads, so each counts as read.
        precision.consume(session, allocations)
        for name, narrowing in program.rounded_stores.items():
            for allocation in passed.get(name, ()):
                allocation.rounded = narrowing


def _base(value: Any) -> Any:
    return value if isinstance(value, torch.Tensor) else getattr(value, "base", value)


def patches() -> list[Patch]:
    return [around(JITFunction, "run", _launch)]
