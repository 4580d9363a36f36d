"""Entry point. Imports no framework."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpuemu_core.sdk.basics import Capability, hookimpl, probed

if TYPE_CHECKING:
    from pathlib import Path

    import typer

    from gpuemu_core.sdk.campaigns import Gate


@hookimpl
def gpuemu_commands(app: typer.Typer) -> None:
    from gpuemu_lint.command import lint

    app.command()(lint)


@hookimpl
def gpuemu_doctor() -> Iterator[Capability]:
    from gpuemu_lint.tools import versions

    yield probed("lint", versions, "ptxas", "cuobjdump", "nvdisasm")
    yield probed("lint of .cu files", versions, "nvcc")


@hookimpl
def gpuemu_ci_gates(root: Path) -> list[Gate]:
    from gpuemu_lint.ci import gates

    return gates(root)
