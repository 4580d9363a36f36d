"""Reads and writes a cuBLAS call's arrays with the checks that a kernel would get."""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Literal, ParamSpec

import numpy as np

from gpuemu_core.sdk.basics import KernelFault, Kind, Unsupported
from gpuemu_core.sdk.kernels import Narrowing
from gpuemu_core.sdk.traces import Place
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.api.streams import stream_of
from gpuemu_cuda.runtime.blas.handles import Handle, handle_of
from gpuemu_cuda.runtime.calls import Call, Failure
from gpuemu_cuda.runtime.jobs import Job, submit
from gpuemu_cuda.runtime.undefined import require_untainted, undefined_states
from gpuemu_device.buffers import TAINTED, Buffer, View
from gpuemu_device.formats import numpy_dtype
from gpuemu_device.launches import WHOLE_PRODUCTS, Grid, LaunchResult
from gpuemu_device.streams.footprints import Touch, footprint_of, trace_for

_Arguments = ParamSpec("_Arguments")
_DTYPES = {"S": "float32", "D": "float64", "H": "float16"}


@dataclass(frozen=True)
class Array:
    """Where an operand is. A negative stride counts from the far end, as in BLAS."""

    name: str
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Values:
    data: np.ndarray
    undefined: np.ndarray  # broadcasts to the data's shape


def require(holds: bool, reason: str) -> None:
    if not holds:
        raise Failure("CUBLAS_STATUS_INVALID_VALUE", reason)


