"""A compiled kernel as Triton's launcher expects one, with the engine behind it."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_device.archs import ARCHS
from gpuemu_device.buffers import View
from gpuemu_device.engines import Launcher
from gpuemu_device.formats import numpy_dtype
from gpuemu_device.launches import Grid, LaunchResult, checked_grid
from gpuemu_device.recording import Recording, emulating, unsupported
from gpuemu_device.torch_cuda.storage import (
    dtype_name,
    unobserved,
)
from gpuemu_ptx.engine.layout import WARP
from gpuemu_triton.compiled.estimates import most_shared_bytes
from gpuemu_triton.compiled.specialisation import Specialisation
from gpuemu_triton.engine.launch import Descriptor
from gpuemu_triton.runtime.coverage import KernelCoverage
from gpuemu_triton.runtime.engines import Work
from gpuemu_triton.runtime.rehearsals import current_rehearsal
from gpuemu_triton.runtime.specialisations import integer_constants
from gpuemu_triton.runtime.stops import code_to_run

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


class _Metadata(types.SimpleNamespace):
    def __init__(self, kernel: Specialisation) -> None:
        super().__init__(
            **{**kernel.options, "name": kernel.name, "target": kernel.target, "_kernel": kernel}
        )

    @property
    def shared(self) -> int:
        return int(self._kernel.compiled.shared)


class EmulatedKernel:
    # Only ptxas knows the real figures. Persistent kernels divide by these to size their grids.
    n_regs = 32
    n_spills = 0
    n_max_threads = MAX_THREADS
    function = module = packed_metadata = None

    def __init__(self, src: Any, target: Any = None, options: Any = None, **_: Any) -> None:
        if not hasattr(src, "fn"):
            raise unsupported(f"{src.name}: only kernels written in Python can be emulated, not IR files")
        self.src = src
        self._kernel = Specialisation(src, target, options)
        self.name = self._kernel.name
        self.metadata = _Metadata(self._kernel)
        self._constants = integer_constants(src)

    @functools.cached_property
    def hash(self) -> str:
        return str(self.src.hash())

    @functools.cached_property
    def asm(self) -> Any:
        """PTX and the other stages, from Triton's real compiler."""
        return triton.compile(self.src, target=self.metadata.target, options=self._kernel.options).asm

    @functools.cached_property
    def _coverage(self) -> KernelCoverage:
        return KernelCoverage(self.src, self._kernel.program)

    @functools.cached_property
    def _can_run_twice(self) -> bool:
        """A raw address would reach the program's own memory."""
        program = self._kernel.program
        return bool(program and not any(op.name in ("tt.int_to_ptr", "tt.print") for op in program.flow.ops))

    @functools.cached_property
    def _shortage(self) -> tuple[int, int, str] | None:
        """What a GPU finds as it loads the kernel. Few kernels need compiling to tell."""
        kernel, threads = self._kernel, self.metadata.num_warps * WARP
        limit = ARCHS[f"sm_{kernel.target.arch}"].shared_kib_per_block << 10
        may_exceed = not kernel.program or most_shared_bytes(kernel.program, self.metadata.num_stages) > limit
        with suppress(Unsupported):
            if may_exceed and kernel.compiled.shared > limit:
                return kernel.compiled.shared, limit, "shared memory"
        return (threads, MAX_THREADS, "threads") if threads > MAX_THREADS else None

    def _init_handles(self) -> None:
        if self._shortage:
            raise OutOfResources(*self._shortage)

    def launch_metadata(self, *_: Any) -> None:
        return None

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._launch(grid, arguments, stream)

    def run(self, *launcher_arguments: Any) -> None:
        # After the grid come a stream, a function, two kinds of metadata and two hooks.
        self._launch(launcher_arguments[:3], launcher_arguments[9:], launcher_arguments[3])

    def _launch(self, grid: Sequence[Any], arguments: Sequence[Any], stream: int | None = None) -> None:
        session = emulating()
        if session is None:
            raise RuntimeError(f"{self.name} was compiled inside gpuemu.emulate() and cannot run outside it")
        again = functools.partial(self._launch, tuple(map(operator.index, grid)))
        if (rehearsal := current_rehearsal()) is None:
            session.before_launch(again if self._can_run_twice else None, arguments)
        launcher, parameters = Launcher(session, self.name, stream), self.src.fn.params
        with session.attempting(self.src.name, launches=False), unobserved():
            self._init_handles()
            kernel = code_to_run(session, self._kernel)
            if len(arguments) != len(parameters):
                raise TypeError(f"{self.name} takes {len(parameters)} arguments, constexprs included")
            values = [
                value if parameter.is_constexpr else _for_engine(value, parameter, launcher)
                for parameter, value in zip(parameters, arguments, strict=True)
            ]

        work = Work(kernel, values, launcher.resolve)
        if rehearsal:
            with session.attempting(self.src.name, launches=False):
                return work.rehearse(session, checked_grid(grid), rehearsal)
        # A graph may replay it in a later session.
        launcher.run(grid, self._constants, lambda sizes: self._run(work, emulating() or session, sizes))

    def _run(self, work: Work, session: Recording, grid: Grid) -> LaunchResult:
        if tally := session.tally:
            self._coverage.add(tally, grid, work.arguments, session.tuning.config)
        return work.run(session, grid)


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
