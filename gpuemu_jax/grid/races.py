"""Accesses to one element by two workers that nothing puts in order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuemu_jax.grid.cursor import Cursor


class Order:
    """Happens-before. Each access has the stamp of a stretch of one program, which ends at an atomic.

    Pallas's atomics acquire and release. A set of stamps is the bits of an integer.
    """

    def __init__(self, cursor: Cursor, *, has_signals: bool) -> None:
        self.cursor, self.has_signals = cursor, has_signals
        self.now = 0
        self._programs: list[tuple[int, ...]] = [()]
        self._workers = np.zeros(64, np.int64)
        self._known = 0  # the stretches that come before this one
        self._released = [0]  # what an atomic hands to whoever reads its location next

    def begin_program(self) -> None:
        self._known = 0
        self._begin_stretch()

    def acquire(self, locations: np.ndarray) -> None:
        """`locations` say what earlier atomics released there."""
        for number in np.unique(locations):
            self._known |= self._released[number]

    def release(self, locations: np.ndarray) -> np.ndarray:
        """Returns what they say from now on."""
        earlier, positions = np.unique(locations, return_inverse=True)
        first, self._known = len(self._released), self._known | 1 << self.now
        self._released += [self._released[number] | self._known for number in earlier]
        self._begin_stretch()
        return np.asarray(first + positions)

    def is_mine(self, stamps: np.ndarray) -> np.ndarray:
        return np.asarray(self._workers[stamps] == self.cursor.worker)

    def is_concurrent(self, stamps: np.ndarray) -> np.ndarray:
        others = np.asarray((stamps != 0) & ~self.is_mine(stamps))
        if self._known and others.any():
            others &= ~np.isin(stamps, [s for s in np.unique(stamps).tolist() if self._known >> s & 1])
        return others

    def program_of(self, stamp: int) -> tuple[int, ...]:
        return self._programs[stamp]

    def _begin_stretch(self) -> None:
        self.now = len(self._programs)
        self._programs.append(self.cursor.index)
        if self.now == self._workers.size:
            self._workers = np.pad(self._workers, (0, self.now))
        self._workers[self.now] = self.cursor.worker


class _Accesses:
    """Of one kind: for each element the latest, and an earlier one that did not come before it."""

    def __init__(self, order: Order, size: int, verb: str) -> None:
        self.verb, self._order, self._size = verb, order, size
        self.layers: list[np.ndarray] = []

    def note(self, at: np.ndarray) -> None:
        if not self.layers:
            self.layers.append(np.zeros(self._size, np.int32))
        latest = self.layers[0][at]
        if latest.any() and (displaced := self._order.is_concurrent(latest)).any():
            if len(self.layers) == 1:
                self.layers.append(np.zeros(self._size, np.int32))
            self.layers[1][at[displaced]] = latest[displaced]
        self.layers[0][at] = self._order.now

    def rival(self, at: np.ndarray) -> tuple[int, int] | None:
        """An address, and the stamp of a concurrent access to it."""
        for layer in self.layers:
            stamps = layer[at]
            if stamps.any() and (found := self._order.is_concurrent(stamps)).any():
                return int(at[found][0]), int(stamps[found][0])
        return None


class Races:
    """Of one array. Addresses are flat. A store of the value that is already there can be seen by nobody."""

    def __init__(self, order: Order, shape: Sequence[int]) -> None:
        self._order, self._shape, self._size = order, shape, int(np.prod(shape))
        self._reads = _Accesses(order, self._size, "reads")
        self._stores = _Accesses(order, self._size, "writes")
        self._changes = _Accesses(order, self._size, "writes")
        self._atomics = _Accesses(order, self._size, "updates atomically")
        self._released = np.zeros(self._size, np.int32) if order.has_signals else None

    def read(self, name: str, at: np.ndarray) -> None:
        # What it has stored itself, a rival has stored too, or that store would have been a race.
        foreign = at[~self._order.is_mine(self._stores.layers[0][at])] if self._stores.layers else at
        self._check("reads", name, foreign, self._changes)
        self._check("reads", name, at, self._atomics)
        self._reads.note(at)

    def store(self, name: str, at: np.ndarray, changed: np.ndarray) -> None:
        verb = "writes" if self._order.cursor.equation else "writes back"
        self._check(verb, name, changed, self._stores, " with another value")
        self._check(verb, name, changed, self._reads)
        self._check(verb, name, at, self._atomics)
        self._stores.note(at)
        self._changes.note(changed)

    def atomic(self, name: str, at: np.ndarray, changed: np.ndarray, *, acquires: bool) -> None:
        """One that changes nothing, as a poll does, can tell nobody anything."""
        if self._released is not None and acquires:
            self._order.acquire(self._released[at])
        self._check("atomically updates", name, at, self._stores)
        self._check("atomically updates", name, at, self._reads)
        self._atomics.note(at)
        if self._released is not None and changed.size:
            self._released[changed] = self._order.release(self._released[changed])

    def _check(self, verb: str, name: str, at: np.ndarray, others: _Accesses, how: str = "") -> None:
        if (rival := others.rival(at)) is None:
            return
        cursor, index = self._order.cursor, self._order.program_of(rival[1])
        element = [int(n) for n in np.unravel_index(rival[0], self._shape)]
        other = f"program {cursor.program(index)}"
        if cursor.program(index) == cursor.program():
            other += " of another member of the batch"
        raise cursor.fault(
            "race",
            f"{verb} element {element} of the array behind {name}, which {other} {others.verb}{how}, "
            "and the two may run in either order",
        )
