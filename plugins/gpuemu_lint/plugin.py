"""Entry point. Imports no framework."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpuemu_core.sdk.basics import Capability, UsageError, hookimpl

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
    from gpuemu_lint.tools import find_all

    for name, needs in (("lint", ("ptxas", "cuobjdump", "nvdisasm")), ("lint of .cu files", ("nvcc",))):
        try:
            found = [find_all(tool)[0] for tool in needs]
        except UsageError as error:
            yield Capability(name, False, str(error))
        else:
            yield Capability(name, True, ", ".join(f"{tool.name} {tool.version}" for tool in found))


@hookimpl
def gpuemu_ci_gates(root: Path) -> list[Gate]:
    from gpuemu_lint.ci import gates

    return gates(root)
