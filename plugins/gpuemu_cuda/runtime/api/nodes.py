"""Building a graph node by node, and changing a node's parameters."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence

from gpuemu_cuda.runtime.api import allocation, copies, kernels, streams
from gpuemu_cuda.runtime.api.copies import Side
from gpuemu_cuda.runtime.api.graphs import executable_of, handle_for, thing_at
from gpuemu_cuda.runtime.calls import Call, Failure, put_int, put_word, word_at
from gpuemu_cuda.runtime.declarations import enumeration
from gpuemu_cuda.runtime.exports import Int, exports
from gpuemu_cuda.runtime.jobs import Job, step_of
from gpuemu_device.streams.graphs import Executable, Graph, Node
from gpuemu_ptx.engine.launch import Configuration

_KERNEL = struct.Struct("<Q3I3II4xQQ")  # cudaKernelNodeParams
_MEMSET = struct.Struct("<QQIIQQ")  # cudaMemsetParams
_ALLOCATION_SIZE, _ALLOCATION_POINTER = 104, 112  # in cudaMemAllocNodeParams


def _kernel(call: Call, parameters: int) -> Job:
    function, *sizes, shared, arguments, extra = _KERNEL.unpack(ctypes.string_at(parameters, _KERNEL.size))
    if extra:
        raise call.refusal("a kernel's arguments in `extra`")
    x, y, z, *block = sizes
    return kernels.job(
        call, function, Configuration((x, y, z), (block[0], block[1], block[2]), shared), arguments
    )


def _memset(call: Call, parameters: int) -> Job:
    target, pitch, value, size, width, height = _MEMSET.unpack(ctypes.string_at(parameters, _MEMSET.size))
    if size not in (1, 2, 4):
        raise Failure("cudaErrorInvalidValue", f"an element has 1, 2 or 4 bytes, not {size}", "crash")
    side = Side(target, (pitch if height > 1 else width * size,))
    return copies.set_job(call, side, (height, width * size), value.to_bytes(4, "little")[:size])


def _allocation(call: Call, parameters: int) -> Job:
    return allocation.graph_allocation(
        call, parameters + _ALLOCATION_POINTER, word_at(parameters + _ALLOCATION_SIZE)
    )


def _child(call: Call, graph: int) -> Job:
    executable = executable_of(thing_at(graph, Graph))
    return Job("Graph", lambda call: call.timeline.launch(executable, call.stream))


# By the part of a function's name that says which kind of node it is for.
_JOBS: dict[str, Callable[[Call, int], Job]] = {
    "Kernel": _kernel,
    "Memcpy": lambda call, parameters: copies.copy_job(call, *copies.sides_in(parameters)),
    "Memset": _memset,
    "Host": lambda call, parameters: streams.host_job(word_at(parameters), word_at(parameters + 8)),
    "MemAlloc": _allocation,
    "MemFree": allocation.graph_free,
    "ChildGraph": _child,
    "EventRecord": streams.record_job,
    "EventWait": streams.wait_job,
    "Empty": lambda call, _: Job("Empty", lambda call: None),
}
_SETTABLE = ("Kernel", "Memcpy", "Memset", "Host")


def _job(call: Call, parameters: int) -> Job:
    return next(make for kind, make in _JOBS.items() if f"{kind}Node" in call.name)(call, parameters)


def _nodes(graph: Graph, address: int, count: int) -> list[Node]:
    nodes = [thing_at(word_at(address and address + 8 * index), Node) for index in range(count)]
    if not set(nodes).issubset(graph.nodes if nodes else ()):
        raise Failure("cudaErrorInvalidValue", "a node is of another graph", "crash")
    return nodes


def _add(call: Call, out: int, handle: int, after: int, count: int, job: Job) -> None:
    graph = thing_at(handle, Graph)
    put_word(out, handle_for(graph.add(job.kind, step_of(call, job), _nodes(graph, after, count))))


@exports(*(f"cudaGraphAdd{kind}Node" for kind in _JOBS))
def add(call: Call, out: int, graph: int, after: int, count: int, parameters: int) -> None:
    _add(call, out, graph, after, count, _job(call, parameters))


@exports("cudaGraphAddMemcpyNode1D")
def add_copy(
    call: Call, out: int, graph: int, after: int, count: int, target: int, source: int, size: int, kind: Int
) -> None:
    _add(call, out, graph, after, count, copies.copy_job(call, Side(target), Side(source), (size,), kind))


@exports("cudaGraphAddDependencies")
def add_dependencies(call: Call, handle: int, first: int, then: int, edge_data: int, count: int) -> None:
    graph = thing_at(handle, Graph)
    if edge_data and any(ctypes.string_at(edge_data, 8 * count)):
        raise call.refusal("programmatic edges")
    for earlier, later in zip(_nodes(graph, first, count), _nodes(graph, then, count), strict=True):
        later.after.append(earlier)


def _node_for(handle: int, job: Job) -> Node:
    node = thing_at(handle, Node)
    if node.kind != job.kind:
        raise Failure("cudaErrorInvalidValue", f"the node is no {job.kind.lower()} node", "crash")
    return node


@exports(*(f"cudaGraph{kind}NodeSetParams" for kind in _SETTABLE))
def set_parameters(call: Call, node: int, parameters: int) -> None:
    job = _job(call, parameters)
    _node_for(node, job).step = step_of(call, job)


@exports(*(f"cudaGraphExec{kind}NodeSetParams" for kind in _SETTABLE))
def set_executables_parameters(call: Call, handle: int, node: int, parameters: int) -> None:
    executable, job = thing_at(handle, Executable), _job(call, parameters)
    if (position := executable.positions.get(_node_for(node, job))) is None:
        raise Failure("cudaErrorInvalidValue", "the node is of another graph", "crash")
    executable.steps[position] = step_of(call, job)


@exports("cudaGraphGetNodes", "cudaGraphGetRootNodes")
def list_nodes(call: Call, graph: int, out: int, count_out: int) -> None:
    nodes: Sequence[Node] = thing_at(graph, Graph).nodes
    nodes = [node for node in nodes if not (node.after and "Root" in call.name)]
    room = word_at(count_out) if out else len(nodes)
    for index in range(room if out else 0):
        put_word(out + 8 * index, handle_for(nodes[index]) if index < len(nodes) else 0)
    put_word(count_out, min(room, len(nodes)))


@exports("cudaGraphNodeGetType")
def node_type(call: Call, node: int, out: int) -> None:
    name = f"cudaGraphNodeType{thing_at(node, Node).kind}"
    put_int(out, next(code for code, member in enumeration("cudaGraphNodeType").items() if member == name))
