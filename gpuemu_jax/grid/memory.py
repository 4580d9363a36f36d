"""Arrays and on-chip buffers: their values, whether each is defined, and the checks of an access."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_jax.grid import garbage
from gpuemu_jax.grid.cursor import Cursor
from gpuemu_jax.grid.devices import Device
from gpuemu_jax.grid.races import Order, Races

# In place of an address: past the array's edge in a block that straddles it, and in a block that is all outside.
OVERHANG, BEYOND = -1, -2
_EVERYONE = 1


@dataclass(frozen=True)
class Chip:
    """What all the memories of one run share."""

    device: Device
    cursor: Cursor
    garbage: garbage.Garbage
    order: Order | None  # None if conduct is not checked


class Memory:
    """Addresses are flat arrays. A private memory is a core's, so one worker's values are not another's."""

    def __init__(self, chip: Chip, aval: Any, values: Any = None, *, is_private: bool = False) -> None:
        self.chip, self.shape, self.dtype, self._is_private = chip, aval.shape, aval.dtype, is_private
        self.size = math.prod(aval.shape)
        unwritten = garbage.poison(aval.dtype)
        # Two more, which the negative addresses reach.
        self.values = np.full(self.size + 2, unwritten, np.complex128 if aval.dtype.kind == "c" else None)
        self.states = np.zeros(self.size + 2, np.int32 if is_private else np.int8)
        self.states[OVERHANG] = garbage.PADDING
        if values is not None:
            self.values[: self.size], self.states[: self.size] = np.reshape(values, -1), _EVERYONE
        self.races: Races | None = None
        self.is_read_only = self.is_written = False
        self.source: tuple[Races, np.ndarray] | None = None  # where each element was fetched from
        self._copies: np.ndarray | None = None  # how many unfinished copies read each element, and write it

    @property
    def defined(self) -> int:
        """The state of an element that the running program may rely on."""
        return self.chip.cursor.worker if self._is_private else _EVERYONE

    def watch_for_races(self) -> None:
        if self.chip.order is not None and self.chip.cursor.has_many_workers:
            self.races = self.races or Races(self.chip.order, self.shape)

    def read(self, name: str, at: np.ndarray) -> np.ndarray:
        self._check_copies("reads", name, at[:0], at)
        if self.races is not None:
            self.races.read(name, at[at >= 0])
        if self.source is not None:
            fetched = self.source[1][at]
            self.source[0].read(name, fetched[fetched >= 0])
        return self.contents(name, at)

    def contents(self, name: str, at: np.ndarray, *, is_leaving: bool = False) -> np.ndarray:
        """With `is_leaving` it is the device that reads, and what was never written just stays undefined."""
        values, states = self.values[at], self.states[at]
        if (doubtful := states != self.defined).any():
            if (at == BEYOND).any():
                raise self.chip.cursor.fault("out_of_bounds", f"reads {name}, a block outside its array")
            causes = np.where(states > 0, garbage.FOREIGN, states)
            for cause in np.unique(causes[doubtful]).tolist():
                if not (is_leaving and cause == garbage.UNWRITTEN):
                    where = doubtful & (causes == cause)
                    values[where] = self.chip.garbage.fill(
                        self.chip.cursor, name, cause, self.dtype, at[where], values[where]
                    )
        return np.asarray(values)

    def write(self, name: str, at: np.ndarray, values: np.ndarray) -> None:
        if (outside := self._outside(name, at)) is not None:
            at, values = at[~outside], values[~outside]
        if self.races is not None or self.is_read_only or self._copies is not None:
            changed = at[garbage.differs(self.values[at], values) | (self.states[at] != self.defined)]
            self._check_change(name, changed)
            if self.races is not None:
                self.races.store(name, at, changed)
        self._put(at, values)

    def update(
        self, name: str, at: np.ndarray, step: Callable[[np.ndarray, Any], np.ndarray], *, acquires: bool
    ) -> np.ndarray:
        """An atomic. `step` gives the new values of some lanes from their old ones. Returns the old ones."""
        outside = self._outside(name, at)
        lanes = np.arange(at.size) if outside is None else np.flatnonzero(~outside)
        inside, old = at[lanes], self.values[at]
        before = self.values[inside]
        while lanes.size:  # Lanes that share an address take turns.
            turn = np.unique(at[lanes], return_index=True)[1]
            now, lanes = lanes[turn], np.delete(lanes, turn)
            old[now] = self.contents(name, at[now])
            self._put(at[now], step(old[now], now))
        changed = inside[garbage.differs(before, self.values[inside])]
        self._check_change(name, changed)
        if self.races is not None:
            self.races.atomic(name, inside, changed, acquires=acquires)
        return np.asarray(old)

    def count_copy(self, at: np.ndarray, change: int, *, is_target: bool) -> None:
        if self._copies is None:
            self._copies = np.zeros((2, self.values.size), np.int16)
        self._copies[int(is_target), at] += change

    def _put(self, at: np.ndarray, values: np.ndarray) -> None:
        self.values[at], self.states[at], self.is_written = values, self.defined, True

    def _outside(self, name: str, at: np.ndarray) -> np.ndarray | None:
        if not at.size or at.min() >= 0:
            return None
        if self.chip.order is not None or at.min() == BEYOND:
            raise self.chip.cursor.fault(
                "out_of_bounds",
                f"writes the part of {name} that lies past the edge of its array, of shape {list(self.shape)}. "
                "Triton drops no such store, so it needs a mask",
            )
        return np.asarray(at < 0)

    def _check_change(self, name: str, changed: np.ndarray) -> None:
        self._check_copies("writes", name, changed, changed)
        if self.is_read_only and changed.size:
            raise self.chip.cursor.fault(
                "input_mutated",
                f"writes to {name}, which is the caller's own array; list it in input_output_aliases",
            )

    def _check_copies(self, verb: str, name: str, *addresses: np.ndarray) -> None:
        if self._copies is None or self.chip.order is None:
            return
        for counts, at, way in zip(self._copies, addresses, ("from", "to"), strict=True):
            if counts[at].any():
                raise self.chip.cursor.fault(
                    "race",
                    f"{verb} {name} while a copy {way} it may be under way. A copy is only sure to be over "
                    "once every copy on its semaphore has been waited for",
                )
