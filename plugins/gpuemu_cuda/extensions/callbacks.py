"""What an extension asks of the emulated device. native/support.cpp calls these by name."""

from __future__ import annotations

from typing import Any

from gpuemu_device.recording import emulating
from gpuemu_device.streams import clocks
from gpuemu_device.torch_cuda import definedness, streams, transfers
from gpuemu_device.torch_cuda.storage import has_memory, on_device, unobserved


def is_on_device(tensor: Any) -> bool:
    return transfers.is_on_device(tensor)


def moved(tensor: Any, device: str, non_blocking: bool) -> Any:
    with unobserved():
        return transfers.transfer(tensor, device, non_blocking=non_blocking)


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
        return transfers.pin(tensor)


def is_pinned(tensor: Any) -> bool:
    return transfers.is_pinned(tensor)


def current_stream() -> int:
    return clocks.current_stream()


def set_stream(handle: int) -> None:
    streams.make_current(clocks.stream_at(handle))


def record_stream(tensor: Any, handle: int) -> None:
    streams.record_stream(tensor, streams.Stream(stream_ptr=handle))


def synchronize_stream(handle: int) -> None:
    streams.Stream(stream_ptr=handle).synchronize()


def synchronize() -> None:
    streams.synchronize()
