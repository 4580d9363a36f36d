"""Allocating, registering and freeing memory, and asking what a pointer is."""

from __future__ import annotations

import ctypes
import functools

from gpuemu_core.sdk.traces import Place
from gpuemu_cuda.runtime.api.streams import stream_of
from gpuemu_cuda.runtime.calls import HEAP, Call, Failure, put_int, put_word
from gpuemu_cuda.runtime.declarations import fill
from gpuemu_cuda.runtime.exports import Extent, Int, exports
from gpuemu_cuda.runtime.heap import Block, Kind, whole
from gpuemu_cuda.runtime.jobs import Job, submit
from gpuemu_device.buffers import UNWRITTEN, Buffer
from gpuemu_device.streams.footprints import Touch, footprint_of
from gpuemu_device.streams.launches import Touched
from gpuemu_ptx.engine.frames import aligned
from gpuemu_ptx.engine.spans import Span

PITCH = 512
RESET = "cudaDeviceReset"
_POOL = 0x9001  # every pool is the heap
_LAST_INT_ATTRIBUTE = 3  # of a pool's; the later ones have 64 bits
_pool_attributes: dict[int, int] = {1: 1, 2: 1, 3: 1}


def _allocate(call: Call, out: int, size: int, kind: Kind) -> None:
    call.timeline.require_safe()
    _new_block(call, out, size, kind)


def _new_block(call: Call, out: int, size: int, kind: Kind) -> Block | None:
    put_word(out, 0)
    if not size:
        return None
    hidden = kind == "device" and call.visit.hides_device_memory
    fits = size + (HEAP.used if kind == "device" else 0) <= call.visit.arch.memory_gib << 30
    block = HEAP.allocate(size, kind, call.where, hidden=hidden) if fits else None
    if block is None:
        raise Failure("cudaErrorMemoryAllocation", f"there is no room for {size} bytes")
    if call.visit.session.request.muted and kind == "device":
        whole(block.buffer).mark_written()  # fresh pages hold zeros
    if kind == "device" and (trace := call.visit.session.trace):
        trace.blank[block.buffer] = Place("", 0)
    put_word(out, block.buffer.address)
    return block


def _hand_over(block: Block | None, call: Call) -> None:
    """To or from a stream. All that uses the memory must be ordered against this."""
    if block is not None:
        call.launcher.issue([Touched(block.buffer, Touch.WRITE, footprint_of(whole(block.buffer)))])
        if block.is_a_graphs and not call.visit.session.request.muted:
            block.buffer.states, block.buffer.fill = None, UNWRITTEN


def graph_allocation(call: Call, out: int, size: int) -> Job:
    if block := _new_block(call, out, size, "device"):
        block.is_a_graphs = True
    return Job("MemAlloc", functools.partial(_hand_over, block))


def graph_free(call: Call, address: int) -> Job:
    block = _freeable(call, address, "device")
    if block and not block.is_a_graphs:
        raise Failure(
            "cudaErrorInvalidValue", f"a graph cannot free {block}, which no graph allocated", "crash"
        )
    return Job("MemFree", functools.partial(_hand_over, block))


@exports("cudaMallocAsync")
def malloc_async(call: Call, out: int, size: int, handle: int) -> None:
    if call.timeline.capture_of(stream := stream_of(call, handle)):
        job = graph_allocation(call, out, size)
    else:
        job = Job("MemAlloc", functools.partial(_hand_over, _new_block(call, out, size, "device")))
    submit(call, stream, job)


@exports("cudaMallocFromPoolAsync")
def malloc_from_pool(call: Call, out: int, size: int, pool: int, handle: int) -> None:
    malloc_async(call, out, size, handle)


@exports("cudaMalloc")
def malloc(call: Call, out: int, size: int) -> None:
    _allocate(call, out, size, "device")


@exports("cudaMallocManaged")
def malloc_managed(call: Call, out: int, size: int) -> None:
    _allocate(call, out, size, "managed")


@exports("cudaMallocHost", "cudaHostAlloc")
def malloc_pinned(call: Call, out: int, size: int) -> None:
    _allocate(call, out, size, "pinned")


@exports("cudaMallocPitch")
def malloc_pitch(call: Call, out: int, pitch_out: int, width: int, height: int) -> None:
    pitch = aligned(width, PITCH)
    put_word(pitch_out, pitch)
    _allocate(call, out, pitch * height, "device")


@exports("cudaMalloc3D")
def malloc_3d(call: Call, out: int, extent: Extent) -> None:
    width, height, depth = extent
    malloc_pitch(call, out, out and out + 8, width, height * depth)
    put_word(out + 16, width)
    put_word(out + 24, height)


