"""Following rounding below float32 through torch ops and from one launch to the next."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Narrowing
from gpuemu_device.recording import Recording, user_line
from gpuemu_device.torch_cuda.aten import Call, Effect
from gpuemu_device.torch_cuda.storage import Allocation, allocation_of, dtype_name, known


def is_narrow(dtype: Any) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize < 4)


@functools.cache
def cast_rounds(source: Any, target: Any) -> bool:
    """Whether some value of `source` has no exact equal in the floating-point `target`."""
    if source in (target, torch.bool) or not target.is_floating_point:
        return False
    if source.is_floating_point:
        wide, narrow = torch.finfo(source), torch.finfo(target)
        return bool(narrow.eps > wide.eps or narrow.max < wide.max)
    return bool(source.itemsize >= target.itemsize or (is_narrow(target) and source.itemsize > 1))


def rounds_constant(call: Call, dtype: Any) -> bool:
    """Whether the op is given a number that `dtype` cannot hold, as in `full_like(x, 0.1)`."""
    numbers = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, float) and each]
    held = (float(torch.tensor(each, dtype=torch.float64, device="cpu").to(dtype)) for each in numbers)
    return any(abs(kept - given) > 0 for kept, given in zip(held, numbers, strict=True))


def torch_narrowing(dtype: Any) -> Narrowing:
    step = Narrowing("framework", dtype_name(dtype), *user_line())
    # Autograd's own ops have no line of the user's: the nearest frame is the adapter's, which asked for gradients.
    return Narrowing(step.role, step.dtype) if PurePath(step.file).parent.name == "gpuemu_torch" else step


def made_from_data(tensor: Any) -> None:
    """`torch.tensor` rounds Python's numbers without the dispatcher."""
    if is_narrow(tensor.dtype):
        allocation_of(tensor).rounded = torch_narrowing(tensor.dtype)


def consume(session: Recording, sources: Iterable[Allocation | None]) -> Narrowing | None:
    """Something computes with these allocations, so their rounding now counts. Returns the coarsest."""
    rounded = _rounding_of(sources)
    session.narrow(rounded)
    return coarsest(rounded)


def coarsest(narrowings: Iterable[Narrowing | None]) -> Narrowing | None:
    return max(filter(None, narrowings), key=lambda each: _epsilon(each.dtype), default=None)


def follow(session: Recording, call: Call, written: Sequence[Any]) -> None:
    """Account for a torch op that wrote these device tensors."""
    sources = [known(tensor) for tensor in call.read]
    session.computed |= call.effect is Effect.COMPUTE
    for target in written:
        if call.effect is Effect.COMPUTE:
            rounded = consume(session, sources)
            if is_narrow(target.dtype):
                rounded = torch_narrowing(target.dtype)
                session.narrow([rounded])
        else:
            rounded = _after_move(session, call, sources, target)
        allocation = allocation_of(target)
        whole = target.numel() * target.element_size() >= allocation.buffer.nbytes
        allocation.rounded = rounded if whole else coarsest([rounded, allocation.rounded])


def _after_move(
    session: Recording, call: Call, sources: Sequence[Allocation | None], target: Any
) -> Narrowing | None:
    """A move or a narrowing cast may be the last step, so its rounding waits for a reader."""
    values = [each for each in call.read if each.is_floating_point() or call.effect is Effect.COPY]
    if any(each.dtype != target.dtype for each in values):
        inherited = consume(session, sources)
    else:
        inherited = coarsest(_rounding_of(sources))
    if not is_narrow(target.dtype):
        return inherited
    filled = call.effect is Effect.FILL and not call.operator.random and rounds_constant(call, target.dtype)
    return (
        torch_narrowing(target.dtype)
        if filled or any(_rounds(each, target) for each in values)
        else inherited
    )


def _rounds(source: Any, target: Any) -> bool:
    if cast_rounds(source.dtype, target.dtype):
        return True
    # Narrow values that arrive from the CPU were rounded where nobody watched.
    allocation = known(source)
    return bool(source.is_cpu and source.dim() and is_narrow(source.dtype)) and not (
        allocation and allocation.on_device
    )


def _rounding_of(sources: Iterable[Allocation | None]) -> list[Narrowing]:
    return [source.rounded for source in sources if source and source.rounded]


@functools.cache
def _epsilon(name: str) -> float:
    dtype = getattr(torch, name, torch.float16)
    return float(torch.finfo(dtype).eps)
