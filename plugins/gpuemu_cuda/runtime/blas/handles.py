"""Handles, their modes, and statuses."""

from __future__ import annotations

from dataclasses import dataclass

from gpuemu_cuda.runtime.api.errors import address_of
from gpuemu_cuda.runtime.calls import Call, Failure, put_int, put_word
from gpuemu_cuda.runtime.exports import Int, exports
from gpuemu_device.streams.clocks import new_handle

STATUSES = {
    "SUCCESS": 0,
    "NOT_INITIALIZED": 1,
    "ALLOC_FAILED": 3,
    "INVALID_VALUE": 7,
    "ARCH_MISMATCH": 8,
    "MAPPING_ERROR": 11,
    "EXECUTION_FAILED": 13,
    "INTERNAL_ERROR": 14,
    "NOT_SUPPORTED": 15,
    "LICENSE_ERROR": 16,
}
_NAMES = {code: f"CUBLAS_STATUS_{name}".encode() for name, code in STATUSES.items()}
_VERSION = 130000


@dataclass
class Handle:
    stream: int = 0
    scalars_on_device: int = 0
    math_mode: int = 0


_handles: dict[int, Handle] = {}


def handle_of(handle: int) -> Handle:
    if handle not in _handles:
        raise Failure("CUBLAS_STATUS_NOT_INITIALIZED", "the handle was destroyed, or never created")
    return _handles[handle]


@exports("cublasCreate", "cublasLtCreate")
def create(call: Call, out: int) -> None:
    put_word(out, handle := new_handle())
    _handles[handle] = Handle()


@exports("cublasDestroy", "cublasLtDestroy")
def destroy(call: Call, handle: int) -> None:
    handle_of(handle)
    del _handles[handle]
    call.timeline.drain_all()
    call.visit.synchronise()


@exports("cublasSetStream")
def set_stream(call: Call, handle: int, stream: int) -> None:
    handle_of(handle).stream = stream


@exports("cublasGetStream")
def get_stream(call: Call, handle: int, out: int) -> None:
    put_word(out, handle_of(handle).stream)


@exports("cublasSetPointerMode")
def set_pointer_mode(call: Call, handle: int, mode: Int) -> None:
    handle_of(handle).scalars_on_device = mode


@exports("cublasGetPointerMode")
def get_pointer_mode(call: Call, handle: int, out: int) -> None:
    put_int(out, handle_of(handle).scalars_on_device)


@exports("cublasSetMathMode")
def set_math_mode(call: Call, handle: int, mode: Int) -> None:
    handle_of(handle).math_mode = mode


@exports("cublasGetMathMode")
def get_math_mode(call: Call, handle: int, out: int) -> None:
    put_int(out, handle_of(handle).math_mode)


@exports("cublasSetWorkspace", "cublasSetAtomicsMode")
def tune(call: Call, handle: int) -> None:
    """These change only how fast a GPU is."""
    handle_of(handle)


@exports("cublasGetVersion")
def version(call: Call, handle: int, out: int) -> None:
    put_int(out, _VERSION)


@exports("cublasGetStatusName", "cublasGetStatusString", after_fault="works")
def describe(call: Call, status: Int) -> int:
    return address_of(_NAMES.get(status, b"<unknown>"))