def _freeable(call: Call, address: int, *kinds: Kind) -> Block | None:
    if not address:
        return None
    block = call.block_at(address)
    if block is None:
        reason = f"{address:#x} is not memory that CUDA allocated"
    elif block.span.freed:
        reason = f"a double free of {block}"
        if RESET in block.span.what:  # destructors that run after a final reset do no harm
            raise Failure("cudaErrorInvalidValue", reason)
    elif block.kind not in kinds or not block.mapped:
        reason = f"it cannot free {block}"
    elif address != block.buffer.address:
        reason = f"the pointer is {address - block.buffer.address} bytes into {block}"
    else:
        return block
    raise Failure("cudaErrorInvalidValue", reason, "crash")


def _free(block: Block | None, call: Call) -> None:
    if block and not block.is_a_graphs:
        HEAP.free(block, call.where)


@exports("cudaFree")
def free(call: Call, address: int) -> None:
    if address:
        call.wait_for_device()
    _free(_freeable(call, address, "device", "managed"), call)


@exports("cudaFreeAsync")
def free_async(call: Call, address: int, handle: int) -> None:
    if call.timeline.capture_of(stream := stream_of(call, handle)):
        submit(call, stream, graph_free(call, address))
        return
    block = _freeable(call, address, "device", "managed")
    submit(call, stream, Job("MemFree", functools.partial(_hand_over, block)))
    _free(block, call)


@exports("cudaFreeHost")
def free_pinned(call: Call, address: int) -> None:
    call.wait_for_device()
    _free(_freeable(call, address, "pinned"), call)


@exports("cudaHostRegister")
def register(call: Call, address: int, size: int) -> None:
    if not (address and size):
        raise Failure("cudaErrorInvalidValue")
    for block in HEAP.live():
        if block.buffer.address < address + size and address < block.buffer.address + block.buffer.nbytes:
            again = block.kind == "registered"
            raise Failure("cudaErrorHostMemoryAlreadyRegistered" if again else "cudaErrorInvalidValue")
    HEAP.add(Block(Span(Buffer(address, size), f"registered at {call.where}"), "registered"))


@exports("cudaHostUnregister")
def unregister(call: Call, address: int) -> None:
    call.wait_for_device()
    block = HEAP.around(address)
    if block is None or block.kind != "registered" or block.buffer.address != address:
        raise Failure("cudaErrorHostMemoryNotRegistered")
    HEAP.remove(block)


@exports("cudaHostGetDevicePointer")
def device_pointer(call: Call, out: int, address: int) -> None:
    block = HEAP.around(address)
    if block is None or block.span.freed or not block.host_sees:
        raise Failure("cudaErrorInvalidValue", "the memory is neither pinned nor registered")
    put_word(out, address)


@exports("cudaPointerGetAttributes")
def pointer_attributes(call: Call, out: int, address: int) -> None:
    block = call.block_at(address)
    if block is None or block.span.freed:
        values = {"device": -2, "hostPointer": address}
    else:
        kind = {"pinned": 1, "registered": 1, "managed": 3}.get(block.kind, 2)
        values = {"type": kind, "devicePointer": address, "hostPointer": address if block.host_sees else 0}
    fill(out, "cudaPointerAttributes", values)


@exports("cudaMemGetInfo")
def memory_info(call: Call, free_out: int, total_out: int) -> None:
    total = call.visit.arch.memory_gib << 30
    for out, value in ((free_out, total - HEAP.used), (total_out, total)):
        if out:
            put_word(out, value)


@exports("cudaMemPrefetchAsync", "cudaMemAdvise")
def advise(call: Call, address: int, size: int) -> None:
    """Where pages live changes only the speed."""
    block = HEAP.around(address)
    if block is None or block.span.freed or block.kind != "managed":
        raise Failure("cudaErrorInvalidValue", "the memory is not managed")


@exports("cudaDeviceGetDefaultMemPool", "cudaDeviceGetMemPool", "cudaMemPoolCreate")
def pool(call: Call, out: int) -> None:
    put_word(out, _POOL)


@exports("cudaMemPoolSetAttribute")
def set_pool_attribute(call: Call, pool: int, attribute: Int, value: int) -> None:
    kind = ctypes.c_int32 if attribute <= _LAST_INT_ATTRIBUTE else ctypes.c_uint64
    _pool_attributes[attribute] = kind.from_address(value).value


@exports("cudaMemPoolGetAttribute")
def pool_attribute(call: Call, pool: int, attribute: Int, out: int) -> None:
    """Those after the release threshold count bytes in use."""
    value = HEAP.used if attribute > _LAST_INT_ATTRIBUTE + 1 else _pool_attributes.get(attribute, 0)
    (put_int if attribute <= _LAST_INT_ATTRIBUTE else put_word)(out, value)
