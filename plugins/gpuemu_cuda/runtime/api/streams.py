"""Streams, events and host functions. All work is done when it is asked for, so nothing is ever pending."""

from __future__ import annotations

import ctypes
import itertools
import time
from dataclasses import dataclass

from gpuemu_cuda.runtime.calls import Call, Failure, put, put_int, put_word
from gpuemu_cuda.runtime.exports import Int, exports

HIGHEST_PRIORITY = -5
_NO_TIMING = 2  # cudaEventDisableTiming
_FIRST_HANDLE = 0x57AE_0000_0000_0000  # no address, so no other library's stream


@dataclass
class _Stream:
    flags: int = 0
    priority: int = 0


@dataclass
class _Event:
    timed: bool
    recorded: float | None = None


_handles = itertools.count(_FIRST_HANDLE, 16)
_streams: dict[int, _Stream] = {}
_events: dict[int, _Event] = {}


def new_handle() -> int:
    return next(_handles)


def require_stream(handle: int) -> _Stream:
    """The default streams and torch's are taken on trust."""
    if handle >= _FIRST_HANDLE and handle not in _streams:
        raise Failure("cudaErrorInvalidResourceHandle", "the stream was destroyed, or never created", "crash")
    return _streams.get(handle, _Stream())


def _event(handle: int) -> _Event:
    if handle not in _events:
        raise Failure("cudaErrorInvalidResourceHandle", "the event was destroyed, or never created")
    return _events[handle]


@exports("cudaStreamCreateWithPriority")
def create_with_priority(call: Call, out: int, flags: Int, priority: Int) -> None:
    put_word(out, handle := new_handle())
    _streams[handle] = _Stream(flags, min(0, max(HIGHEST_PRIORITY, priority)))


@exports("cudaStreamCreateWithFlags")
def create_with_flags(call: Call, out: int, flags: Int) -> None:
    create_with_priority(call, out, flags, 0)


@exports("cudaStreamCreate")
def create(call: Call, out: int) -> None:
    create_with_priority(call, out, 0, 0)


@exports("cudaStreamDestroy")
def destroy(call: Call, stream: int) -> None:
    if _streams.pop(stream, None) is None:
        raise Failure("cudaErrorInvalidResourceHandle", "the stream was destroyed, or never created")


@exports("cudaStreamGetFlags", "cudaStreamGetPriority")
def stream_property(call: Call, stream: int, out: int) -> None:
    found = require_stream(stream)
    put_int(out, found.flags if call.name.endswith("Flags") else found.priority)


@exports("cudaStreamIsCapturing", "cudaStreamGetCaptureInfo", "cudaStreamGetDevice")
def always_zero(call: Call, stream: int, out: int) -> None:
    """Beginning a capture is refused, and there is one device."""
    require_stream(stream)
    put_int(out, 0)


@exports("cudaStreamGetId")
def stream_id(call: Call, stream: int, out: int) -> None:
    require_stream(stream)
    put_word(out, stream)


@exports("cudaDeviceGetStreamPriorityRange")
def priority_range(call: Call, lowest_out: int, highest_out: int) -> None:
    for out, value in ((lowest_out, 0), (highest_out, HIGHEST_PRIORITY)):
        if out:
            put_int(out, value)


@exports("cudaDeviceSynchronize", "cudaThreadSynchronize")
def synchronise(call: Call) -> None:
    call.visit.synchronise()


@exports("cudaStreamSynchronize", "cudaStreamQuery")
def synchronise_stream(call: Call, stream: int) -> None:
    require_stream(stream)
    call.visit.synchronise()


@exports("cudaStreamWaitEvent")
def wait_for_event(call: Call, stream: int, event: int) -> None:
    require_stream(stream)
    _event(event)


@exports("cudaLaunchHostFunc", after_fault="skipped")
def host_function(call: Call, stream: int, function: int, data: int) -> None:
    synchronise_stream(call, stream)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)


@exports("cudaStreamAddCallback")
def callback(call: Call, stream: int, function: int, data: int) -> None:
    synchronise_stream(call, stream)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(function)(
        stream, call.visit.sticky, data
    )


@exports("cudaEventCreateWithFlags")
def create_event_with_flags(call: Call, out: int, flags: Int) -> None:
    put_word(out, handle := new_handle())
    _events[handle] = _Event(timed=not flags & _NO_TIMING)


@exports("cudaEventCreate")
def create_event(call: Call, out: int) -> None:
    create_event_with_flags(call, out, 0)


@exports("cudaEventDestroy")
def destroy_event(call: Call, event: int) -> None:
    _event(event)
    del _events[event]


@exports("cudaEventRecord", "cudaEventRecordWithFlags")
def record(call: Call, event: int, stream: int) -> None:
    require_stream(stream)
    _event(event).recorded = time.perf_counter()


@exports("cudaEventSynchronize", "cudaEventQuery")
def synchronise_event(call: Call, event: int) -> None:
    _event(event)
    call.visit.synchronise()


@exports("cudaEventElapsedTime")
def elapsed(call: Call, out: int, first: int, second: int) -> None:
    """The emulator's time, which says nothing of a GPU's."""
    start, end = _event(first), _event(second)
    if start.recorded is None or end.recorded is None or not (start.timed and end.timed):
        raise Failure("cudaErrorInvalidResourceHandle", "an event was not recorded, or keeps no time")
    put(out, ctypes.c_float, 1000 * (end.recorded - start.recorded))
