"""The emulator's view of torch's dispatcher: which results are "cuda", written, rounded and exact."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.basics import Unsupported, one_line
from gpuemu_device.recording import Recording, emulating, unsupported
from gpuemu_device.torch_cuda import definedness, exactness, native_operators, precision, sampled, waits
from gpuemu_device.torch_cuda.aten import Call, Effect, describe, describe_call, has_kernel, run_inside
from gpuemu_device.torch_cuda.modes import DISPATCH_MODES, Watcher, is_tracing
from gpuemu_device.torch_cuda.overrides import is_overridden
from gpuemu_device.torch_cuda.storage import (
    has_memory,
    is_wrapper,
    known,
    on_device,
    pin_in_place,
    place,
    tensors_in,
    unobserved,
)
from gpuemu_device.torch_cuda.substitutes import SUBSTITUTES

# torch's own C++ passes on a "cuda" tensor's device, which is a plain "cpu". An extension that wants the host says:
_HOST = torch.device("cpu", 0)
_CPU_GAP = re.compile("'CPU' backend|not implemented for")


class Destination(threading.local):
    """Where new tensors go. The dispatcher cannot tell: it only ever sees the CPU."""

    # The device that the call in progress named: True for "cuda".
    named: bool | None = None
    # Whether tensors that torch makes for itself, from no other tensor, are "cuda".
    implied = False
    in_backward = False


destination = Destination()


class Sending:
    """A context that sets the `destination`. It is entered for every torch call, so it is no generator."""

    def __init__(self, named: bool | None, implied: bool, in_backward: bool = False) -> None:
        self._other = named, implied, in_backward

    def __enter__(self, *_: object) -> None:
        other, self._other = self._other, (destination.named, destination.implied, destination.in_backward)
        destination.named, destination.implied, destination.in_backward = other

    __exit__ = __enter__


class Tracking(Watcher):
    def __init__(self, user_code: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._user_code = user_code

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        session = emulating()
        if session is None or is_tracing():
            return func(*args, **kwargs)
        if kwargs.get("pin_memory"):  # from an extension, or a hook that torch runs below the function mode
            made = self.__torch_dispatch__(func, types, args, {**kwargs, "pin_memory": False})
            with unobserved():
                pin_in_place(made)
            return made
        if any(map(is_wrapper, types)):
            return NotImplemented  # a tensor subclass goes first; we then see the ops on its parts
        if not isinstance(func, torch._ops.OpOverload):
            if func.__name__.startswith("triton_kernel_wrapper"):
                return self._launch_from_graph(func, args, kwargs)
            return _run_unseen(session, func, args, kwargs)
        with unobserved():
            if describe(func).effect is Effect.VIEW:
                return func(*args, **kwargs)
            call = describe_call(func, args, kwargs)
            if is_overridden(func) and _stays_on_device(call):
                call = _for_override(call)
            if call.effect is Effect.COMPOSITE and func.namespace == "aten":
                return run_inside(self, call)
            cuda = _runs_on_device(call)
            if call.effect is not Effect.COMPOSITE and not (cuda and call.effect is Effect.PYTHON):
                return session.run_op(call, cuda, lambda: run(session, call, cuda))
        with self._user_code():
            destination.implied = cuda and native_operators.is_emulated(func, "CUDA")
            return run_inside(self, call)

    def _launch_from_graph(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The graph was traced on fake CPU tensors, so its allocations do not say that they are "cuda"."""
        with unobserved():
            for tensor in tensors_in(kwargs.get("kwargs", {}).values()):
                place(tensor)
        with self._user_code(), DISPATCH_MODES.holding(self):
            return func.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def _runs_on_device(call: Call) -> bool:
    if not call.tensors:
        devices = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, torch.device)]
        if destination.named is None and "device" in call.operator.arguments and devices in ([], [_HOST]):
            return False
        return destination.implied or any(each.type == "cuda" for each in devices)
    cuda = any(map(on_device, call.tensors))
    if destination.in_backward and any(tensor.dim() for tensor in call.tensors):
        destination.implied = cuda
    return cuda


