"""Streams, events and host functions, on the device's timeline."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from gpuemu_cuda.runtime.calls import Call, Failure, put, put_int, put_word
from gpuemu_cuda.runtime.declarations import error_code
from gpuemu_cuda.runtime.exports import Int, exports
from gpuemu_cuda.runtime.jobs import Job, submit
from gpuemu_device.streams.clocks import PER_THREAD, Stream, is_blocking, new_handle, new_stream, stream_at
from gpuemu_device.streams.timeline import SIDE_STREAMS, Mark

HIGHEST_PRIORITY = -5
_NON_BLOCKING = _EXTERNAL = 1  # flags of a stream, and of a record or a wait
_NO_TIMING = 2  # cudaEventDisableTiming
_GONE = "the stream was destroyed, or never created"


@dataclass(eq=False)
class _Created:
    priority: int


@dataclass
class _Event:
    timed: bool
    mark: Mark | None = None

    def keep(self, mark: Mark) -> None:
        self.mark = mark


_created: dict[Stream, _Created] = {}
_destroyed: set[Stream] = set()
_events: dict[int, _Event] = {}


def stream_of(call: Call, handle: int) -> Stream:
    """The default streams and torch's are taken on trust."""
    if handle in _destroyed:
        raise Failure("cudaErrorInvalidResourceHandle", _GONE, "crash")
    return stream_at(handle or PER_THREAD * call.per_thread)


def _event(handle: int) -> _Event:
    if handle not in _events:
        raise Failure("cudaErrorInvalidResourceHandle", "the event was destroyed, or never created")
    return _events[handle]


@exports("cudaStreamCreateWithPriority")
def create_with_priority(call: Call, out: int, flags: Int, priority: Int) -> None:
    put_word(out, stream := new_stream(blocking=not flags & _NON_BLOCKING))
    _created[stream] = _Created(min(0, max(HIGHEST_PRIORITY, priority)))
    SIDE_STREAMS.add(_created[stream])
    call.timeline.is_shared = True


@exports("cudaStreamCreateWithFlags")
def create_with_flags(call: Call, out: int, flags: Int) -> None:
    create_with_priority(call, out, flags, 0)


@exports("cudaStreamCreate")
def create(call: Call, out: int) -> None:
    create_with_priority(call, out, 0, 0)


@exports("cudaStreamDestroy")
def destroy(call: Call, stream: int) -> None:
    """It does not wait for the stream's work."""
    if _created.pop(stream, None) is None:
        raise Failure("cudaErrorInvalidResourceHandle", _GONE)
    _destroyed.add(stream)


@exports("cudaStreamGetFlags")
def stream_flags(call: Call, handle: int, out: int) -> None:
    stream = stream_of(call, handle)
    put_int(out, _NON_BLOCKING if stream and not is_blocking(stream) else 0)


@exports("cudaStreamGetPriority")
def stream_priority(call: Call, handle: int, out: int) -> None:
    put_int(out, _created.get(stream_of(call, handle), _Created(0)).priority)


@exports("cudaStreamGetDevice")
def stream_device(call: Call, handle: int, out: int) -> None:
    stream_of(call, handle)
    put_int(out, 0)


@exports("cudaStreamGetId")
def stream_id(call: Call, handle: int, out: int) -> None:
    put_word(out, stream_of(call, handle))


@exports("cudaDeviceGetStreamPriorityRange")
def priority_range(call: Call, lowest_out: int, highest_out: int) -> None:
    for out, value in ((lowest_out, 0), (highest_out, HIGHEST_PRIORITY)):
        if out:
            put_int(out, value)


@exports("cudaDeviceSynchronize", "cudaThreadSynchronize")
def synchronise(call: Call) -> None:
    call.timeline.synchronise()
    call.visit.synchronise()


@exports("cudaStreamSynchronize")
def synchronise_stream(call: Call, handle: int) -> None:
    call.timeline.synchronise_stream(stream_of(call, handle))
    call.visit.synchronise()


def _calling(function: Callable[[Call], object]) -> Job:
    def run(call: Call) -> None:
        call.timeline.clocks.tell_host(call.stream)
        call.visit.synchronise()
        function(call)

    return Job("Host", run)


def host_job(function: int, data: int) -> Job:
    return _calling(lambda _: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data))


@exports("cudaLaunchHostFunc", after_fault="skipped")
def host_function(call: Call, handle: int, function: int, data: int) -> None:
    submit(call, stream_of(call, handle), host_job(function, data))


@exports("cudaStreamAddCallback")
def callback(call: Call, handle: int, function: int, data: int) -> None:
    called = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(function)
    call.timeline.forbid_capture(stream := stream_of(call, handle))
    submit(call, stream, _calling(lambda call: called(handle, call.visit.sticky, data)))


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


@exports("cudaEventRecordWithFlags")
def record_with_flags(call: Call, event: int, handle: int, flags: Int) -> None:
    call.timeline.is_shared |= not _event(event).timed
    call.timeline.record_into(_event(event).keep, stream_of(call, handle), external=bool(flags & _EXTERNAL))


@exports("cudaEventRecord")
def record(call: Call, event: int, handle: int) -> None:
    record_with_flags(call, event, handle, 0)


@exports("cudaStreamWaitEvent")
def wait_for_event(call: Call, handle: int, event: int, flags: Int) -> None:
    stream, found = stream_of(call, handle), _event(event)
    call.timeline.wait_for(lambda: found.mark, stream, external=bool(flags & _EXTERNAL))


def record_job(call: Call, event: int) -> Job:
    found = _event(event)
    return Job("EventRecord", lambda call: found.keep(call.timeline.record(call.stream)))


def wait_job(call: Call, event: int) -> Job:
    found = _event(event)
    return Job("WaitEvent", lambda call: call.timeline.wait(call.stream, found.mark))


@exports("cudaEventSynchronize")
def synchronise_event(call: Call, event: int) -> None:
    call.timeline.synchronise_event(_event(event).mark)
    call.visit.synchronise()


@exports("cudaStreamQuery", "cudaEventQuery")
def query(call: Call, handle: int) -> int:
    if call.name == "cudaEventQuery":
        is_done = call.timeline.query_event(_event(handle).mark)
    else:
        is_done = call.timeline.query_stream(stream_of(call, handle))
    if not is_done:
        return error_code("cudaErrorNotReady")
    call.visit.synchronise()
    return 0


@exports("cudaEventElapsedTime")
def elapsed(call: Call, out: int, first: int, second: int) -> int:
    """The emulator's time, which says nothing of a GPU's."""
    start, end = _event(first), _event(second)
    if start.mark is None or end.mark is None or not (start.timed and end.timed):
        raise Failure("cudaErrorInvalidResourceHandle", "an event was not recorded, or keeps no time")
    if not call.timeline.can_time(end.mark, start.mark):
        return error_code("cudaErrorNotReady")
    put(out, ctypes.c_float, 1000 * (end.mark.seconds - start.mark.seconds))
    return 0
