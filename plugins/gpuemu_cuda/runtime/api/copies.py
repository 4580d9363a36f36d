"""Copying and setting memory, within bounds, with what is known of each byte."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_cuda.runtime.api.registration import variable_at
from gpuemu_cuda.runtime.api.streams import stream_of
from gpuemu_cuda.runtime.calls import Call, Failure, put_word
from gpuemu_cuda.runtime.exports import Extent, Int, Pitched, exports
from gpuemu_cuda.runtime.heap import POISON, Block
from gpuemu_cuda.runtime.jobs import Job, submit
from gpuemu_cuda.runtime.traced import trace_copy, trace_fill
from gpuemu_cuda.runtime.undefined import require_untainted, undefined_states
from gpuemu_device.buffers import UNWRITTEN, Buffer, View
from gpuemu_device.streams.clocks import Stream
from gpuemu_device.streams.footprints import Touch, footprint_of
from gpuemu_device.streams.launches import Touched

_, TO_DEVICE, TO_HOST, ON_DEVICE, DEFAULT = range(5)  # cudaMemcpyKind
_TYPICAL_ELEMENT = 4  # bytes
_PADDED_BYTES = 32  # a partly written copy up to this size is one structure, such as a Thrust result


@dataclass(frozen=True)
class Side:
    """The source or the target. `pitches` are the bytes between its planes and rows, as far as it has those."""

    address: int
    pitches: tuple[int, ...] = ()


def _reach(
    call: Call, side: Side, shape: Sequence[int], verb: str, *, on_device: bool
) -> tuple[View, Block | None]:
    strides = (*side.pitches, 1)
    size = 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    block = call.block_at(side.address)
    if block is None:
        if on_device or not side.address:
            reason = f"it {verb} {side.address:#x}, which is not device memory"
            raise Failure("cudaErrorInvalidValue", reason, "out_of_bounds")
        return View(Buffer(side.address, size), "uint8", 0, tuple(shape), strides), None
    offset = side.address - block.buffer.address
    if block.span.freed or offset + size > block.buffer.nbytes:
        reason = f"it {verb} {size} bytes at offset {offset} of {block}"
        raise Failure("cudaErrorInvalidValue", reason, "out_of_bounds")
    return View(block.buffer, "uint8", offset, tuple(shape), strides), block


def _stream(call: Call, handle: int) -> Stream:
    """A function and its Async twin share their code, so the first gets a word that it never passed."""
    return stream_of(call, handle if "Async" in call.name else 0)


def _is_hosts(call: Call, address: int) -> bool:
    block = call.block_at(address)
    return block is None or bool(call.launcher.host_sees(block.buffer))


def copy(call: Call, target: Side, source: Side, shape: Sequence[int], kind: int, handle: int) -> None:
    stream, to_host = _stream(call, handle), _is_hosts(call, target.address)
    if not submit(call, stream, copy_job(call, target, source, shape, kind)) or 0 in shape:
        return
    # Only a copy within the device, or an Async one that has no pageable target, returns before it is done.
    if "Async" not in call.name:
        blocks = to_host or _is_hosts(call, source.address)
    else:
        blocks = call.block_at(target.address) is None or (to_host and call.block_at(source.address) is None)
    if blocks:
        call.timeline.drain(stream)


def copy_job(call: Call, target: Side, source: Side, shape: Sequence[int], kind: int) -> Job:
    if not 0 <= kind <= DEFAULT:
        raise Failure("cudaErrorInvalidMemcpyDirection", f"{kind} is no direction", "crash")
    if 0 in shape:
        return Job("Memcpy", lambda call: None)
    if narrow := [
        side.pitches[-1] for side in (target, source) if side.pitches and side.pitches[-1] < shape[-1]
    ]:
        reason = f"rows of {shape[-1]} bytes do not fit a pitch of {narrow[0]}"
        raise Failure("cudaErrorInvalidPitchValue", reason, "crash")

    # A GPU goes by what the pointers are, and only insists that the side said to be the device's is known to it.
    def reach(call: Call) -> tuple[View, Block | None, View, Block | None]:
        return (
            *_reach(call, target, shape, "writes", on_device=kind in (TO_DEVICE, ON_DEVICE)),
            *_reach(call, source, shape, "reads", on_device=kind in (TO_HOST, ON_DEVICE)),
        )

    reach(call)
    return Job("Memcpy", lambda call: _copy(call, *reach(call)), (target.address, source.address))


def _copy(call: Call, written: View, block: Block | None, read: View, origin: Block | None) -> None:
    sides, shape = ((read, origin, Touch.READ), (written, block, Touch.WRITE)), written.shape
    call.launcher.issue(
        Touched(view.buffer, touch, footprint_of(view)) for view, known, touch in sides if known
    )
    if block:
        trace_copy(call, written, read if origin else None)
    to_host = block is None or block.host_sees
    if to_host and "Async" not in call.name:
        call.visit.synchronise()
    session = call.visit.session
    is_large = session.exceeds_sample(math.prod(shape) // _TYPICAL_ELEMENT)
    if is_large and not to_host:
        return _skip(call, written)
    if to_host and not read.buffer.defined and (is_large or (session.lost and read.states().any())):
        raise Unsupported(f"{call.name} at {call.where} needs values that were not computed at this size")
    states = undefined_states(read)
    if to_host and states is not None:
        require_untainted(read, states, f"what {call.name} at {call.where} copies to the host from {origin}")
    written.values()[...] = read.values()
    if states is None or to_host:
        written.mark_written()
    else:
        written.set_states(states, read.buffer.origin)
    if states is not None:
        # Our fresh pages hold zeros, with which a program's own check might pass by luck.
        poison = np.tile(np.frombuffer(POISON, np.uint8), shape[-1] // 2 + 1)[: shape[-1]]
        np.copyto(written.values(), poison, where=states == UNWRITTEN)
        if to_host and (states.size > _PADDED_BYTES or states.all()):
            call.visit.note(f"{call.name} at {call.where} copies bytes to the host that were never written")
    if block:
        call.launcher.copied(read.buffer, block.buffer)


def _skip(call: Call, written: View) -> None:
    call.visit.session.lost = True
    written.forget()


def _set(call: Call, target: Side, shape: Sequence[int], value: int, handle: int) -> None:
    stream = _stream(call, handle)
    is_done = submit(call, stream, set_job(call, target, shape, bytes([value & 0xFF])))
    if is_done and "Async" not in call.name and 0 not in shape and _is_hosts(call, target.address):
        call.timeline.drain(stream)


def set_job(call: Call, target: Side, shape: Sequence[int], element: bytes) -> Job:
    if 0 in shape:
        return Job("Memset", lambda call: None)
    if target.pitches and target.pitches[-1] < shape[-1]:
        reason = f"rows of {shape[-1]} bytes do not fit a pitch of {target.pitches[-1]}"
        raise Failure("cudaErrorInvalidValue", reason, "crash")
    _reach(call, target, shape, "writes", on_device=True)
    return Job("Memset", functools.partial(_fill, target, shape, element), (target.address,))


def _fill(target: Side, shape: Sequence[int], element: bytes, call: Call) -> None:
    written, _ = _reach(call, target, shape, "writes", on_device=True)
    call.launcher.issue([Touched(written.buffer, Touch.WRITE, footprint_of(written))])
    trace_fill(call, written)
    if not call.visit.session.exceeds_sample(math.prod(shape) // _TYPICAL_ELEMENT):
        for lane, byte in enumerate(element):
            written.values()[..., lane :: len(element)] = byte
        written.mark_written()
    elif written.covers_buffer() and not any(element):
        written.buffer.clear()
    else:
        _skip(call, written)
    call.launcher.copied(None, written.buffer)


@exports("cudaMemcpy", "cudaMemcpyAsync", after_fault="skipped")
def memcpy(call: Call, target: int, source: int, size: int, kind: Int, stream: int) -> None:
    copy(call, Side(target), Side(source), (size,), kind, stream)


@exports("cudaMemcpyPeer", "cudaMemcpyPeerAsync", after_fault="skipped")
def memcpy_peer(
    call: Call, target: int, to_device: Int, source: int, from_device: Int, size: int, stream: int
) -> None:
    if to_device or from_device:
        raise Failure("cudaErrorInvalidDevice", "there is only device 0")
    memcpy(call, target, source, size, ON_DEVICE, stream)


@exports("cudaMemcpy2D", "cudaMemcpy2DAsync", after_fault="skipped")
def memcpy_2d(
    call: Call,
    target: int,
    to_pitch: int,
    source: int,
    from_pitch: int,
    width: int,
    height: int,
    kind: Int,
    stream: int,
) -> None:
    copy(call, Side(target, (to_pitch,)), Side(source, (from_pitch,)), (height, width), kind, stream)


@exports("cudaMemcpy3D", "cudaMemcpy3DAsync", after_fault="skipped")
def memcpy_3d(call: Call, parameters: int, stream: int) -> None:
    copy(call, *sides_in(parameters), stream)


def sides_in(parameters: int) -> tuple[Side, Side, Sequence[int], int]:
    """cudaMemcpy3DParms has for each side an array, a position and a pitched pointer; then extent and kind."""
    words = (ctypes.c_uint64 * 20).from_address(parameters)
    source, target = (
        Side(address + (z * rows + y) * pitch + x, (rows * pitch, pitch))
        for _, x, y, z, address, pitch, _, rows in (words[:8], words[8:16])
    )
    return target, source, words[16:19][::-1], words[19] & 0xFFFFFFFF


@exports("cudaMemset", "cudaMemsetAsync", after_fault="skipped")
def memset(call: Call, target: int, value: Int, size: int, stream: int) -> None:
    _set(call, Side(target), (size,), value, stream)


@exports("cudaMemset2D", "cudaMemset2DAsync", after_fault="skipped")
def memset_2d(call: Call, target: int, pitch: int, value: Int, width: int, height: int, stream: int) -> None:
    _set(call, Side(target, (pitch,)), (height, width), value, stream)


@exports("cudaMemset3D", "cudaMemset3DAsync", after_fault="skipped")
def memset_3d(call: Call, target: Pitched, value: Int, extent: Extent, stream: int) -> None:
    address, pitch, _, rows = target
    _set(call, Side(address, (rows * pitch, pitch)), extent[::-1], value, stream)


def _within_symbol(symbol: int, size: int, offset: int, kind: int, outward: int) -> int:
    block = variable_at(symbol)
    if kind not in (outward, ON_DEVICE, DEFAULT):
        raise Failure("cudaErrorInvalidMemcpyDirection", "the variable is on the device", "crash")
    if offset + size > block.buffer.nbytes:
        reason = f"it copies {size} bytes at offset {offset} of {block}"
        raise Failure("cudaErrorInvalidValue", reason, "out_of_bounds")
    return block.buffer.address + offset


@exports("cudaMemcpyToSymbol", "cudaMemcpyToSymbolAsync", after_fault="skipped")
def to_symbol(call: Call, symbol: int, source: int, size: int, offset: int, kind: Int, stream: int) -> None:
    memcpy(call, _within_symbol(symbol, size, offset, kind, TO_DEVICE), source, size, kind, stream)


@exports("cudaMemcpyFromSymbol", "cudaMemcpyFromSymbolAsync", after_fault="skipped")
def from_symbol(call: Call, target: int, symbol: int, size: int, offset: int, kind: Int, stream: int) -> None:
    memcpy(call, target, _within_symbol(symbol, size, offset, kind, TO_HOST), size, kind, stream)


@exports("cudaGetSymbolAddress")
def symbol_address(call: Call, out: int, symbol: int) -> None:
    put_word(out, variable_at(symbol).buffer.address)


@exports("cudaGetSymbolSize")
def symbol_size(call: Call, out: int, symbol: int) -> None:
    put_word(out, variable_at(symbol).buffer.nbytes)
