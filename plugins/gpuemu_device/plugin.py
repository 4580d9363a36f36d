"""Entry point. Imports no framework."""

import importlib.util
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

from gpuemu_core.sdk.basics import UsageError, hookimpl, missing_extra
from gpuemu_core.sdk.kernels import DEFAULT_ARCH, Session, SessionRequest, find_engines, parse_engine
from gpuemu_device.archs import find_arch


def _is_usable(device: str) -> bool:
    return bool(find_engines(device) and ("torch" in sys.modules or importlib.util.find_spec("torch")))


def _check(request: SessionRequest) -> None:
    find_arch(request.arch)
    if not (isinstance(request.timeout, (int, float)) and request.timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, not {request.timeout!r}")


@hookimpl
def gpuemu_session(request: SessionRequest) -> AbstractContextManager[Session] | None:
    if not _is_usable(request.device):
        return None
    # First, and whole: in a child of `gpuemu run`, this import starts the emulation, which imports ours.
    importlib.import_module("torch")
    if request.device == "cuda":
        from gpuemu_device.sessions.real_gpu import gpu_session

        return gpu_session(request)
    _check(request)
    from gpuemu_device.sessions.emulated import emulated_session

    return emulated_session(request)


@hookimpl
def gpuemu_commands(app: Any) -> None:
    import typer

    # Everything after the script's name is the script's.
    @app.command(context_settings={"allow_interspersed_args": False})  # type: ignore[untyped-decorator]
    def run(
        command: Annotated[
            list[str],
            typer.Argument(metavar="SCRIPT", help="A script, module or .cu program, then its own arguments."),
        ],
        module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
        arch: Annotated[str, typer.Option(help="The GPU to emulate.")] = DEFAULT_ARCH,
        engine: Annotated[str, typer.Option(help="How Triton is run: ttir, ptx, or auto (both).")] = "auto",
        timeout: Annotated[float, typer.Option(help="Seconds that one launch may take.")] = 60.0,
        nvcc: Annotated[
            list[str] | None,
            typer.Option(metavar="FLAGS", help="More flags and sources for a .cu program's compiler."),
        ] = None,
    ) -> None:
        """Run a CUDA-targeted Python script or module, or a CUDA C++ program, without a GPU."""
        request = SessionRequest(arch=arch, engine=parse_engine(engine), timeout=timeout, spans="program")
        _check(request)
        source = Path(command[0])
        for language in () if module else find_engines("emulated"):
            if run_program := language.programs.get(source.suffix.lower()):
                flags, arguments = list(nvcc or ()), command[1:]
                while arguments[:1] == ["--nvcc"] and arguments[1:]:  # no program's own, so it may follow too
                    flags, arguments = [*flags, arguments[1]], arguments[2:]
                raise typer.Exit(run_program(source, arguments, " ".join(flags), request))
        if source.suffix == ".cu" and not module:
            raise missing_extra("What runs a .cu program", "cuda")
        if nvcc:
            raise UsageError(f"--nvcc is for a .cu program, which {command[0]!r} is not")
        if not _is_usable("emulated"):
            raise missing_extra("Triton, PyTorch or llvmlite, which emulation needs,", "triton")
        from gpuemu_device.run import script

        raise typer.Exit(script.run(command[0], command[1:], module=module, request=request))
