"""torch's own operators in a trace, so that a chain of values goes on between kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.traces import (
    NONE,
    Access,
    Action,
    Index,
    Input,
    Instruction,
    Place,
    PlainLog,
    Step,
    Work,
)
from gpuemu_device.buffers import View
from gpuemu_device.formats import numpy_dtype
from gpuemu_device.recording import Recording, user_frame
from gpuemu_device.torch_cuda.aten import ALLOCATORS, Call, Effect, names
from gpuemu_device.torch_cuda.storage import dtype_name, has_memory, on_device, tensors_in, view_of

_ELEMENT_BYTES = 64  # that a step takes for each element, by the time it has been looked up
_REDUCING: dict[str, Action] = {"sum": "sum", "mean": "sum", "amax": "extreme", "amin": "extreme"}
_REARRANGING = names(
    "cat stack flip roll repeat constant_pad_nd index index_select gather slice_backward select_backward"
)
_FIRST = 1 << 40  # of the numbers that stand for elements: far from any value that pads
_OURS = ("gpuemu_core.", "gpuemu_torch.")  # which call autograd, whose own operators have no line


def run_op(session: Recording, call: Call, run: Callable[[], Any]) -> Any:
    assert session.trace is not None
    trace, read = session.trace, _views(call.read)
    fits = sum(math.prod(view.shape) for view in read) * _ELEMENT_BYTES < trace.room
    before = [_values(session, view) for view in read] if fits else []
    result = run()
    if call.operator.name in ALLOCATORS:
        return result
    if trace.room and not trace.lost_at and _loses_floats(call, result) and (place := _place()).file:
        trace.lost_at = place
    if not (written := _views(filter(on_device, call.written(result)))):
        return result
    place, name = _place(), f"torch's {call.operator.name.strip('_')}"
    work = trace.begin(name, place, (), [view.traced("") for view in read])
    work.writes = {view.buffer: [place] for view in written}
    work.only_copies = call.effect is Effect.COPY or _rearranges(call)
    if fits and sum(math.prod(view.shape) for view in written) * _ELEMENT_BYTES < trace.room:
        work.log = _OperatorLog(work, call, read, before, written, [_values(session, v) for v in written])
    return result


def _place() -> Place:
    frame = user_frame()
    is_ours = str(frame.f_globals.get("__name__")).startswith(_OURS)
    return Place("", 0) if is_ours else Place(frame.f_code.co_filename, frame.f_lineno)


def _loses_floats(call: Call, result: Any) -> bool:
    made = tensors_in([result])
    is_untraced = isinstance(result, float) or len(_views(filter(on_device, made))) < len(made)
    dtypes_read = (each.dtype for each in call.read if on_device(each))
    return is_untraced and any(each.is_floating_point or not _is_plain(each) for each in dtypes_read)


def _rearranges(call: Call) -> bool:
    floats = [each for each in call.read if each.is_floating_point()]
    return (
        call.operator.name in _REARRANGING
        and not call.mutated
        and bool(floats)
        and all(map(has_memory, floats))
    )


def _origins(call: Call) -> np.ndarray:
    """For each element of the result, its number among the elements of all the float operands, or NONE."""
    counts = itertools.accumulate(
        (each.numel() for each in call.read if each.is_floating_point()), initial=_FIRST
    )

    def numbered(tensor: Any) -> Any:
        if not tensor.is_floating_point():
            return tensor
        return (torch.arange(tensor.numel(), dtype=torch.float64) + next(counts)).view(tensor.shape)

    args, kwargs = tree_map_only(torch.Tensor, numbered, (call.args, dict(call.kwargs)))
    numbers = call.func(*args, **kwargs).numpy().ravel() - _FIRST
    return np.where((numbers >= 0) & (numbers < _FIRST), numbers, NONE).astype(np.int64)


def _views(tensors: Iterable[Any]) -> list[View]:
    """Of the tensors that hold plain numbers."""
    return [
        view_of(each) for each in tensors if has_memory(each) and not each.is_nested and _is_plain(each.dtype)
    ]


@functools.cache
def _is_plain(dtype: Any) -> bool:
    try:
        return not dtype.is_complex and numpy_dtype(dtype_name(dtype)).itemsize == dtype.itemsize
    except TypeError:  # Bits, packed pairs and quantised numbers.
        return False


def _values(session: Recording, view: View) -> np.ndarray:
    exact = view.exact_values() if session.request.exact and "float" in view.dtype else None
    return np.array(dtypes.widen(view.values()) if exact is None else exact).ravel()


class _Step(Step):
    program = ()

    def __init__(self, work: Work, count: int, action: Action, view: View, values: np.ndarray) -> None:
        word = work.name.removeprefix("torch's ")
        self.instruction = Instruction(work.place, action, word, view.dtype)
        self.work, self.time, self.shape, self.values = work, work.time(count), view.shape, values
        self.sources: Callable[[np.ndarray], Iterable[Input]] = lambda lanes: ()

    def inputs(self, lanes: np.ndarray) -> Iterable[Input]:
        return self.sources(lanes)


class _OperatorLog(PlainLog):
    """A load of each operand, and for each result a step that computes it and one that stores it."""

    def __init__(
        self,
        work: Work,
        call: Call,
        read: Sequence[View],
        before: Sequence[np.ndarray],
        written: Sequence[View],
        after: Sequence[np.ndarray],
    ) -> None:
        super().__init__()
        loads = [self._add(work, "load", *each) for each in zip(read, before, strict=True)]
        name, is_copy = call.operator.name, call.effect is Effect.COPY
        action: Action = (
            "cast" if work.only_copies else _REDUCING.get(name, "compute") if call.read else "constant"
        )
        axes = call.named.get("dim") if name in _REDUCING else None
        for view, values in zip(written, after, strict=True):
            made, store = (self._add(work, each, view, values) for each in (action, "store"))
            is_lanewise = is_copy or call.operator.elementwise
            made.sources = functools.partial(_operands, loads, view.shape if is_lanewise else None, axes)
            rearranges = _rearranges(call)
            made.knows_its_lanes = is_lanewise or name in _REDUCING or rearranges
            if rearranges:
                floats = [each for each in loads if "float" in each.instruction.dtype]
                made.sources = functools.partial(_moved, floats, _origins(call))
            store.sources = functools.partial(_operands, [made], view.shape, None)

    def _add(self, work: Work, action: Action, view: View, values: np.ndarray) -> _Step:
        self.steps.append(step := _Step(work, len(self.steps), action, view, values))
        if action in ("load", "store"):
            tensor = view.traced("")
            step.access = Access(
                view.buffer, tensor.offsets(), np.ones(len(values), bool), view.itemsize, tensor
            )
        return step


def _operands(
    operands: Sequence[_Step], shape: Index | None, axes: Sequence[int] | None, lanes: np.ndarray
) -> Iterator[Input]:
    """Element by element if there is a `shape`; else along `axes`; else any element may have been used."""
    for operand in operands:
        numbers = np.arange(math.prod(operand.shape)).reshape(operand.shape)
        if shape is not None:
            yield Input(operand, "value", np.broadcast_to(numbers, shape).ravel()[lanes, None])
        elif axes and numbers.size and numbers.ndim:
            rows = np.moveaxis(numbers, axes, range(-len(axes), 0))
            yield Input(operand, "value", rows.reshape(-1, math.prod(rows.shape[-len(axes) :]))[lanes])
        else:
            yield Input(operand, "value", np.broadcast_to(numbers.ravel(), (len(lanes), numbers.size)))


def _moved(operands: Sequence[_Step], origins: np.ndarray, lanes: np.ndarray) -> Iterator[Input]:
    first = 0
    for operand in operands:
        own, count = origins[lanes] - first, math.prod(operand.shape)
        yield Input(operand, "value", np.where((own >= 0) & (own < count), own, NONE)[:, None])
        first += count
