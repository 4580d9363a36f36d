"""The part of the driver's API that programs of the runtime use too: tensor maps."""

from __future__ import annotations

import ctypes

from gpuemu_cuda.libraries import refusal
from gpuemu_cuda.runtime.calls import Call, put_int, put_word
from gpuemu_cuda.runtime.exports import Int, exports
from gpuemu_ptx.engine import tensor_maps

# What linking.py has the stubs of cudaGetDriverEntryPoint hand out.
FUNCTIONS = ("cuInit", "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress")
_INVALID_VALUE, _NOT_SUPPORTED = 1, 801  # of CUresult, which cudaGetLastError never sees


def _invalid(call: Call, reason: object) -> int:
    call.visit.note(f"{call.name} at {call.where} failed with CUDA_ERROR_INVALID_VALUE: {reason}")
    return _INVALID_VALUE


@exports("cuInit", after_fault="works")
def initialise(call: Call) -> None:
    """The emulated device is always ready."""


@exports("cuTensorMapEncodeTiled", after_fault="works")
def encode_tiled(
    call: Call,
    out: int,
    data_type: Int,
    rank: Int,
    address: int,
    sizes: int,
    strides: int,
    box: int,
    steps: int,
    interleave: Int,
    swizzle: Int,
    _promotion: Int,
    fill: Int,
) -> int | None:
    if call.visit.arch.capability < 90:
        return _NOT_SUPPORTED
    if not (1 <= rank <= tensor_maps.MAX_RANK and out and sizes and box and steps and (strides or rank == 1)):
        return _invalid(call, f"a pointer is null, or the rank {rank} is not 1 to {tensor_maps.MAX_RANK}")
    try:
        content = tensor_maps.encode(
            address,
            data_type,
            (ctypes.c_uint64 * rank).from_address(sizes)[:],
            (ctypes.c_uint64 * (rank - 1)).from_address(strides)[:],
            (ctypes.c_uint32 * rank).from_address(box)[:],
            swizzle=swizzle,
            fill=fill,
            element_strides=(ctypes.c_uint32 * rank).from_address(steps)[:],
            interleave=interleave,
        )
    except ValueError as error:
        return _invalid(call, error)
    ctypes.memmove(out, content, len(content))
    return None


@exports("cuTensorMapReplaceAddress", after_fault="works")
def replace_address(call: Call, tensor_map: int, address: int) -> int | None:
    if not tensor_map or address % 16:
        return _invalid(call, "the map is null, or the address is no multiple of 16 bytes")
    put_word(tensor_map + tensor_maps.FIELDS["global_address"][0], address)
    return None


@exports("cudaGetDriverEntryPoint")
def entry_point(call: Call, symbol: int, _out: int, _flags: int, result: int) -> None:
    name = ctypes.string_at(symbol).decode(errors="replace")
    if name not in FUNCTIONS:
        raise refusal(name, call.where)
    if result:
        put_int(result, 0)


@exports("cudaGetDriverEntryPointByVersion")
def entry_point_by_version(call: Call, symbol: int, out: int, _version: Int, flags: int, result: int) -> None:
    entry_point(call, symbol, out, flags, result)
