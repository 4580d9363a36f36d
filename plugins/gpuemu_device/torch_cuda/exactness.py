"""Following the float64 twins of `exact` launches through torch ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import Recording
from gpuemu_device.torch_cuda.aten import SMOOTH, Call, Effect
from gpuemu_device.torch_cuda.precision import cast_rounds, is_narrow, rounds_constant
from gpuemu_device.torch_cuda.storage import allocation_of, known, on_device, tensors_in, unobserved, view_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_inexact(call: Call) -> bool:
    """Whether the op reads values that something has rounded, or that were computed out of sight."""
    for tensor in call.read:
        allocation = known(tensor)
        if allocation is not None and allocation.on_device:
            if allocation.buffer.inexact:
                return True
        elif tensor.is_floating_point() and not _holds_whole_number(tensor):
            return True
    return False


def _holds_whole_number(tensor: Any) -> bool:
    return bool(tensor.dim() == 0 and tensor.is_cpu and float(tensor).is_integer())


def twins_after(call: Call) -> list[Any] | None:
    """What the op gives in float64, in the order of `Call.written`; None if nothing needs or allows that.

    Call it before the op.
    """
    if call.effect is Effect.COPY:
        source = call.read[0]
        casts = call.kwargs.get("dtype", call.args[0].dtype) != source.dtype
        followed = _has_twins(source) or (casts and source.dtype in _FLOATS and known(source) is not None)
        return [view_of(source).exact_values()] if followed else None
    if not (_is_smooth(call) or (call.effect is Effect.MOVE and any(map(_has_twins, call.read)))):
        return None
    wide = {id(each): _widened(each) for each in call.tensors}

    def widened(argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return torch.float64
        return wide[id(argument)] if isinstance(argument, torch.Tensor) else argument

    args, kwargs = tree_map(widened, (call.args, call.kwargs))
    try:
        result = call.func(*args, **kwargs)
    except (RuntimeError, IndexError):
        return None  # The op itself comes next, and raises if the fault is the caller's.
    mutated = [wide[id(each)] for each in call.mutated]
    new = [each for each in tensors_in([result]) if not any(each is old for old in mutated)]
    return [each.numpy() for each in mutated + new]


def follow(call: Call, written: Sequence[Any], inexact: bool, twins: list[Any] | None) -> None:
    if twins is not None and call.effect is Effect.COMPUTE and not _same_shapes(twins, written):
        twins = None  # torch took another route in float64, with other by-products
    for position, tensor in enumerate(written):
        buffer = allocation_of(tensor).buffer
        followed = twins is not None and tensor.dtype in _FLOATS
        if inexact or (not followed and _rounds(call, tensor)):
            buffer.inexact = True
            continue
        if tensor.numel() * tensor.element_size() >= buffer.nbytes:
            buffer.inexact = False
        if twins is not None and followed:
            view, wide = view_of(tensor), twins[position]
            view.set_exact_values(wide)
            # A twin is trusted only while it rounds, by way of float32, to the value held.
            with np.errstate(all="ignore"):
                view.values()[...] = wide if tensor.dtype == torch.float64 else wide.astype(np.float32)


def _same_shapes(twins: Sequence[Any], written: Sequence[Any]) -> bool:
    return [each.shape for each in twins] == [tuple(each.shape) for each in written]


def _move_module(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Other values from the host may have been rounded out of sight. A module's state is a given."""
    with unobserved():
        hosted = {name: each.dtype for name, each in _state_of(module) if not on_device(each)}
    moved = original(module, *args, **kwargs)
    with unobserved():
        for name, each in _state_of(module):
            if name in hosted and on_device(each) and not cast_rounds(hosted[name], each.dtype):
                allocation_of(each).buffer.inexact = False
    return moved


def _state_of(module: Any) -> list[tuple[str, Any]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def patches() -> list[Patch]:
    return [around(torch.nn.Module, "_apply", _move_module)]


def leaves_device(session: Recording, tensor: Any) -> None:
    """Python gets the rounded value, not its twin, and may pass it on to a kernel."""
    allocation = known(tensor)
    collected = any(allocation is result for result in session.results)
    if session.request.exact and allocation is not None and is_narrow(tensor.dtype) and not collected:
        session.unseen |= allocation.buffer.inexact or _has_twins(tensor)


def _is_smooth(call: Call) -> bool:
    kinds = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, torch.dtype)]
    floats = [each.dtype for each in call.tensors if each.is_floating_point() or each.is_complex()]
    return (
        call.operator.name in SMOOTH
        and not call.kwargs.get("rounding_mode")
        and bool(floats)
        and all(dtype in _FLOATS for dtype in (*kinds, *floats))
    )


def _rounds(call: Call, target: Any) -> bool:
    floats = [each for each in call.read if each.is_floating_point()]
    if not target.is_floating_point():
        # An index or a mask worked out from rounded values need not be the one that their twins give.
        return any(map(_has_twins, floats))
    if call.effect is Effect.COMPUTE or call.operator.random:
        return True
    if call.effect is Effect.COPY:
        return cast_rounds(call.read[0].dtype, target.dtype)
    return any(cast_rounds(each.dtype, target.dtype) for each in floats) or rounds_constant(
        call, target.dtype
    )


def _has_twins(tensor: Any) -> bool:
    allocation = known(tensor)
    return allocation is not None and bool(allocation.buffer.twins) and tensor.dtype in _FLOATS


def _widened(tensor: Any) -> Any:
    if not tensor.is_floating_point():
        return tensor.clone()
    exact = view_of(tensor).exact_values() if _has_twins(tensor) else None
    return (
        tensor.detach().to(torch.float64, copy=True) if exact is None else torch.from_numpy(np.array(exact))
    )
