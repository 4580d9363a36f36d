"""Which step wrote what another read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from gpuemu_core.model.trace import NONE, Accesses, Instruction, Memory, Step, Trace, Work

AT_THE_END = 1 << 62  # a time


class Unseen(Step):
    """Stands for the stores of work that has no log."""

    program = ()

    def __init__(self, work: Work) -> None:
        self.work, self.time = work, work.time(0)
        self.instruction = Instruction(work.place, "unseen", work.name)


@dataclass(frozen=True)
class Written:
    step: Step
    asked: np.ndarray  # positions among the offsets that were asked about
    lanes: np.ndarray  # of the step, for each of those


class _Stores:
    """One memory's stores, cut into cells of the narrowest one's size and sorted by cell, then by time."""

    def __init__(self, accesses: Accesses) -> None:
        rows = np.flatnonzero(accesses.active & accesses.writes)
        self.cell = int(accesses.sizes[rows].min(initial=8))
        spans = accesses.sizes[rows] // self.cell
        within = np.arange(spans.sum()) - np.repeat(np.cumsum(spans) - spans, spans)
        rows = np.repeat(rows, spans)
        self._times = np.unique(accesses.times[rows])
        cells = accesses.offsets[rows] // self.cell + within
        keys = self._key(cells, np.searchsorted(self._times, accesses.times[rows]))
        order = np.argsort(keys, kind="stable")
        self._keys, self._cells, self._rows = keys[order], cells[order], rows[order]

    def last(self, cells: np.ndarray, before: int) -> np.ndarray:
        """For each cell, the row of its latest store, or NONE."""
        if not len(self._rows):
            return np.full(len(cells), NONE)
        found = np.searchsorted(self._keys, self._key(cells, np.searchsorted(self._times, before))) - 1
        return np.where((found >= 0) & (self._cells[found] == cells), self._rows[found], NONE)

    def _key(self, cells: np.ndarray, ranks: np.ndarray | np.integer) -> np.ndarray:
        return np.asarray(cells * (len(self._times) + 1) + ranks)


class Memories:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._accesses: dict[Memory, Accesses] = {}
        self._stores: dict[Memory, _Stores] = {}
        self._unseen = [Unseen(work) for work in trace.works if work.log is None or work.is_cut]

    def accesses(self, memory: Memory) -> Accesses:
        if memory not in self._accesses:
            parts = [Accesses.of(()), *(work.log.accesses(memory) for work in self.trace.works if work.log)]
            columns = (np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(Accesses))
            self._accesses[memory] = Accesses(*columns)
        return self._accesses[memory]

    def step(self, time: int) -> Step:
        log = self.trace.works[Work.parts_of(int(time))[0]].log
        assert log is not None
        return log.step(int(time))

    def at(self, memory: Memory, rows: np.ndarray) -> Iterator[tuple[Step, np.ndarray]]:
        """These rows of `accesses` as steps and lanes, the earliest first."""
        table = self.accesses(memory)
        for group in _grouped(table.times[rows]):
            yield self.step(table.times[rows[group[0]]]), table.lanes[rows[group]]

    def writers(self, memory: Memory, offsets: np.ndarray, size: int, before: int) -> list[Written]:
        """An offset that none of them answers for held what it held before the call."""
        table = self.accesses(memory)
        if memory not in self._stores:
            self._stores[memory] = _Stores(table)
        stores = self._stores[memory]
        span = math.ceil(size / stores.cell)
        rows = stores.last((offsets[:, None] // stores.cell + np.arange(span)).ravel(), before)
        asked, found = np.arange(len(rows)) // span, []
        hidden = [each for each in self._unseen if memory in each.work.writes and each.time < before]
        if hidden:
            # A cut log lacks its last stores, so none that it has is known to stand.
            ended = hidden[-1].work.time(0) + Work.SPAN
            is_hidden = np.append(table.times, 0)[rows] < ended
            found += [Written(hidden[-1], asked[is_hidden], 0 * asked[is_hidden])] * bool(is_hidden.any())
            rows = np.where(is_hidden, NONE, rows)
        asked, rows = asked[rows != NONE], rows[rows != NONE]
        for group in _grouped(table.times[rows]):
            found.append(
                Written(self.step(table.times[rows[group[0]]]), asked[group], table.lanes[rows[group]])
            )
        return found


def _grouped(keys: np.ndarray) -> list[np.ndarray]:
    """The positions of each key, by rising key."""
    if len(keys) < 2:
        return [np.zeros(1, np.int64)] * len(keys)
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
