"""Loads a library that was built for the emulator, and stands at its doors."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gpuemu_core.sdk.basics import KernelFault, UsageError
from gpuemu_cuda.extensions import host_accesses
from gpuemu_cuda.runtime.api.coverage import add_library
from gpuemu_cuda.runtime.calls import native_call
from gpuemu_cuda.toolchain import CompileError
from gpuemu_device.archs import Arch
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda import native_operators
from gpuemu_device.torch_cuda.placement import call_native
from gpuemu_ptx.syntax.names import demangle

_LOCK = threading.RLock()
_loaded: dict[tuple[Path, bool], ModuleType | str] = {}


def load(library: Path, arch: Arch, is_python_module: bool) -> ModuleType | str:
    """What torch would return: the module, or the path of a library of operators."""
    with _LOCK:
        if (library, is_python_module) not in _loaded:
            try:
                with native_operators.adopting(native_call), native_call():
                    loaded = _import(library, arch) if is_python_module else _open(library)
            except (ImportError, OSError) as error:
                if found := re.search(r"undefined symbol: ([\w$.]+)", f"{error} {error.__cause__}"):
                    raise CompileError(
                        f"{library.stem}: undefined reference to {demangle(found[1])}"
                    ) from None
                raise
            host_accesses.watch(library)
            _loaded[library, is_python_module] = loaded
        return _loaded[library, is_python_module]


def _open(library: Path) -> str:
    torch.ops.load_library(str(library))
    return str(library)


def _import(library: Path, arch: Arch) -> ModuleType:
    # pybind11 keeps one module for each name.
    spec = importlib.util.spec_from_file_location(f"build_{library.parent.name[:12]}.{library.stem}", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    _guard_members(module, module.__name__, functools.partial(_guarded, library, arch))
    module.__name__ = library.stem
    return module


def _guard_members(owner: Any, module: str, guard: Callable[[Any], Any]) -> None:
    for name, member in list(vars(owner).items()):
        if inspect.isbuiltin(member) and inspect.ismodule(owner):
            setattr(owner, name, guard(member))
        elif inspect.isbuiltin(member) or isinstance(member, staticmethod):
            setattr(owner, name, staticmethod(guard(getattr(owner, name))))
        elif type(member).__name__ == "instancemethod":
            setattr(owner, name, guard(member.__func__))
        elif isinstance(member, type) and member.__module__.startswith(module):
            if not hasattr(member, "__members__"):  # an enum's methods are pybind11's own
                _guard_members(member, module, guard)
        elif inspect.ismodule(member) and member.__name__.startswith(f"{module}."):
            _guard_members(member, module, guard)


def _guarded(library: Path, arch: Arch, function: Callable[..., Any]) -> Callable[..., Any]:
    def enter(*args: Any, **kwargs: Any) -> Any:
        # The core knows a TORCH_CHECK by a frame that calls a native function by its plain name.
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if session := emulating():
            if session.arch != arch:
                session.note(
                    f"{function.__name__} runs code that was built for {arch.name}; to build it for this "
                    "session's GPU, load the extension in such a session, as `gpuemu fuzz --arch` does"
                )
            if tally := session.tally:
                add_library(tally, library)
            with native_call():
                return call_native(enter, args, kwargs)
        if not any(getattr(each, "is_cuda", False) is True for each in args):
            # It may have a path for the CPU.
            with suppress(KernelFault), native_call():
                return enter(*args, **kwargs)
        raise UsageError(
            f"{function.__name__} was built for the emulator, so its kernels run only in gpuemu.emulate(), "
            "`gpuemu run` or a campaign on the emulated device"
        )

    return call
