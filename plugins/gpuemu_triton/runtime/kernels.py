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

from gpuemu_device.buffers import View
from gpuemu_device.engines import Launcher
from gpuemu_device.formats import numpy_dtype
from gpuemu_device.launches import Grid, LaunchResult
from gpuemu_device.recording import emulating, unsupported
from gpuemu_device.sanitizer.selection import select
from gpuemu_device.torch_cuda.storage import (
    dtype_name,
    unobserved,
)
from gpuemu_triton.engine.launch import Descriptor, launch
from gpuemu_triton.frontend import compile_program
from gpuemu_triton.runtime.specialisations import integer_constants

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
            raise unsupported(f"{src.name}: only @triton.jit kernels can be emulated, not Gluon or IR files")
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

    @functools.cached_property
    def _can_run_twice(self) -> bool:
        """A raw address would reach the program's own memory."""
        return not any(op.name in ("tt.int_to_ptr", "tt.print") for op in self._program.flow.ops)

    def _init_handles(self) -> None:
        threads = self.metadata.num_warps * 32
        if threads > MAX_THREADS:
            raise OutOfResources(threads, MAX_THREADS, "threads")

    def launch_metadata(self, *_: Any) -> None:
        return None

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._launch(grid, arguments)

    def run(self, *launcher_arguments: Any) -> None:
        # After the grid come a stream, a function, two kinds of metadata and two hooks.
        self._launch(launcher_arguments[:3], launcher_arguments[9:])

    def _launch(self, grid: Sequence[Any], arguments: Sequence[Any]) -> None:
        session = emulating()
        if session is None:
            raise RuntimeError(f"{self.name} was compiled inside gpuemu.emulate() and cannot run outside it")
        again = functools.partial(self._launch, tuple(map(operator.index, grid)))
        session.before_launch(again if self._can_run_twice else None, arguments)
        request, launcher, parameters = session.request, Launcher(session, self.name), self.src.fn.params
        with session.attempting(self.name, launches=False), unobserved():
            self._init_handles()
            if len(arguments) != len(parameters):
                raise TypeError(f"{self.name} takes {len(parameters)} arguments, constexprs included")
            values = [
                value if parameter.is_constexpr else _for_engine(value, parameter, launcher)
                for parameter, value in zip(parameters, arguments, strict=True)
            ]

        def execute(sizes: Grid) -> LaunchResult:
            program = self._program.with_rounded_loop_sums if request.rounds_loop_sums else self._program
            return launch(
                program,
                sizes,
                values,
                exact=request.exact,
                timeout=request.timeout,
                resolve=launcher.resolve,
                selection=select(session, sizes, self.name),
            )

        launcher.run(grid, self._constants, execute)


def _for_engine(value: Any, parameter: Any, launcher: Launcher) -> Any:
    if isinstance(value, tuple):
        return tuple(_for_engine(each, parameter, launcher) for each in value)
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        return Descriptor(
            _view(value.base, parameter, launcher),
            tuple(value.shape),
            tuple(value.strides),
            getattr(value, "padding", "zero"),
            getattr(value, "round_f32_to_tf32", False),
        )
    return _view(value, parameter, launcher) if hasattr(value, "data_ptr") else value


def _view(value: Any, parameter: Any, launcher: Launcher) -> View:
    is_tensor = isinstance(value, torch.Tensor)
    view = launcher.view(parameter.name, value) if is_tensor else _wrapped_view(value, parameter, launcher)
    if view is None:
        raise ValueError(
            f"Pointer argument (at {parameter.num}) cannot be accessed from Triton (cpu tensor?): "
            f"{parameter.name!r} is not on the device"
        )
    return view


def _wrapped_view(value: Any, parameter: Any, launcher: Launcher) -> View | None:
    """Triton takes any object with `data_ptr()` and `dtype`, such as the result of `triton.reinterpret`."""
    name = dtype_name(value.dtype)
    name = _TRITON_DTYPES.get(name, name)
    size = numpy_dtype(name).itemsize
    base = getattr(value, "base", None)
    if isinstance(base, torch.Tensor) and base.data_ptr() == value.data_ptr():
        view = _view(base, parameter, launcher)
        if view.itemsize == size:
            return replace(view, dtype=name)
    buffer = launcher.resolve(value.data_ptr())
    if buffer is None:
        return None
    offset = (value.data_ptr() - buffer.address) // size
    return View(buffer, name, offset, (buffer.nbytes // size - offset,), (1,))
