"""Capturing graphs, and instantiating, updating and launching them."""

from __future__ import annotations

import graphlib
from typing import TypeVar, get_args

from gpuemu_cuda.runtime.api.streams import stream_of
from gpuemu_cuda.runtime.calls import Call, Failure, put_int, put_word, word_at
from gpuemu_cuda.runtime.exports import Int, exports
from gpuemu_device.streams.clocks import DEFAULT_STREAM
from gpuemu_device.streams.graphs import Executable, Graph, Mode
from gpuemu_device.streams.timeline import StreamError

_Thing = TypeVar("_Thing")
_MODES: tuple[Mode, ...] = get_args(Mode)  # in the order of cudaStreamCaptureMode
_ACTIVE, _INVALIDATED = 1, 2
_TOPOLOGY_CHANGED, _TYPE_CHANGED = 2, 3  # cudaGraphExecUpdateResult
_things: dict[int, object] = {}  # graphs, their nodes and executables, by handle


def handle_for(thing: object) -> int:
    _things[handle := id(thing)] = thing
    return handle


def thing_at(handle: int, kind: type[_Thing]) -> _Thing:
    found = _things.get(handle)
    if not isinstance(found, kind):
        reason = f"its {kind.__name__.lower()} was destroyed, or never made"
        raise Failure("cudaErrorInvalidValue", reason, "crash")
    return found


def _mode(number: int) -> Mode:
    if not 0 <= number < len(_MODES):
        raise Failure("cudaErrorInvalidValue", f"{number} is no capture mode")
    return _MODES[number]


@exports("cudaStreamBeginCapture")
def begin_capture(call: Call, stream: int, mode: Int) -> None:
    call.timeline.begin_capture(stream_of(call, stream), _mode(mode))


@exports("cudaStreamEndCapture")
def end_capture(call: Call, stream: int, out: int) -> None:
    if out:
        put_word(out, 0)
    graph = call.timeline.end_capture(stream_of(call, stream))
    if out:
        put_word(out, handle_for(graph))


@exports("cudaThreadExchangeStreamCaptureMode")
def exchange_mode(call: Call, mode: int) -> None:
    thread, wanted = call.timeline.thread, _mode(word_at(mode, 4))
    put_int(mode, _MODES.index(thread.mode))
    thread.mode = wanted


@exports("cudaStreamIsCapturing")
def is_capturing(call: Call, handle: int, out: int) -> None:
    stream = stream_of(call, handle)
    if stream == DEFAULT_STREAM and call.timeline.blocking_captures():
        raise StreamError("StreamCaptureImplicit")
    capture = call.timeline.captures.get(stream)
    put_int(out, 0 if capture is None else _ACTIVE if capture.is_valid else _INVALIDATED)


@exports("cudaStreamGetCaptureInfo")
def capture_info(call: Call, handle: int, out: int, id_out: int, graph_out: int, nodes_out: int) -> None:
    is_capturing(call, handle, out)
    if capture := call.timeline.captures.get(stream_of(call, handle)):
        if nodes_out:
            raise call.refusal("the dependencies of a capture")
        for address, value in (
            (id_out, capture.number),
            (graph_out, graph_out and handle_for(capture.graph)),
        ):
            if address:
                put_word(address, value)


@exports("cudaGraphCreate")
def create(call: Call, out: int) -> None:
    put_word(out, handle_for(Graph()))


@exports("cudaGraphClone")
def clone(call: Call, out: int, graph: int) -> None:
    put_word(out, handle_for(thing_at(graph, Graph).copy()))


@exports("cudaGraphDestroy")
def destroy(call: Call, graph: int) -> None:
    for node in thing_at(graph, Graph).nodes:
        _things.pop(id(node), None)
    del _things[graph]


def executable_of(graph: Graph) -> Executable:
    try:
        return Executable(graph)
    except graphlib.CycleError:
        raise Failure("cudaErrorInvalidValue", "the graph has a cycle", "crash") from None


@exports("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags")
def instantiate(call: Call, out: int, graph: int) -> None:
    put_word(out, handle_for(executable_of(thing_at(graph, Graph))))


@exports("cudaGraphExecUpdate")
def update(call: Call, handle: int, graph: int, info_out: int) -> None:
    old, new = thing_at(handle, Executable), executable_of(thing_at(graph, Graph))
    result = _TOPOLOGY_CHANGED if old.edges != new.edges else _TYPE_CHANGED * (old.kinds != new.kinds)
    for offset, value in enumerate((result, 0, 0)):
        put_word(info_out and info_out + 8 * offset, value)
    if result:
        raise Failure("cudaErrorGraphExecUpdateFailure")
    old.steps = new.steps


@exports("cudaGraphUpload")
def upload(call: Call, handle: int) -> None:
    thing_at(handle, Executable)


@exports("cudaGraphLaunch", after_fault="skipped")
def launch(call: Call, handle: int, stream: int) -> None:
    call.timeline.launch(thing_at(handle, Executable), stream_of(call, stream))


@exports("cudaGraphExecDestroy")
def destroy_executable(call: Call, handle: int) -> None:
    thing_at(handle, Executable)
    del _things[handle]
