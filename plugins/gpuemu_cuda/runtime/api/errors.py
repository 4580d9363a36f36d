"""Asking for errors, which is also how code shows that it has seen one."""

from __future__ import annotations

import ctypes
import threading

from gpuemu_cuda.runtime.calls import Call
from gpuemu_cuda.runtime.declarations import error_name, error_text
from gpuemu_cuda.runtime.exports import Int, exports


def address_of(text: bytes) -> int:
    """Of a string that something keeps alive for good."""
    return ctypes.cast(ctypes.c_char_p(text), ctypes.c_void_p).value or 0


@exports("cudaGetLastError", "cudaPeekAtLastError", after_fault="works")
def last_error(call: Call) -> int:
    errors, thread = call.visit.last_errors, threading.get_native_id()
    code = errors.pop(thread, 0) if call.name == "cudaGetLastError" else errors.get(thread, 0)
    if code:
        call.visit.heed()
    return code


@exports("cudaGetErrorName", "cudaGetErrorString", after_fault="works")
def describe(call: Call, code: Int) -> int:
    call.visit.heed(code)
    return address_of(error_name(code) if call.name == "cudaGetErrorName" else error_text(code))
