"""Entry point. Ray is imported only by `--executor ray`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from gpuemu_core.sdk.basics import Capability, hookimpl, probed, require_extra

if TYPE_CHECKING:
    from gpuemu_core.sdk.campaigns import BenchFactory, ExecutorRequest, LaneFactory


@hookimpl
def gpuemu_ci_executors() -> dict[str, Any]:
    return {"ray": _lanes}


@hookimpl
def gpuemu_judge_executors() -> dict[str, Any]:
    return {"ray": _benches}


@hookimpl
def gpuemu_doctor() -> Iterator[Capability]:
    yield probed("ci on Ray", require_extra, "ray", "ray")


def _lanes(request: ExecutorRequest) -> AbstractContextManager[Sequence[LaneFactory]]:
    require_extra("ray", "ray")
    from gpuemu_ray.executor import lanes

    return lanes(request)


def _benches(request: ExecutorRequest) -> AbstractContextManager[Sequence[BenchFactory]]:
    require_extra("ray", "ray")
    from gpuemu_ray.executor import benches

    return benches(request)
