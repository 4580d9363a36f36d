"""Taking down the torch ops and launches of an emulated call, to do them again on private memory.

Calling the kernel a second time would repeat whatever else its Python does: draw random numbers, fill a cache.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from gpuemu_device.recording import Recording
from gpuemu_device.torch_cuda import tracking
from gpuemu_device.torch_cuda.aten import Call, Effect, describe_call
from gpuemu_device.torch_cuda.storage import (
    Allocation,
    allocation_in,
    known,
    on_device,
    storage_of,
    tensors_in,
)

Storages = dict[int, Any]


@dataclass(frozen=True)
class Slot:
    """A tensor, in one of the tape's memories."""

    memory: int
    dtype: Any
    layout: tuple[int, Sequence[int], Sequence[int]]

    def over(self, storages: Storages) -> Any:
        return torch.empty(0, dtype=self.dtype).set_(storages[self.memory], *self.layout)


class Tape:
    def __init__(self, inputs: Sequence[Allocation], limit: float) -> None:
        self.nbytes, self.is_whole = 0, True
        self._limit, self._inputs = limit, weakref.WeakSet(inputs)
        self._steps: list[Callable[[Recording, Storages], None]] = []
        self._memories: weakref.WeakKeyDictionary[Allocation, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def slot(self, tensor: Any) -> Any:
        """Memory that no step wrote is copied as it is now. So is a tensor on the host, each time."""
        allocation = known(tensor)
        if allocation is None or not allocation.on_device:
            return tensor.detach().clone() if self._has_room(tensor.numel() * tensor.element_size()) else None
        if allocation not in self._memories and self._has_room(allocation.buffer.nbytes):
            held = np.empty(allocation.buffer.nbytes, np.uint8)
            ctypes.memmove(held.ctypes.data, storage_of(tensor).data_ptr(), held.size)
            # The reference starts from the inputs as they are, however they were rounded before.
            inexact = allocation.buffer.inexact and allocation not in self._inputs
            memory = self._memories[allocation] = next(self._numbers)
            self._steps.append(functools.partial(_restore, memory, held, inexact))
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return Slot(self._memories.get(allocation, -1), tensor.dtype, layout)

    def before_op(self, call: Call, cuda: bool) -> Callable[[Any], None]:
        """Returns what to tell the op's result."""
        is_fresh = call.operator.random or (call.effect is Effect.FILL and not call.mutated)
        if is_fresh or call.effect in (Effect.OPAQUE, Effect.PYTHON) or not any(map(on_device, call.tensors)):
            for allocation in filter(None, map(known, call.mutated)):
                self._memories.pop(allocation, None)
                self._inputs.discard(allocation)
            return lambda result: None
        func, named = call.func, tracking.destination.named
        arguments = _converted((call.args, call.kwargs), torch.Tensor, self.slot)

        def after(result: Any) -> None:
            made = {}
            for position, allocation in enumerate(map(known, tensors_in([result]))):
                if allocation is not None and allocation.on_device and allocation not in self._memories:
                    made[position] = self._memories[allocation] = next(self._numbers)
            self._steps.append(functools.partial(_run_op, func, arguments, cuda, named, made))

        return after

    def before_launch(self, again: Callable[[Any], None] | None, arguments: Sequence[Any]) -> None:
        if again is None:
            self.is_whole = False
            return

        def pointer(value: Any) -> Any:
            self.is_whole &= isinstance(value, torch.Tensor)  # or it is `triton.reinterpret`'s, and holds one
            return self.slot(value) if self.is_whole else None

        slots = _converted(tuple(arguments), _Pointer, pointer)
        self._steps.append(lambda _, storages: again(_tensors(slots, storages)))

    def play(self, session: Recording) -> Storages:
        storages: Storages = {}
        for step in self._steps:
            step(session, storages)
        return storages

    def _has_room(self, nbytes: int) -> bool:
        self.nbytes += nbytes
        return self.nbytes <= self._limit


@runtime_checkable
class _Pointer(Protocol):
    def data_ptr(self) -> int: ...


def _restore(memory: int, held: np.ndarray, inexact: bool, _: Recording, storages: Storages) -> None:
    # By way of torch's allocator, whose alignment kernels count on.
    storages[memory] = torch.from_numpy(held).clone().untyped_storage()
    allocation = allocation_in(storages[memory])
    allocation.on_device, allocation.buffer.inexact = True, inexact


def _run_op(
    func: Any,
    arguments: Any,
    cuda: bool,
    named: bool | None,
    made: dict[int, int],
    session: Recording,
    storages: Storages,
) -> None:
    outer, tracking.destination.named = tracking.destination.named, named
    try:
        results = tensors_in(
            [tracking.run(session, describe_call(func, *_tensors(arguments, storages)), cuda)]
        )
    finally:
        tracking.destination.named = outer
    storages |= {memory: storage_of(results[position]) for position, memory in made.items()}


def _tensors(value: Any, storages: Storages) -> Any:
    return _converted(value, Slot, lambda slot: slot.over(storages))


def _converted(value: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return {name: _converted(part, kind, convert) for name, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [_converted(part, kind, convert) for part in value]
        return tuple(parts) if isinstance(value, tuple) else parts
    if hasattr(value, "block_shape") and hasattr(value, "base"):  # a TensorDescriptor
        value = copy.copy(value)
        value.base = _converted(value.base, kind, convert)
    return value
