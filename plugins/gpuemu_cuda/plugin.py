"""Entry point. Imports no framework."""

import functools
import importlib.util
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuemu_core.sdk.basics import Capability, can_emulate_here, hookimpl, missing_extra, probed
from gpuemu_core.sdk.kernels import Engine, SessionRequest


@functools.cache
def _installed() -> bool:
    """The compilers are looked for only when something is built."""
    # Other packages bring llvmlite to systems on which the engine cannot run.
    return can_emulate_here() and all(importlib.util.find_spec(name) for name in ("filelock", "llvmlite"))


def _require() -> None:
    if not _installed():
        raise missing_extra("llvmlite or filelock, which CUDA C++ needs,", "cuda")


def _attach(session: Any) -> AbstractContextManager[object]:
    from gpuemu_cuda.extensions.attachment import attached

    return attached(session)


def _run_program(source: Path, arguments: Sequence[str], flags: str, request: SessionRequest) -> int:
    from gpuemu_cuda.programs.running import run

    return run(source, arguments, flags, request)


def _probe() -> str:
    _require()
    from gpuemu_cuda.doctor import probe

    return probe()


@hookimpl
def gpuemu_engines(device: str) -> list[Engine]:
    programs = dict.fromkeys((".cu", ".cpp", ".cc", ".cxx"), _run_program)
    engine = Engine("ptx", _attach, packages=("gpuemu_cuda", "gpuemu_ptx"), programs=programs)
    return [engine] if device == "emulated" and _installed() else []


@hookimpl
def gpuemu_torch_extensions(builder: ModuleType) -> None:
    if _installed():
        from gpuemu_cuda.extensions.builder import take_over

        take_over(builder)


@hookimpl
def gpuemu_doctor() -> Iterable[Capability]:
    return [probed("CUDA C++", _probe)]
