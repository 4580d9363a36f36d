"""The session on a real GPU: it watches launches and torch ops, and emulates nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from gpuemu_core.base.errors import Unsupported, UsageError
from gpuemu_core.model.observation import Narrowing
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_triton.frontend import compile_program
from gpuemu_triton.host import guards, precision
from gpuemu_triton.host.aten import ALLOCATORS, Call, Effect, describe, describe_call, run_inside
from gpuemu_triton.host.modes import DISPATCH_MODES, Watcher
from gpuemu_triton.host.patches import PatchSet, around
from gpuemu_triton.host.recording import Recording, current, user_line
from gpuemu_triton.host.shared import opened
from gpuemu_triton.host.specialisations import integer_constants, options_of, trimmed
from gpuemu_triton.host.storage import allocation_of, has_memory, is_wrapper, known, tensors_in, unobserved

_MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "_addmm_activation"})


class GpuSession(Recording):
    def __init__(self, request: SessionRequest) -> None:
        super().__init__(request, None)
        self.guarded: list[guards.Guarded] = []

    def to_device(self, tensor: Any) -> Any:
        raise UsageError("to_device is for the emulator; on a real GPU, copy the tensor there")

    def check_written(self, tensor: Any) -> None:
        with unobserved(), torch._C._DisableTorchDispatch():
            _notice_unseen_writes(self, [tensor])
            guards.check_bands(self, self.guarded)
            guards.check_poison(self, tensor)

    def exact_values(self, tensor: Any) -> None:
        return None


def _watching() -> GpuSession | None:
    session = current()
    return session if isinstance(session, GpuSession) else None


def _notice_unseen_writes(session: Recording, used: Sequence[Any]) -> None:
    """An allocation that is used, though no launch or torch op touched it, was filled by native code."""
    session.unseen |= any(allocation and allocation.poisoned for allocation in map(known, used))


class _Watch(Watcher):
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        session = _watching()
        if session is None:
            return func(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented
        if not isinstance(func, torch._ops.OpOverload):
            session.unseen = True
            return func(*args, **kwargs)
        operator = describe(func)
        if operator.effect is Effect.VIEW:
            if operator.name == "resize":
                guards.make_resizable(args[0])
            elif operator.name == "lift_fresh" and args[0].is_cuda:
                precision.made_from_data(args[0])
            return func(*args, **kwargs)
        call = describe_call(func, args, kwargs)
        on_gpu = any(tensor.is_cuda for tensor in call.tensors)
        if call.effect is Effect.COMPOSITE or (call.effect is Effect.PYTHON and on_gpu):
            return run_inside(self, call)
        result = call.run()
        if operator.name in ALLOCATORS and not call.mutated and result.is_cuda and has_memory(result):
            return guards.guard(result, session.guarded)
        _follow(session, call, result)
        return result


def _follow(session: GpuSession, call: Call, result: Any) -> None:
    written = [tensor for tensor in call.written(result) if tensor.is_cuda and has_memory(tensor)]
    session.unseen |= call.effect is Effect.OPAQUE
    _notice_unseen_writes(session, call.read)
    precision.follow(session, call, written)
    for tensor in written:
        allocation_of(tensor).poisoned = False
    if written and written[0].dtype == torch.float32 and _may_use_tf32(call.operator.name):
        session.narrow([Narrowing("dot_operand", "tf32", *user_line())])


def _may_use_tf32(name: str) -> bool:
    if name in _MATRIX_PRODUCTS:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return "convolution" in name and torch.backends.cudnn.conv.fp32_precision == "tf32"


def _launch(original: Callable[..., Any], function: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
    session = _watching()
    if session is None or kwargs.get("warmup"):
        return original(function, *args, grid=grid, **kwargs)
    seen: dict[str, Any] = {}

    def spy(bound: dict[str, Any]) -> Any:
        seen.update(bound=bound, grid=grid(bound) if callable(grid) else grid)
        return seen["grid"]

    kernel = original(function, *args, grid=spy, **kwargs)
    if seen and all(sizes := [int(size) for size in seen["grid"]]):
        session.launched(kernel.name, trimmed(sizes), integer_constants(kernel.src))
        _account(session, kernel, seen["bound"])
    return kernel


def _account(session: GpuSession, kernel: Any, bound: dict[str, Any]) -> None:
    passed = {
        name: [allocation_of(each) for each in tensors_in([_base(value)]) if has_memory(each)]
        for name, value in bound.items()
    }
    allocations = [each for found in passed.values() for each in found]
    for allocation in allocations:
        allocation.poisoned, allocation.last_kernel = False, kernel.name
    program = analysed(kernel)
    if program is None:
        session.unseen = True
    elif not session.in_trial:
        session.narrow(program.narrowings)
        # Nothing shows which arguments a real launch reads, so each counts as read.
        precision.consume(session, allocations)
        for name, narrowing in program.rounded_stores.items():
            for allocation in passed.get(name, ()):
                allocation.rounded = narrowing


def _base(value: Any) -> Any:
    return value if isinstance(value, torch.Tensor) else getattr(value, "base", value)


def analysed(kernel: Any) -> Any:
    if not hasattr(kernel, "_gpuemu_program"):
        kernel._gpuemu_program = None
        if not kernel.src.fn.is_gluon():
            with suppress(Unsupported):  # the GPU can run it, but its precision is unknown
                program = compile_program(kernel.src, kernel.metadata.target, options_of(kernel.metadata))
                _ = program.narrowings
                kernel._gpuemu_program = program
    return kernel._gpuemu_program


_WATCH = _Watch()
_PATCHES = PatchSet([around(JITFunction, "run", _launch)])


@contextmanager
def gpu_session(request: SessionRequest) -> Iterator[GpuSession]:
    session = GpuSession(request)
    # Backward would otherwise run on the device's own thread, which is in no session.
    same_thread = torch.autograd.set_multithreading_enabled(False)
    with same_thread, _PATCHES, opened(session), DISPATCH_MODES.holding(_WATCH):
        yield session
