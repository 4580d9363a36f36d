"""Torch ops in a sampled session. One that is too large gets a lazy result, of which only the ends are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from gpuemu_core.sdk.basics import Unsupported, one_line
from gpuemu_core.sdk.kernels import Sample
from gpuemu_device.buffers import lazy_pages
from gpuemu_device.launches import WHOLE_PRODUCTS
from gpuemu_device.pages import project_reads
from gpuemu_device.recording import Recording
from gpuemu_device.torch_cuda import definedness, unknowns
from gpuemu_device.torch_cuda.aten import ALLOCATORS, Call, Effect, names
from gpuemu_device.torch_cuda.rows import Split, split_of
from gpuemu_device.torch_cuda.storage import allocation_of, has_memory, on_device, tensors_in, view_of

# What one end of the batch may cost.
END_PRODUCTS = 1 << 34
END_ELEMENTS = 1 << 25
_ZEROS = names("zeros zeros_like new_zeros")
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
Prepare = Callable[[Call], Call]


def run_and_follow(session: Recording, sample: Sample, call: Call, prepare: Prepare) -> tuple[Any, list[Any]]:
    """As in `definedness`. `prepare` gives a call the function that is to compute it."""
    large = any(each.numel() > sample.whole for each in (*call.read, *call.mutated))
    if not all(map(has_memory, call.tensors)) or getattr(call.kwargs.get("device"), "type", "") == "meta":
        return definedness.run_and_follow(session, prepare(call))
    for tensor in call.mutated:
        allocation_of(tensor).buffer.written_again()
    if call.effect in (Effect.OPAQUE, Effect.PYTHON):
        if large or (session.lost and any(unknowns.mask_of(each) is not None for each in call.read)):
            raise session.found(Unsupported(f"{call.func} cannot be run on a sample of its arguments"))
        return definedness.run_and_follow(session, call)
    if (
        not large
        and call.effect is not Effect.FILL
        and _cannot_grow(call)
        and (done := unknowns.run_and_follow(session, prepare(call)))
    ):
        return done
    try:
        outline, shapes = _on_meta(prepare(call))
    except Exception as error:
        if not large and (done := _run_whole(session, prepare(call))):
            return done
        if _is_callers_fault(call, error):
            raise
        text = f"{call.operator.name} needs values that were not computed at this size ({one_line(error)})"
        raise session.found(Unsupported(text)) from None
    if _is_affordable(sample, call, shapes) and (done := _run_whole(session, prepare(call))):
        return done
    if not shapes or any(old.shape != new.shape for old, new in zip(call.mutated, shapes, strict=False)):
        raise session.found(Unsupported(f"{call.operator.name} cannot be run on a sample of its arguments"))
    return _run_ends(session, sample, call, prepare, outline, shapes)


def _cannot_grow(call: Call) -> bool:
    """It saves asking the meta device, whose first answer takes a second."""
    shapes = {each.shape for each in call.tensors if each.dim()}
    return (
        (call.operator.elementwise or call.effect is Effect.COPY)
        and len(shapes) <= 1
        and not call.operator.random
    )


def _on_meta(call: Call) -> tuple[Any, list[Any]]:
    """The result without data, and the tensors that the op writes, in the order of `Call.written`."""
    twins = {
        id(each): torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        for each in call.tensors
    }

    def twin(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return twins[id(value)]
        return None if isinstance(value, torch.Generator) else value

    args, kwargs = tree_map(twin, (call.args, dict(call.kwargs)))
    if "device" in call.operator.arguments:
        kwargs["device"] = torch.device("meta")
    result = call.func(*args, **kwargs)
    if call.operator.name == "convolution":
        result = result.contiguous(memory_format=_format_of(call.args[:2]))
    mutated = [twins[id(each)] for each in call.mutated]
    return result, mutated + [new for new in tensors_in([result]) if not any(new is old for old in mutated)]


def _format_of(operands: Sequence[Any]) -> Any:
    """The meta device forgets that a convolution keeps its channels last."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(operands[0].dim())
    keeps = last and any(
        each.is_contiguous(memory_format=last) and not each.is_contiguous() for each in operands
    )
    return last if keeps else torch.contiguous_format


def _is_callers_fault(call: Call, error: Exception) -> bool:
    return (
        type(error) in (RuntimeError, IndexError, ValueError)
        and "meta" not in str(error).lower()
        and not any(tag in call.func.tags for tag in _DATA_DEPENDENT)
    )


def _products(call: Call, results: Sequence[Any]) -> int:
    name, named = call.operator.name, call.named
    if name == "convolution":
        each = named["input"] if named["transposed"] else results[0]
        return int(each.numel() * math.prod(named["weight"].shape[1:]))
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return int(results[0].numel() * named["batch2" if name == "baddbmm" else "mat2"].shape[-2])
    return int(2 * named["query"].numel() * named["key"].shape[-2]) if "attention_for_cpu" in name else 0


