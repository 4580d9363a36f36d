"""Entry point. Ray is imported only by `--executor ray`."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from gpuemu_core.sdk.basics import Capability, hookimpl, missing_extra

if TYPE_CHECKING:
    from gpuemu_core.sdk.campaigns import ExecutorRequest, LaneFactory


@hookimpl
def gpuemu_ci_executors() -> dict[str, Any]:
    return {"ray": _executor}


@hookimpl
def gpuemu_doctor() -> Iterator[Capability]:
    version = _version()
    yield Capability(
        "ci on Ray", bool(version), f"ray {version}" if version else str(missing_extra("Ray", "ray"))
    )


def _executor(request: ExecutorRequest) -> AbstractContextManager[Sequence[LaneFactory]]:
    if not _version():
        raise missing_extra("Ray", "ray")
    from gpuemu_ray.executor import lanes

    return lanes(request)


def _version() -> str | None:
    try:
        return importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return None
