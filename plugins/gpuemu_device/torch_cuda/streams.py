"""torch's streams and events, on the timeline of the session that is open."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import torch

from gpuemu_device.recording import emulating, here
from gpuemu_device.streams import clocks
from gpuemu_device.streams.recycling import TENANCIES, Tenancy
from gpuemu_device.streams.timeline import SIDE_STREAMS, Mark, Timeline
from gpuemu_device.torch_cuda import backward_streams
from gpuemu_device.torch_cuda.storage import known, unobserved
from gpuemu_device.torch_cuda.transfers import CUDA

_by_handle: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()


def _timeline() -> Timeline:
    """Once its session has ended, a stream is idle."""
    session = emulating()
    return session.timeline if session else Timeline()


def _handle(stream: Any) -> int:
    return clocks.current_stream() if stream is None else int(stream.cuda_stream)


class Event:
    device = CUDA

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self._timed, self._external = enable_timing, external
        self._mark: Mark | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.cuda.Event

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {f'{id(self):#x}' if self._mark else 'uninitialized'}>"

    def record(self, stream: Any = None) -> None:
        _timeline().is_shared |= not self._timed
        _timeline().record_into(self._set, _handle(stream), external=self._external)

    def wait(self, stream: Any = None) -> None:
        _timeline().wait_for(lambda: self._mark, _handle(stream), external=self._external)

    def synchronize(self) -> None:
        if self._mark:
            _timeline().synchronise_event(self._mark)

    def query(self) -> bool:
        return self._mark is None or _timeline().query_event(self._mark)

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds of the emulator's time, which says nothing of a GPU's."""
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._mark is None or end_event._mark is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not _timeline().can_time(end_event._mark, self._mark):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end_event._mark.seconds - self._mark.seconds) * 1e3

    def _set(self, mark: Mark) -> None:
        self._mark = mark


class Stream:
    device = CUDA
    device_index = 0
    device_type = 1  # c10's number for CUDA

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        given = kwargs.get("stream_ptr", kwargs.get("stream_id"))
        handle = clocks.new_stream() if given is None else clocks.stream_at(given)
        self.priority = priority
        self.cuda_stream = self.stream_id = self.native_handle = handle
        self._entered: list[Using] = []
        _by_handle.setdefault(handle, self)
        if given is None:
            SIDE_STREAMS.add(self)
        _timeline().is_shared |= handle != clocks.DEFAULT_STREAM

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.cuda.Stream

    @property
    def _as_parameter_(self) -> Any:
        return ctypes.c_void_p(self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return getattr(other, "cuda_stream", None) == self.cuda_stream

    def __hash__(self) -> int:
        return hash(self.cuda_stream)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> Stream:
        self._entered.append(Using(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        _timeline().follow(self.cuda_stream, _handle(stream))

    def synchronize(self) -> None:
        _timeline().synchronise_stream(self.cuda_stream)

    def query(self) -> bool:
        return _timeline().query_stream(self.cuda_stream)

    def is_capturing(self) -> bool:
        return self.cuda_stream in _timeline().captures

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event


DEFAULT_STREAM = Stream(stream_id=clocks.DEFAULT_STREAM)


def current_stream(device: Any = None) -> Stream:
    handle = clocks.current_stream()
    return _by_handle.get(handle) or Stream(stream_id=handle)


def set_stream(stream: Any) -> None:
    if stream is not None:
        make_current(_handle(stream))


def make_current(stream: clocks.Stream) -> None:
    clocks.current_stream()  # a backward pass may have moved on to its next step
    _timeline().is_shared |= stream != clocks.DEFAULT_STREAM
    backward_streams.note_switch(stream)
    clocks.current.stream = stream


class Using:
    """`torch.cuda.stream` gives one, which may be entered many times."""

    def __init__(self, stream: Any) -> None:
        self.stream, self._outer = stream, list[int]()

    def __enter__(self) -> None:
        self._outer.append(clocks.current_stream())
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        make_current(self._outer.pop())


def synchronize(device: Any = None) -> None:
    _timeline().synchronise()


def sleep(cycles: int) -> None:
    """It takes no time, but its stream is busy until somebody waits."""
    stream = clocks.current_stream()
    if capture := _timeline().capture_of(stream):
        capture.add(stream, "Kernel", lambda timeline, branch: timeline.issue("sleep", here(), branch, ()))
    else:
        _timeline().issue("sleep", here(), stream, ())


def record_stream(tensor: Any, stream: Any) -> None:
    with unobserved():
        if allocation := known(tensor):
            TENANCIES.setdefault(allocation, Tenancy()).recorded.add(_handle(stream))