class Operation:
    def __init__(self, call: Call, handle: Handle) -> None:
        self.call, self.handle = call, handle
        self.waits = False  # for a result that the host gets
        self.dtype = _DTYPES.get(call.name.removeprefix("cublas").removeprefix("I")[0].upper(), "")
        self._read: dict[Buffer, None] = {}
        self._written: dict[Buffer, None] = {}
        self._rounded: dict[Buffer, Narrowing] = {}
        self._narrowings: dict[Narrowing, None] = {}
        self._origin: Mapping[str, Any] | None = None

    def result(self) -> LaunchResult:
        is_traced = self.call.visit.session.trace is not None  # the line is slow to find
        return LaunchResult(
            read=tuple(self._read),
            written=tuple(self._written),
            rounded=tuple(self._rounded.items()),
            narrowings=tuple(self._narrowings),
            replayable=False,
            store_lines=tuple((buffer, Place(*self._line())) for buffer in self._written if is_traced),
        )

    def narrow(self, role: Literal["dot_operand", "accumulator"], dtype: str) -> None:
        self._narrowings[Narrowing(role, dtype, *self._line(), looped=role == "accumulator")] = None

    def skips(self, products: int, read: Sequence[Array], written: Array) -> bool:
        """Under a sample, work that is too large only has its bounds checked."""
        session = self.call.visit.session
        largest = max(math.prod(each.shape) for each in (*read, written))
        if not session.request.sample or not (products > WHOLE_PRODUCTS or session.exceeds_sample(largest)):
            return False
        for each in read:
            self._view(each, "reads")
        self._view(written, "writes").forget()
        session.lost = True
        return True

    def read(self, array: Array) -> Values:
        view = self._view(array, "reads")
        if self.call.visit.session.exceeds_sample(math.prod(array.shape)):
            raise Unsupported(
                f"{self.call.name} at {self.call.where} cannot be run on a sample of {array.name}"
            )
        states = undefined_states(view)
        self._read[view.buffer] = None
        if states is None:
            return Values(_turned(array, view.values()), np.zeros((1,) * len(array.shape), bool))
        self._origin = self._origin or view.buffer.origin or self._details(array)
        return Values(_turned(array, view.values()), _turned(array, states != 0))

    def write(self, array: Array, values: Values) -> None:
        view = self._view(array, "writes")
        _turned(array, view.values())[...] = values.data
        view.mark_written()
        if values.undefined.any():
            view.set_states(
                _turned(array, np.broadcast_to(values.undefined, view.shape)) * TAINTED, self._origin
            )
        self._written[view.buffer] = None
        if array.dtype in ("float16", "bfloat16"):
            self._rounded[view.buffer] = Narrowing("intermediate", array.dtype, *self._line())

    def defined(self, array: Array) -> np.ndarray:
        """Values that decide what is done, and so must not be undefined."""
        values = self.read(array)
        if values.undefined.any():
            raise self._fault("uninitialised_read", f"reads {array.name}, which was never written", array)
        return values.data

    def scalar(self, name: str, address: int, dtype: str) -> Any:
        require(bool(address), f"{name} is null")
        if self.handle.scalars_on_device:
            return self.defined(Array(name, address, dtype, (1,), (1,)))[0]
        return self._on_host(name, address, dtype)[0]

    def give(self, address: int, value: Any, undefined: bool, dtype: str) -> None:
        """Returns one number, to wherever the pointer mode says."""
        require(bool(address), "result is null")
        if self.handle.scalars_on_device:
            self.write(Array("result", address, dtype, (1,), (1,)), Values(value, np.asarray(undefined)))
            return
        self._on_host("result", address, dtype)[0] = value
        self.waits = True
        self.call.visit.synchronise()
        if undefined:
            view = View(Buffer(address, numpy_dtype(dtype).itemsize), dtype, 0, (1,), (1,))
            view.buffer.origin = self._origin
            require_untainted(
                view, np.full(1, TAINTED, np.uint8), f"the result of {self.call.name} at {self.call.where}"
            )

    def _on_host(self, name: str, address: int, dtype: str) -> np.ndarray:
        block = self.call.block_at(address)
        if block and (block.span.freed or not block.host_sees):
            text = f"{name} points to {block}, but the pointer mode is CUBLAS_POINTER_MODE_HOST"
            raise self._fault("crash", text, Array(name, address, dtype, (), ()))
        memory = (ctypes.c_char * numpy_dtype(dtype).itemsize).from_address(address)
        return np.frombuffer(memoryview(memory), numpy_dtype(dtype))

    def _view(self, array: Array, verb: str) -> View:
        block, size = self.call.block_at(array.address), numpy_dtype(array.dtype).itemsize
        if block is None:
            text = f"{verb} {array.name} at {array.address:#x}, which is not device memory"
            raise self._fault("out_of_bounds", text, array)
        offset, strides = array.address - block.buffer.address, tuple(map(abs, array.strides))
        extent = size * (
            1 + sum((count - 1) * step for count, step in zip(array.shape, strides, strict=True))
        )
        if block.span.freed or offset + extent > block.buffer.nbytes:
            shape = " x ".join(map(str, array.shape))
            text = (
                f"{verb} {array.name} ({shape}), which spans {extent} bytes from offset {offset} of {block}"
            )
            raise self._fault("out_of_bounds", text, array)
        if offset % size:
            raise self._fault("crash", f"{verb} {array.name} at a misaligned address", array)
        view = View(block.buffer, array.dtype, offset // size, array.shape, strides)
        if trace := trace_for(view.buffer):
            trace.add_runs(
                view.buffer, Touch.READ if verb == "reads" else Touch.WRITE, footprint_of(view).runs()
            )
        return view

    def _line(self) -> tuple[str, int]:
        return sites.place_of(self.call.frames) or ("", 0)

    def _details(self, array: Array) -> dict[str, Any]:
        file, line = self._line()
        return {"kernel": self.call.name, "argument": array.name} | (
            {"file": file, "line": line} if line else {}
        )

    def _fault(self, kind: Kind, text: str, array: Array) -> KernelFault:
        return KernelFault(kind, f"{self.call.name} at {self.call.where}: {text}", self._details(array))


def _turned(array: Array, values: np.ndarray) -> np.ndarray:
    return np.flip(values, tuple(axis for axis, stride in enumerate(array.strides) if stride < 0))


def operation(
    compute: Callable[Concatenate[Operation, int, _Arguments], None],
) -> Callable[Concatenate[Call, int, _Arguments], None]:
    """Makes a function of the table from one that takes an `Operation` in place of the `Call`."""
    names = list(inspect.signature(compute).parameters)[2:]
    unchecked: Callable[..., None] = compute

    @functools.wraps(compute)
    def run(call: Call, handle: int, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        settings, given = replace(handle_of(handle)), dict[str, Any](zip(names, args, strict=True))
        stream, scalars = stream_of(call, settings.stream), dict[str, Any]()
        if not settings.scalars_on_device and call.timeline.capture_of(stream):
            if "out" in given:
                call.timeline.spoil_capture(stream)
                raise Failure(
                    "CUBLAS_STATUS_INTERNAL_ERROR", "the host cannot get a result in a capture", "crash"
                )
            scalars = {name: _copy_of_scalar(given[name]) for name in ("alpha", "beta") if given.get(name)}

        def do(call: Call) -> None:
            work = Operation(call, settings)
            frozen = {name: ctypes.addressof(scalar) for name, scalar in scalars.items()}

            def execute(grid: Grid) -> LaunchResult:
                with np.errstate(all="ignore"):
                    unchecked(work, handle, **given | frozen)
                return work.result()

            call.run((1, 1, 1), execute, library=True)
            if work.waits:
                call.timeline.drain(call.stream)

        submit(call, stream, Job("Kernel", do, list(given.values())))

    return run


def _copy_of_scalar(address: int) -> Any:
    """Its type is not known yet, so this is the most that it can take."""
    return ctypes.create_string_buffer(
        ctypes.string_at(address, min(8, mmap.PAGESIZE - address % mmap.PAGESIZE)), 8
    )
