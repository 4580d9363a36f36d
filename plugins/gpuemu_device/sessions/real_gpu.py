"""The session on a real GPU: it watches launches and torch ops, and emulates nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.kernels import Narrowing, SessionRequest
from gpuemu_device.recording import Recording, current, user_line
from gpuemu_device.sessions.opening import opened
from gpuemu_device.torch_cuda import guard_bands, precision
from gpuemu_device.torch_cuda.aten import ALLOCATORS, Call, Effect, describe, describe_call, run_inside
from gpuemu_device.torch_cuda.modes import DISPATCH_MODES, Watcher
from gpuemu_device.torch_cuda.storage import (
    allocation_of,
    has_memory,
    is_wrapper,
    known,
    unobserved,
)

_MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "_addmm_activation"})


class GpuSession(Recording):
    def __init__(self, request: SessionRequest) -> None:
        super().__init__(request, None)
        self.guarded: list[guard_bands.Guarded] = []

    def to_device(self, tensor: Any) -> Any:
        raise UsageError("to_device is for the emulator; on a real GPU, copy the tensor there")

    def check_written(self, tensor: Any) -> None:
        with unobserved(), torch._C._DisableTorchDispatch():
            _notice_unseen_writes(self, [tensor])
            guard_bands.check_bands(self, self.guarded)
            guard_bands.check_poison(self, tensor)

    def collecting(self, tensor: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def check_covered(self, tensor: Any) -> None:
        self.check_written(tensor)

    def check_read(self, name: str, tensor: Any) -> None:
        """A real GPU leaves no block out."""

    def unknown(self, tensor: Any) -> np.ndarray:
        return np.zeros(tensor.shape, bool)

    def traced(self, name: str, tensor: Any) -> None:
        return None

    def exact_values(self, tensor: Any) -> None:
        return None


def watching() -> GpuSession | None:
    session = current()
    return session if isinstance(session, GpuSession) else None


def _notice_unseen_writes(session: Recording, used: Sequence[Any]) -> None:
    """An allocation that is used, though no launch or torch op touched it, was filled by native code."""
    session.unseen |= any(allocation and allocation.poisoned for allocation in map(known, used))


class _Watch(Watcher):
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        session = watching()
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
                guard_bands.make_resizable(args[0])
            elif operator.name == "lift_fresh" and args[0].is_cuda:
                precision.made_from_data(args[0])
            return func(*args, **kwargs)
        call = describe_call(func, args, kwargs)
        on_gpu = any(tensor.is_cuda for tensor in call.tensors)
        if call.effect is Effect.COMPOSITE or (call.effect is Effect.PYTHON and on_gpu):
            return run_inside(self, call)
        result = call.run()
        if operator.name in ALLOCATORS and not call.mutated and result.is_cuda and has_memory(result):
            return guard_bands.guard(result, session.guarded)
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


_WATCH = _Watch()


@contextmanager
def gpu_session(request: SessionRequest) -> Iterator[GpuSession]:
    session = GpuSession(request)
    # Backward would otherwise run on the device's own thread, which is in no session.
    same_thread = torch.autograd.set_multithreading_enabled(False)
    with same_thread, opened(session), DISPATCH_MODES.holding(_WATCH):
        yield session
