"""A compiled kernel as Triton's launcher expects one, with the engine behind it."""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from gpuemu_core.base.errors import KernelFault, Unsupported
from gpuemu_device.buffers import Buffer, View
from gpuemu_device.recording import Recording, emulating
from gpuemu_device.torch_cuda import precision
from gpuemu_device.torch_cuda.storage import (
    MEMORY,
    Allocation,
    allocation_of,
    dtype_name,
    unobserved,
    view_of,
)
from gpuemu_triton.engine.launch import Descriptor, launch
from gpuemu_triton.frontend import compile_program
from gpuemu_triton.runtime.specialisations import integer_constants, trimmed

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_THREADS = 1024
# Triton's names, as `triton.reinterpret` takes them, where they are not torch's.
_TRITON_DTYPES = {
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "int1": "bool",
}


def _without_hints(source: Any) -> Any:
    """Divisibility only guides code generation, and would make a new program of every other size."""
    plain = copy.copy(source)
    plain.attrs = {}
    return plain


def _for_emulation(options: Mapping[str, Any]) -> dict[str, Any]:
    # Without `debug`, the front end builds its overflow checks only for them to be deleted.
    return {**options, "num_stages": 1, **({} if options.get("debug") else {"sanitize_overflow": False})}


class EmulatedKernel:
    # Only ptxas knows the real figures. Persistent kernels divide by these to size their grids.
    n_regs = 32
    n_spills = 0
    n_max_threads = MAX_THREADS
    function = module = packed_metadata = None

    def __init__(self, src: Any, target: Any = None, options: Any = None, **_: Any) -> None:
        if not hasattr(src, "fn") or src.fn.is_gluon():
            raise Unsupported(f"{src.name}: only @triton.jit kernels can be emulated, not Gluon or IR files")
        self.src = src
        self.name = src.name
        self._options = options
        self.metadata = types.SimpleNamespace(
            **{**options, "name": self.name, "target": target, "shared": 1024}
        )
        self._program = compile_program(_without_hints(src), target, _for_emulation(options))
        self._constants = integer_constants(src)

    @functools.cached_property
    def hash(self) -> str:
        return str(self.src.hash())

    @functools.cached_property
    def asm(self) -> Any:
        """PTX and the other stages, from Triton's real compiler."""
        return triton.compile(self.src, target=self.metadata.target, options=self._options).asm

    def _init_handles(self) -> None:
        threads = self.metadata.num_warps * 32
        if threads > MAX_THREADS:
            raise OutOfResources(threads, MAX_THREADS, "threads")

    def launch_metadata(self, *_: Any) -> None:
        return None

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._launch((*grid, 1, 1)[:3], arguments)

    def run(self, *launcher_arguments: Any) -> None:
        # After the grid come a stream, a function, two kinds of metadata and two hooks.
        self._launch(launcher_arguments[:3], launcher_arguments[9:])

    def _launch(self, sizes: Sequence[Any], arguments: Sequence[Any]) -> None:
        session = emulating()
        if session is None:
            raise RuntimeError(f"{self.name} was compiled inside gpuemu.emulate() and cannot run outside it")
        self._init_handles()
        grid = tuple(map(operator.index, sizes))
        missing = len(self.src.fn.params) - len(arguments)
        if missing:
            raise TypeError(f"{self.name} takes {len(self.src.fn.params)} arguments, constexprs included")
        passed: dict[int, Allocation] = {}
        with unobserved():
            values = [
                value if parameter.is_constexpr else _for_engine(value, parameter, passed)
                for parameter, value in zip(self.src.fn.params, arguments, strict=True)
            ]
        if 0 in grid:
            return
        if not all(0 < size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument (grid {grid} is outside {MAX_GRID})")
        session.launched(self.name, trimmed(grid), self._constants)
        self._execute(session, grid, values, passed)

    def _execute(
        self, session: Recording, grid: tuple[int, ...], values: list[Any], passed: dict[int, Allocation]
    ) -> None:
        def resolve(address: int) -> Buffer | None:
            found = MEMORY.holding(address)
            return None if found is None else passed.setdefault(id(found.buffer), found).buffer

        request = session.request
        program = self._program.with_rounded_loop_sums if request.rounds_loop_sums else self._program
        try:
            result = launch(
                program, grid, values, exact=request.exact, timeout=request.timeout, resolve=resolve
            )
        except KernelFault as fault:
            session.found(fault)
            raise
        for allocation in passed.values():
            allocation.last_kernel = self.name
        for warning in result.warnings:
            session.note(warning)
        if not session.in_trial:
            _account(session, result, passed)


def _account(session: Recording, result: Any, passed: Mapping[int, Allocation]) -> None:
    """Carry rounding from what the launch read to what it wrote."""
    session.narrow(result.narrowings)
    inherited = precision.consume(session, [passed[id(buffer)] for buffer in result.read])
    inexact = not session.request.exact or any(buffer.inexact for buffer in result.read)
    stored = {id(buffer): narrowing for buffer, narrowing in result.rounded}
    for buffer in result.written:
        allocation = passed[id(buffer)]
        allocation.rounded = precision.coarsest([stored.get(id(buffer)), inherited, allocation.rounded])
        buffer.inexact |= inexact


def _for_engine(value: Any, parameter: Any, passed: dict[int, Allocation]) -> Any:
    if isinstance(value, tuple):
        return tuple(_for_engine(each, parameter, passed) for each in value)
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        return Descriptor(
            _view(value.base, parameter, passed),
            tuple(value.shape),
            tuple(value.strides),
            getattr(value, "padding", "zero"),
            getattr(value, "round_f32_to_tf32", False),
        )
    return _view(value, parameter, passed) if hasattr(value, "data_ptr") else value


def _view(value: Any, parameter: Any, passed: dict[int, Allocation]) -> View:
    if not isinstance(value, torch.Tensor):
        return _wrapped_view(value, parameter, passed)
    if value.is_cuda:
        raise Unsupported(
            f"argument {parameter.name!r} is on the real GPU; inside emulate(), pass x.to('cuda')"
        )
    allocation = allocation_of(value)
    if not (allocation.on_device or allocation.pinned or value.numel() == 0):
        raise _not_on_device(parameter)
    passed[id(allocation.buffer)] = allocation
    return view_of(value)


def _wrapped_view(value: Any, parameter: Any, passed: dict[int, Allocation]) -> View:
    """Triton takes any object with `data_ptr()` and `dtype`, such as the result of `triton.reinterpret`."""
    name = dtype_name(value.dtype)
    name = _TRITON_DTYPES.get(name, name)
    base = getattr(value, "base", None)
    if isinstance(base, torch.Tensor) and base.data_ptr() == value.data_ptr():
        view = _view(base, parameter, passed)
        if replace(view, dtype=name).itemsize == view.itemsize:
            return replace(view, dtype=name)
    allocation = MEMORY.holding(value.data_ptr())
    if allocation is None:
        raise _not_on_device(parameter)
    buffer = allocation.buffer
    passed[id(buffer)] = allocation
    size = View(buffer, name, 0, (), ()).itemsize
    offset = (value.data_ptr() - buffer.address) // size
    return View(buffer, name, offset, (buffer.nbytes // size - offset,), (1,))


def _not_on_device(parameter: Any) -> ValueError:
    return ValueError(
        f"Pointer argument (at {parameter.num}) cannot be accessed from Triton (cpu tensor?): "
        f"{parameter.name!r} is not on the device"
    )
