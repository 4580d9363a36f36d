"""Copying and setting memory, within bounds, with what is known of each byte."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_cuda.runtime.api.registration import variable_at
from gpuemu_cuda.runtime.calls import Call, Failure, put_word
from gpuemu_cuda.runtime.exports import Extent, Int, Pitched, exports
from gpuemu_cuda.runtime.heap import POISON, Block
from gpuemu_cuda.runtime.undefined import require_untainted, undefined_states
from gpuemu_device.buffers import UNWRITTEN, Buffer, View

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


def copy(call: Call, target: Side, source: Side, shape: Sequence[int], kind: int) -> None:
    if not 0 <= kind <= DEFAULT:
        raise Failure("cudaErrorInvalidMemcpyDirection", f"{kind} is no direction", "crash")
    if 0 in shape:
        return
    if narrow := [
        side.pitches[-1] for side in (target, source) if side.pitches and side.pitches[-1] < shape[-1]
    ]:
        reason = f"rows of {shape[-1]} bytes do not fit a pitch of {narrow[0]}"
        raise Failure("cudaErrorInvalidPitchValue", reason, "crash")
    # A GPU goes by what the pointers are, and only insists that the side said to be the device's is known to it.
    written, block = _reach(call, target, shape, "writes", on_device=kind in (TO_DEVICE, ON_DEVICE))
    read, origin = _reach(call, source, shape, "reads", on_device=kind in (TO_HOST, ON_DEVICE))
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


def _set(call: Call, target: Side, shape: Sequence[int], value: int) -> None:
    if 0 in shape:
        return
    if target.pitches and target.pitches[-1] < shape[-1]:
        reason = f"rows of {shape[-1]} bytes do not fit a pitch of {target.pitches[-1]}"
        raise Failure("cudaErrorInvalidValue", reason, "crash")
    written, _ = _reach(call, target, shape, "writes", on_device=True)
    if not call.visit.session.exceeds_sample(math.prod(shape) // _TYPICAL_ELEMENT):
        written.values()[...] = value & 0xFF
        written.mark_written()
    elif written.covers_buffer() and not value & 0xFF:
        written.buffer.clear()
    else:
        _skip(call, written)
    call.launcher.copied(None, written.buffer)


@exports("cudaMemcpy", "cudaMemcpyAsync", after_fault="skipped")
def memcpy(call: Call, target: int, source: int, size: int, kind: Int) -> None:
    copy(call, Side(target), Side(source), (size,), kind)


@exports("cudaMemcpyPeer", "cudaMemcpyPeerAsync", after_fault="skipped")
def memcpy_peer(call: Call, target: int, to_device: Int, source: int, from_device: Int, size: int) -> None:
    if to_device or from_device:
        raise Failure("cudaErrorInvalidDevice", "there is only device 0")
    memcpy(call, target, source, size, ON_DEVICE)


@exports("cudaMemcpy2D", "cudaMemcpy2DAsync", after_fault="skipped")
def memcpy_2d(
    call: Call, target: int, to_pitch: int, source: int, from_pitch: int, width: int, height: int, kind: Int
) -> None:
    copy(call, Side(target, (to_pitch,)), Side(source, (from_pitch,)), (height, width), kind)


@exports("cudaMemcpy3D", "cudaMemcpy3DAsync", after_fault="skipped")
def memcpy_3d(call: Call, parameters: int) -> None:
    """cudaMemcpy3DParms has for each side an array, a position and a pitched pointer; then extent and kind."""
    words = (ctypes.c_uint64 * 20).from_address(parameters)
    source, target = (
        Side(address + (z * rows + y) * pitch + x, (rows * pitch, pitch))
        for _, x, y, z, address, pitch, _, rows in (words[:8], words[8:16])
    )
    copy(call, target, source, words[16:19][::-1], words[19] & 0xFFFFFFFF)


@exports("cudaMemset", "cudaMemsetAsync", after_fault="skipped")
def memset(call: Call, target: int, value: Int, size: int) -> None:
    _set(call, Side(target), (size,), value)


@exports("cudaMemset2D", "cudaMemset2DAsync", after_fault="skipped")
def memset_2d(call: Call, target: int, pitch: int, value: Int, width: int, height: int) -> None:
    _set(call, Side(target, (pitch,)), (height, width), value)


@exports("cudaMemset3D", "cudaMemset3DAsync", after_fault="skipped")
def memset_3d(call: Call, target: Pitched, value: Int, extent: Extent) -> None:
    address, pitch, _, rows = target
    _set(call, Side(address, (rows * pitch, pitch)), extent[::-1], value)


def _within_symbol(symbol: int, size: int, offset: int, kind: int, outward: int) -> int:
    block = variable_at(symbol)
    if kind not in (outward, ON_DEVICE, DEFAULT):
        raise Failure("cudaErrorInvalidMemcpyDirection", "the variable is on the device", "crash")
    if offset + size > block.buffer.nbytes:
        reason = f"it copies {size} bytes at offset {offset} of {block}"
        raise Failure("cudaErrorInvalidValue", reason, "out_of_bounds")
    return block.buffer.address + offset


@exports("cudaMemcpyToSymbol", "cudaMemcpyToSymbolAsync", after_fault="skipped")
def to_symbol(call: Call, symbol: int, source: int, size: int, offset: int, kind: Int) -> None:
    memcpy(call, _within_symbol(symbol, size, offset, kind, TO_DEVICE), source, size, kind)


@exports("cudaMemcpyFromSymbol", "cudaMemcpyFromSymbolAsync", after_fault="skipped")
def from_symbol(call: Call, target: int, symbol: int, size: int, offset: int, kind: Int) -> None:
    memcpy(call, target, _within_symbol(symbol, size, offset, kind, TO_HOST), size, kind)


@exports("cudaGetSymbolAddress")
def symbol_address(call: Call, out: int, symbol: int) -> None:
    put_word(out, variable_at(symbol).buffer.address)


@exports("cudaGetSymbolSize")
def symbol_size(call: Call, out: int, symbol: int) -> None:
    put_word(out, variable_at(symbol).buffer.nbytes)
