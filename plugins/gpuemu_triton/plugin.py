"""Entry point. Imports no framework."""

import functools
import importlib.util
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Annotated, Any

from gpuemu_core.base.errors import UsageError, missing_extra
from gpuemu_core.model.options import DEFAULT_ARCH
from gpuemu_core.plugin.device import Session, SessionRequest
from gpuemu_core.plugin.hooks import Capability, hookimpl
from gpuemu_triton.host.archs import find_arch

_NEEDED = "Triton, PyTorch or llvmlite, which emulation needs,"


@functools.cache
def _frameworks_installed(device: str = "emulated") -> bool:
    needed = ("torch", "triton") if device == "cuda" else ("torch", "triton", "llvmlite")
    return all(importlib.util.find_spec(name) for name in needed)


def _check(request: SessionRequest) -> None:
    find_arch(request.arch)
    if not (isinstance(request.timeout, (int, float)) and request.timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, not {request.timeout!r}")


@hookimpl
def gpuemu_session(request: SessionRequest) -> AbstractContextManager[Session] | None:
    if not _frameworks_installed(request.device):
        return None
    if request.device == "cuda":
        from gpuemu_triton.host.gpu import gpu_session

        return gpu_session(request)
    _check(request)
    from gpuemu_triton.host.emulated import emulated_session, refuse_interpreter

    refuse_interpreter()
    return emulated_session(request, find_arch(request.arch))


@hookimpl
def gpuemu_live_adapters() -> dict[str, Callable[[], Any]]:
    return {"triton": lambda: importlib.import_module("gpuemu_triton.live.adapter").TritonLive()}


@hookimpl
def gpuemu_doctor() -> Iterable[Capability]:
    if not _frameworks_installed():
        return [Capability("emulator", False, str(missing_extra(_NEEDED, "triton")))]
    from gpuemu_triton.host.doctor import capabilities

    return capabilities()


@hookimpl
def gpuemu_commands(app: Any) -> None:
    import typer

    # Everything after the script's name is the script's.
    @app.command(context_settings={"allow_interspersed_args": False})  # type: ignore[untyped-decorator]
    def run(
        command: Annotated[
            list[str], typer.Argument(metavar="SCRIPT", help="A script or module, then its own arguments.")
        ],
        module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
        arch: Annotated[str, typer.Option(help="The GPU to emulate.")] = DEFAULT_ARCH,
        timeout: Annotated[float, typer.Option(help="Seconds that one launch may take.")] = 60.0,
    ) -> None:
        """Run a CUDA-targeted Python script or module without a GPU."""
        request = SessionRequest(arch=arch, timeout=timeout)
        _check(request)
        if not _frameworks_installed():
            raise missing_extra(_NEEDED, "triton")
        from gpuemu_triton.host import script

        raise typer.Exit(script.run(command[0], command[1:], module=module, request=request))
