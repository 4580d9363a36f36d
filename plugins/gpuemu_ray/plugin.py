"""Entry point. Ray is imported only by `--executor ray`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from gpuemu_core.sdk.basics import Capability, hookimpl, probed, require_extra

if TYPE_CHECKING:
    from gpuemu_core.sdk.campaigns import ExecutorRequest, LaneFactory


@hookimpl
def gpuemu_ci_executors() -> dict[str, Any]:
    return {"ray": _executor}


@hookimpl
def gpuemu_doctor() -> Iterator[Capability]:
    yield probed("ci on Ray", require_extra, "ray", "ray")


def _executor(request: ExecutorRequest) -> AbstractContextManager[Sequence[LaneFactory]]:
    require_extra("ray", "ray")
    from gpuemu_ray.executor import lanes

    return lanes(request)
