"""What an extension asks of the emulated device. native/support.cpp calls these by name."""

from __future__ import annotations

from typing import Any

from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda import definedness, placement
from gpuemu_device.torch_cuda.storage import has_memory, on_device, unobserved


def is_on_device(tensor: Any) -> bool:
    with unobserved():
        return on_device(tensor)


def moved(tensor: Any, device: str) -> Any:
    with unobserved():
        return placement.transfer(tensor, device)


def unwritten(tensor: Any) -> Any:
    with unobserved():
        if (session := emulating()) and has_memory(tensor):
            if on_device(tensor):
                definedness.poison(session, tensor)
            else:
                definedness.spoil(session, tensor)
    return tensor


def pinned(tensor: Any) -> Any:
    with unobserved():
        return placement.pin(tensor)


def is_pinned(tensor: Any) -> bool:
    return placement.is_pinned(tensor)
