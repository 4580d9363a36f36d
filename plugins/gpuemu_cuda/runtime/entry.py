"""Where the shim's calls arrive. No exception may leave: ctypes would print it and carry on."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from typing import Any

from gpuemu_cuda.libraries import refusal
from gpuemu_cuda.runtime.calls import HEAP, LOCK, Call, Failure, new_visit, open_visit, visiting
from gpuemu_cuda.runtime.declarations import error_code
from gpuemu_cuda.runtime.functions import BLAS_STATUSES, export_of, plain_name
from gpuemu_cuda.runtime.visits import Complaint
from gpuemu_device.streams.timeline import StreamError

# Makes the shim throw, out of a loop that ignores errors and waits for a device that will never answer.
ABANDON = 2**64 - 1
MAX_SKIPPED = 1000
_WORDS = ctypes.POINTER(ctypes.c_uint64)


def _enter(symbol: bytes, words: Any, frames: Any, depth: int) -> int:
    visit = (opened := open_visit()) or new_visit()
    with contextlib.nullcontext() if opened else visiting(visit), LOCK:
        per_thread = symbol.endswith((b"_ptds", b"_ptsz"))
        call = Call(plain_name(symbol.decode()), tuple(frames[:depth]), visit, per_thread=per_thread)
        outer, visit.doing = visit.doing, visit.doing or (call.name, call.frames)
        try:
            return _answer(call, words)
        except Failure as failure:
            return _fail(call, failure)
        except StreamError as error:
            name = "CUBLAS_STATUS_EXECUTION_FAILED" if call.name.startswith("cublas") else error.name
            return _fail(call, Failure(name, error.reason, "crash"))
        except BaseException as error:  # noqa: BLE001 - raised again once the native code has returned
            visit.stop(error)
            return _sticky(call)
        finally:
            visit.doing = outer
            HEAP.hide()


def _answer(call: Call, words: Any) -> int:
    visit, export = call.visit, export_of(call.name)
    if export is None:
        raise refusal(call.name, call.where)
    if visit.sticky and export.after_fault == "skipped":
        visit.skipped += 1
        if visit.skipped >= MAX_SKIPPED and "Launch" in call.name:
            visit.abandon()
            return ABANDON
        return _sticky(call)
    result = export.function(call, *export.arguments(words))
    return _sticky(call) if visit.sticky and export.after_fault == "fails" else result or 0


def _sticky(call: Call) -> int:
    call.visit.last_errors[threading.get_native_id()] = call.visit.sticky
    return BLAS_STATUSES["EXECUTION_FAILED"] if call.name.startswith("cublas") else call.visit.sticky


def _fail(call: Call, failure: Failure) -> int:
    thread = threading.get_native_id()
    what = f"the launch of {failure.kernel}" if failure.kernel else call.name
    text = f"{what} at {call.where} failed with {failure.error}: {failure.reason}"
    if failure.error.startswith("CUBLAS"):
        code = BLAS_STATUSES[failure.error.removeprefix("CUBLAS_STATUS_")]
    else:
        code = call.visit.last_errors[thread] = error_code(failure.error)
    if failure.defect:
        call.visit.complain(Complaint(failure.defect, text, call.frames, code, thread, failure.kernel))
    elif failure.reason:
        call.visit.note(text)
    return code


_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, _WORDS, _WORDS, ctypes.c_int)(_enter)
ADDRESS = ctypes.cast(_CALLBACK, ctypes.c_void_p).value