def _stays_on_device(call: Call) -> bool:
    return _runs_on_device(call) and not (call.effect is Effect.COPY and _crosses_devices(call))


def _crosses_devices(call: Call) -> bool:
    return destination.named is False or not all(map(on_device, call.tensors))


def _for_override(call: Call) -> Call:
    """The call as a kernel that was registered for CUDA gets it."""
    kwargs = dict(call.kwargs)
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cuda", 0)
    return replace(call, effect=Effect.PYTHON, kwargs=kwargs)


def run(session: Recording, call: Call, cuda: bool) -> Any:
    named = destination.named
    if call.effect is not Effect.OPAQUE and getattr(call.kwargs.get("device"), "type", None) == "cuda":
        # Only native code, below the function mode, still names the device here.
        call, named = replace(call, kwargs={**call.kwargs, "device": torch.device("cpu")}), True
    elif call.kwargs.get("device") == _HOST:
        named = False
    sample = session.request.sample
    if not (cuda or named or sample or any(map(known, call.tensors))):
        return call.run()
    if cuda:
        _check_devices(call)
        if call.effect is Effect.OPAQUE:
            session.unseen = True
            if has_kernel(call.func, "CUDA"):
                if not has_kernel(call.func, "CPU"):
                    raise unsupported(f"{call.func} {native_operators.PREBUILT}")
                session.note(f"{call.func} ran its CPU kernel, since its CUDA kernel is a prebuilt binary")
        if call.effect is Effect.COPY and _leaves_device(call, named):
            definedness.require_untainted(session, call.read[0])
            exactness.leaves_device(session, call.read[0])
        if call.operator.name == "_local_scalar_dense":
            exactness.leaves_device(session, call.read[0])
    inexact = exactness.is_inexact(call) or call.effect is Effect.OPAQUE
    prepare = _substituted if cuda else lambda call: call
    twins = (
        exactness.twins_after(prepare(call)) if session.request.exact and not (inexact or sample) else None
    )
    try:
        if sample:
            result, written = sampled.run_and_follow(session, sample, call, prepare)
        else:
            result, written = definedness.run_and_follow(session, prepare(call))
    except NotImplementedError as error:
        if cuda and not isinstance(error, Unsupported) and _CPU_GAP.search(str(error)):
            raise unsupported(
                f"torch cannot run {call.operator.name} like this on a CPU: {one_line(error)}"
            ) from error
        raise
    if cuda if named is None else named:
        for tensor in written[len(call.mutated) :]:
            place(tensor)
    placed = [tensor for tensor in written if has_memory(tensor) and on_device(tensor)]
    if placed:
        precision.follow(session, call, placed)
        exactness.follow(call, placed, inexact, twins)
    return result


def _substituted(call: Call) -> Call:
    return replace(call, func=SUBSTITUTES[call.func]) if call.func in SUBSTITUTES else call


def _leaves_device(call: Call, named: bool | None) -> bool:
    return not on_device(call.mutated[0]) if call.mutated else named is False


def _run_unseen(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A higher-order operator, such as `torch.cond`, runs its functions without any mode."""
    if waits.is_capturing():
        raise unsupported(f"{func.__name__} cannot be captured in an emulated CUDA graph")
    session.unseen = True
    for graph in (each for each in tree_leaves(args) if isinstance(each, torch.fx.GraphModule)):
        if naming := [
            node for node in graph.graph.nodes if str(node.kwargs.get("device")).startswith("cuda")
        ]:
            for node in naming:
                node.update_kwarg("device", torch.device("cpu"))
            graph.recompile()
    result = func(*args, **kwargs)
    with unobserved():
        if any(map(on_device, tensors_in(args))):
            for tensor in tensors_in([result]):
                place(tensor)
    return result


def _check_devices(call: Call) -> None:
    """Refuse a mixture of devices where torch does."""
    operator = call.operator
    if destination.in_backward:
        return
    if operator.name == "index" and not on_device(call.args[0]):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    if operator.one_device:
        for tensor in call.tensors:
            if tensor.dim() and tensor.numel() and not on_device(tensor) and has_memory(tensor):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"cuda:0 and cpu! (in {operator.name})"
                )
