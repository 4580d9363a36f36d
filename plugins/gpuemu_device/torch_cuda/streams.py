"""Streams and events. Emulated work is done by the time its call returns, so they order nothing."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any

import torch

from gpuemu_device.torch_cuda.placement import CUDA

_handles = itertools.count()


class Event:
    device = CUDA

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._timed = enable_timing
        self._recorded: float | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.cuda.Event

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds of the emulator's time, which says nothing of a GPU's."""
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded is None or end_event._recorded is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded - self._recorded) * 1e3


class Stream:
    device = CUDA
    device_index = 0

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id = self.native_handle = next(_handles)
        self._outer: list[Stream] = []

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.cuda.Stream

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event


DEFAULT_STREAM = Stream()


class _Current(threading.local):
    stream = DEFAULT_STREAM


_current = _Current()


def current_stream(device: Any = None) -> Stream:
    return _current.stream


def set_stream(stream: Stream | None) -> None:
    _current.stream = stream or _current.stream