def _is_affordable(sample: Sample, call: Call, shapes: Sequence[Any]) -> bool:
    large = [each for each in (*call.read, *shapes) if each.numel() > sample.whole]
    # The ends themselves, as the caller puts them in and takes them out.
    if large and call.effect in (Effect.COPY, Effect.MOVE) and sample.rows > 2 * sample.kept:
        return all(
            len(each) in (sample.kept, 2 * sample.kept) and each.numel() <= 2 * END_ELEMENTS for each in large
        )
    return not large and _products(call, shapes) <= WHOLE_PRODUCTS


def _run_whole(session: Recording, call: Call) -> tuple[Any, list[Any]] | None:
    if call.operator.random and _generator_state(call) == session.derailed:
        return None
    return unknowns.run_and_follow(session, call)


def _generator_state(call: Call) -> bytes:
    return bytes((call.kwargs.get("generator") or torch.default_generator).get_state().numpy())


def _run_ends(
    session: Recording, sample: Sample, call: Call, prepare: Prepare, outline: Any, shapes: Sequence[Any]
) -> tuple[Any, list[Any]]:
    name, count = call.operator.name, len(call.mutated)
    is_blank = (name in ALLOCATORS or name in _ZEROS) and not count
    if name == "zero" and on_device(call.args[0]) and view_of(call.args[0]).covers_buffer():
        allocation_of(call.args[0]).buffer.clear()
        return call.args[0], call.mutated
    split = None if is_blank else _affordable_split(sample, call, shapes)
    share = split.length * sample.kept // sample.rows if split else 0
    ends = {}
    for start in (0, split.length - share) if split else ():
        if split and (done := unknowns.run_and_follow(session, prepare(split.part(start, share)))):
            ends[start] = done[1]
    parts = next(iter(ends.values()), [None] * len(shapes))
    written = [*call.mutated, *map(_lazy_like, shapes[count:], parts[count:])]
    if not is_blank:
        session.lost = True
        for tensor in call.read:
            project_reads(allocation_of(tensor).buffer, None)
        if call.operator.random:
            # What is drawn from here on is not what a whole run draws, until somebody sets a seed.
            torch.rand(1, generator=call.kwargs.get("generator"), device="cpu")
            session.derailed = _generator_state(call)
        for position, tensor in enumerate(written):
            axis = split.axis if split and not position else 0
            own = {start: each[position] for start, each in ends.items()}
            _keep_ends(tensor, axis, own, share, in_place=position < count)
    made = dict(zip(map(id, shapes), written, strict=True))
    return tree_map_only(torch.Tensor, lambda each: made[id(each)], outline), written


def _affordable_split(sample: Sample, call: Call, shapes: Sequence[Any]) -> Split | None:
    split = split_of(call, shapes[0].shape) if sample.rows >= 2 * sample.kept > 0 else None
    if split is None or not split.length or split.length % sample.rows:
        return None
    share = sample.kept / sample.rows
    part = split.part(0, split.length * sample.kept // sample.rows)
    sizes = [*(each.numel() for each in part.read), *(each.numel() * share for each in shapes)]
    fits = max(sizes) <= max(sample.whole, END_ELEMENTS) and _products(call, shapes) * share <= END_PRODUCTS
    return split if fits else None


def _lazy_like(shape: Any, part: Any) -> Any:
    """Zeros. Some rows that were really computed know their layout better than the meta device does."""
    strides = shape.stride()
    if part is not None and part.dim() > 1 and part.shape[1:] == shape.shape[1:] and part.numel():
        row = part.numel() // len(part)
        if (
            strides[0]
            == row
            == 1 + sum((n - 1) * step for n, step in zip(part.shape[1:], part.stride()[1:], strict=True))
        ):
            strides = (row, *part.stride()[1:])
    size = shape.untyped_storage().nbytes()
    tensor = torch.empty(0, dtype=shape.dtype, device="cpu")
    if not size:
        return tensor.new_empty(shape.shape)
    return tensor.set_(torch.from_numpy(lazy_pages(size)).untyped_storage(), 0, shape.shape, strides)


def _keep_ends(tensor: Any, axis: int, ends: dict[int, Any], share: int, *, in_place: bool) -> None:
    """Make the tensor unknown, except for the rows that were computed from each start on."""
    allocation = allocation_of(tensor)
    allocation.poisoned = False
    if tensor.is_complex() or not tensor.numel():
        allocation.buffer.forget()
        return
    states = {start: np.array(view_of(part).states()) for start, part in ends.items()}
    middle = len(ends) == 2 and in_place and tensor.shape[axis] > 2 * share
    view_of(tensor.narrow(axis, share, tensor.shape[axis] - 2 * share) if middle else tensor).forget()
    for start, part in ends.items():
        if (
            start + share > tensor.shape[axis]
            or (rows := tensor.narrow(axis, start, share)).shape != part.shape
        ):
            return  # a by-product that has no rows
        if not in_place:
            view_of(rows).values()[...] = view_of(part).values()
        view_of(rows).set_states(states[start])
