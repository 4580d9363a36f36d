"""A kernel made ready to test: its op as it takes it, its framework and its device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from gpuemu_core.adapters import adapter_for
from gpuemu_core.adapters.detect import detect_framework
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.calling import fit
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options, parse_dims
from gpuemu_core.model.registration import registration_of
from gpuemu_core.ops import find_op, resolve_op
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.plugin.device import Ration, Sample
from gpuemu_core.run.adapting import adapted
from gpuemu_core.run.stateful import with_state
from gpuemu_core.run.tolerances import calibrated, with_tolerances

NO_OP = "say which op"


@dataclass(frozen=True)
class Subject:
    kernel: Callable[..., Any]
    op: Op
    adapter: Adapter
    device: str
    options: Options
    # Entered round each call of the kernel, so that a supervisor can time it.
    watch: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    moved_from: str | None = None  # the device that it left for the CPU
    notes: tuple[str, ...] = ()  # warnings that every verdict carries
    sample: Sample | None = None  # as a session takes these two
    muted: bool = False
    records_coverage: bool = False
    is_brief: bool = False  # An earlier case has failed, so another failure needs no diagnosis.
    gauges: bool = False  # A pass says how near it is to failing.
    is_live: bool = False  # It replays a live call, and is judged as that was.
    ration: Ration = field(default_factory=lambda: Ration("some"))
    crop: Callable[[Sequence[Any]], Sequence[Any]] = list  # from a sample's results to what is read of them
    needed: Callable[[], Mapping[str, Any]] = dict  # a sample's inputs of which every element counts

    @contextlib.contextmanager
    def watching(self, inner: AbstractContextManager[object]) -> Iterator[None]:
        with self.watch(), inner:
            yield

    @property
    def device_name(self) -> str:
        return self.options.arch if self.device == "emulated" else self.adapter.describe_device(self.device)


def prepare(kernel: Callable[..., Any], op: Op | str | None, options: Options) -> Subject:
    name = kernel_name(kernel)
    if hasattr(kernel, "run") and hasattr(kernel, "arg_names") and not registration_of(kernel):
        raise UsageError(
            f"{name} is a Triton kernel; test the Python function that allocates and launches it"
        )
    if isinstance(kernel, type) and hasattr(kernel, "backward") and hasattr(kernel, "apply"):
        kernel = kernel.apply  # a torch.autograd.Function
    elif isinstance(kernel, type) and {"forward", "__call__"} & set(dir(kernel)):
        raise UsageError(f"{name} is a class; give an instance of it, or a function that calls one")
    if not callable(kernel):
        raise UsageError(f"{name} is not a function")
    op = op_of(kernel) if op is None else resolve_op(op)
    adapter = adapter_for(
        options.framework or detect_framework(kernel, None if op.reference_framework else op.reference)
    )
    if options.grad and op.builtin and not op.builtin.vjp:
        raise UsageError(f"{op.name} has no gradient to check")
    called = adapted(kernel, op, name)
    op = with_tolerances(fit(op, called), atol=options.atol, rtol=options.rtol, precision=options.precision)
    if options.calibration:
        op = calibrated(op, options.calibration, kernel=kernel, grad=options.grad)
    layouts = (options.layouts or op.layouts) if adapter.strided else ("contiguous",)
    op = op.changed(dtypes=options.dtypes or op.dtypes, layouts=layouts)
    if options.dims or options.constraints:
        op = op.narrowed(parse_dims(options.dims or {}), options.constraints or ())
    op.refuse_oversize(op.smallest)
    called, op = with_state(called, op, adapter)
    return Subject(called, op, adapter, adapter.choose_device(options.device), options)


def op_of(kernel: Callable[..., Any]) -> Op:
    """The op that a kernel was decorated with, or else the built-in of the same name."""
    if (registration := registration_of(kernel)) is not None:
        return registration.op()
    name = kernel_name(kernel)
    if (op := find_op(name)) is not None:
        return op
    words = name.split("_")
    parts = [
        "_".join(words[start:end]) for start in range(len(words)) for end in range(len(words), start, -1)
    ]
    likely = next((op.name for part in parts if (op := find_op(part))), "NAME")
    raise UsageError(
        f'{NO_OP} {name} computes: pass --op {likely}, or decorate it with @gpuemu.validate("{likely}"); '
        "`gpuemu ops` lists them"
    )


def kernel_name(kernel: object) -> str:
    while isinstance(kernel, functools.partial):
        kernel = kernel.func
    if getattr(kernel, "__name__", None) in ("apply", "forward", "call") and hasattr(kernel, "__self__"):
        kernel = kernel.__self__
    return str(getattr(kernel, "__name__", type(kernel).__name__))
