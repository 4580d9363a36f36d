"""How a program gets at its block of an array: through a pointer, or through a buffer that the device fills."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src.pallas import core

from gpuemu_jax.grid import garbage
from gpuemu_jax.grid.memory import BEYOND, OVERHANG, Memory
from gpuemu_jax.grid.references import Ref

# A block is fetched during the step before its own, and written back during the step after its last.
_STEPS_IN_FLIGHT = 2


class Pointer:
    """The kernel reads and writes the array itself."""

    def __init__(self, name: str, array: Memory, mapping: Any) -> None:
        self.name, self.array, self.mapping = name, array, mapping
        self._cursor = array.chip.cursor
        self._sizes = [getattr(dim, "block_size", 1) for dim in mapping.block_shape]
        self._strides = [math.prod(array.shape[axis + 1 :]) for axis in range(len(array.shape))]

    def enter(self, numbers: Sequence[int]) -> Ref:
        """The reference for a program whose index map gave these."""
        return Ref(self.name, self.array, self._addresses(numbers))

    def leave(self, numbers: Sequence[int] | None, worker: int) -> None:
        """Is told whose turn is next, and with which block."""

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        along = np.indices(self._sizes, sparse=True)
        offsets = sum(each * stride for each, stride in zip(along, self._strides, strict=True))
        return np.broadcast_to(offsets, self._sizes)

    def _starts(self, numbers: Sequence[int]) -> list[int]:
        return [
            number - dim.padding[0] if isinstance(dim, core.Element) else number * size
            for number, dim, size in zip(numbers, self.mapping.block_shape, self._sizes, strict=True)
        ]

    def _is_beyond(self, numbers: Sequence[int]) -> bool:
        extents = zip(numbers, self._starts(numbers), self.mapping.block_shape, self.array.shape, strict=True)
        return any(
            number < 0 or start >= max(length, 1) + getattr(dim, "padding", (0, 0))[1]
            for number, start, dim, length in extents
        )

    def _addresses(self, numbers: Sequence[int]) -> np.ndarray:
        starts = self._starts(numbers)
        at = np.asarray(self._offsets + sum(a * b for a, b in zip(starts, self._strides, strict=True)))
        for axis, (start, length) in enumerate(zip(starts, self.array.shape, strict=True)):
            if start < 0 or start + self._sizes[axis] > length:
                along = np.moveaxis(at, axis, 0)
                along[: max(-start, 0)] = along[max(length - start, 0) :] = OVERHANG
        if self._is_beyond(numbers):
            at[...] = BEYOND
        return at.reshape(self.mapping.block_aval.shape)


class _Buffered(Pointer):
    """The kernel has a buffer, which keeps its contents for as long as the block stays the same."""

    def __init__(self, name: str, array: Memory, mapping: Any, written_at: np.ndarray | None) -> None:
        super().__init__(name, array, mapping)
        self._buffer = Memory(array.chip, mapping.block_aval, is_private=True)
        self._ref = Ref.to_all_of(self._buffer, name)
        self._held: tuple[Sequence[int] | None, int] = (None, 0)  # which block, and for which worker
        self._at = np.zeros(0, int)
        is_synchronous = getattr(mapping.pipeline_mode, "buffer_count", 2) == 1
        # Of an aliased array: the step after which each element was last changed.
        self._written_at = None if is_synchronous else written_at

    def enter(self, numbers: Sequence[int]) -> Ref:
        if self._held != (numbers, self._cursor.worker):
            if self._is_beyond(numbers):
                place = (
                    f"block {list(numbers)} of {self.name}, whose array has shape {list(self.array.shape)}"
                )
                raise self._cursor.fault("out_of_bounds", f"asks for {place}")
            self._held, self._at = (numbers, self._cursor.worker), self._addresses(numbers).ravel()
            self._buffer.values[: self._at.size] = self.array.values[self._at]
            self._buffer.states[: self._at.size] = self._states()
        return self._ref

    def _states(self) -> np.ndarray:
        states = self.array.states[self._at].astype(np.int32)
        return np.where(states > 0, self._cursor.worker, states)


class Fetched(_Buffered):
    """An input. What the kernel writes to it goes nowhere."""

    def _states(self) -> np.ndarray:
        states = super()._states()
        if self.array.races is not None:
            self._buffer.source = self.array.races, self._at
        if self._written_at is not None:
            steps = self._written_at[self._at]
            states[(steps > 0) & (steps >= self._cursor.step - _STEPS_IN_FLIGHT)] = garbage.IN_FLIGHT
        return states


class WrittenBack(_Buffered):
    """An output. Its buffer is not loaded, and all of it goes to the array when the block changes."""

    def __init__(self, name: str, array: Memory, mapping: Any, written_at: np.ndarray | None) -> None:
        super().__init__(name, array, mapping, written_at)
        self._is_left = np.zeros(array.values.size, bool)

    def leave(self, numbers: Sequence[int] | None, worker: int) -> None:
        if self._held == (numbers, worker):
            return
        inside = np.flatnonzero(self._at >= 0)
        at, values = self._at[inside], self._buffer.contents(self.name, inside, is_leaving=True)
        if self._written_at is not None:
            self._written_at[at[garbage.differs(self.array.values[at], values)]] = self._cursor.step
        self.array.write(self.name, at, values)
        self._is_left[at] = True

    def _states(self) -> np.ndarray:
        if getattr(self.mapping.pipeline_mode, "revisit", None) is core.RevisitMode.ANY:
            return super()._states()
        states = self.array.states[self._at]
        return np.where(
            self._is_left[self._at], garbage.LEFT, np.where(states > 0, garbage.NOT_LOADED, states)
        )
