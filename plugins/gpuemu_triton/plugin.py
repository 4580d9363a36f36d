"""Entry point. Imports no framework."""

import functools
import importlib.util
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from gpuemu_core.sdk.basics import Capability, hookimpl, missing_extra
from gpuemu_core.sdk.kernels import Engine, Preset

_NEEDED = "Triton, PyTorch or llvmlite, which emulating Triton needs,"


@functools.cache
def _frameworks_installed(device: str = "emulated") -> bool:
    needed = ("torch", "triton") if device == "cuda" else ("torch", "triton", "llvmlite")
    return all(importlib.util.find_spec(name) for name in needed)


def _attach(session: Any) -> AbstractContextManager[object]:
    from gpuemu_triton.runtime.attachment import attached

    return attached(session)


@hookimpl
def gpuemu_engines(device: str) -> list[Engine]:
    engine = Engine("ttir", _attach, packages=("triton", "gpuemu_triton"), bypasses=("TRITON_INTERPRET",))
    return [engine] if _frameworks_installed(device) else []


@hookimpl
def gpuemu_live_adapters() -> dict[str, Callable[[], Any]]:
    return {"triton": lambda: importlib.import_module("gpuemu_triton.live.adapter").TritonLive()}


@hookimpl
def gpuemu_savers() -> dict[str, Callable[[], Any]]:
    return {"triton": lambda: importlib.import_module("gpuemu_triton.live.saved").TritonSaver()}


@hookimpl
def gpuemu_presets() -> list[Preset]:
    return [Preset("triton", lambda _: importlib.import_module("gpuemu_triton.live.every_launch").install())]


@hookimpl
def gpuemu_doctor() -> Iterable[Capability]:
    if not _frameworks_installed():
        return [Capability("emulator", False, str(missing_extra(_NEEDED, "triton")))]
    from gpuemu_triton.runtime.doctor import capabilities

    return capabilities()
