"""Where a factory puts its tensor when the call names no device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._device import DeviceContext

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating, user_frame
from gpuemu_device.torch_cuda.modes import FUNCTION_MODES

# Packages that made "cuda" the default as they were imported. The session that imported them took the
# default away again, and they will not run that line twice.
_cuda_by_default: set[str] = set()


def default_device() -> Any:
    for mode in FUNCTION_MODES.modes():
        if isinstance(mode, DeviceContext):
            return mode.device
    return "cuda" if _cuda_by_default and _package_of(user_frame()) in _cuda_by_default else None


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _set_default(original: Callable[[Any], None], device: Any) -> None:
    original(device)
    caller = sys._getframe(2)
    package = _package_of(caller)
    if device is None or torch.device(device).type != "cuda":
        _cuda_by_default.discard(package)
    elif emulating() and caller.f_code.co_name == "<module>" and package != "__main__":
        _cuda_by_default.add(package)


@contextmanager
def default_device_restored() -> Iterator[None]:
    """A default of "cuda" that outlived the emulation would break every later `torch.zeros(3)`."""
    state = torch._GLOBAL_DEVICE_CONTEXT
    before = getattr(state, "device_context", None)
    try:
        yield
    finally:
        after = getattr(state, "device_context", None)
        if after is not None and after is not before and after.device.type == "cuda" and not emulating():
            torch.set_default_device(before and before.device)


def patches() -> list[Patch]:
    return [around(torch, "set_default_device", _set_default)]
