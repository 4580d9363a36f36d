"""A launch's log, as a trace asks about it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from gpuemu_core.sdk.traces import Accesses, Index, Memory, Step, Work
from gpuemu_ptx.engine.layout import Mark
from gpuemu_ptx.engine.scene import Scene
from gpuemu_ptx.engine.tracing.entries import Entries, place_of
from gpuemu_ptx.engine.tracing.memories import Memories, Pointers, SharedArray
from gpuemu_ptx.engine.tracing.notes import Kind, Note
from gpuemu_ptx.engine.tracing.steps import OWN_TIMES, TIMES_A_ROW, Steps
from gpuemu_ptx.syntax.model import Instruction


@contextmanager
def keeping_log(work: Work, scene: Scene, pointers: Pointers, notes: Sequence[Note]) -> Iterator[int]:
    """Goes around the launch, and yields the address of its `layout.Log`."""
    work.log = log = ThreadLog(work, scene, pointers, notes)
    try:
        yield log.entries.address
    finally:
        work.is_cut = bool(log.entries.words.is_cut)


class ThreadLog:
    """Ask it nothing until the launch has ended."""

    def __init__(self, work: Work, scene: Scene, pointers: Pointers, notes: Sequence[Note]) -> None:
        words = scene.words
        cluster = (words.cluster_x, words.cluster_y, words.cluster_z) if words.cluster_size else (1, 1, 1)
        self.entries = Entries(work, scene.grid, cluster)
        self._work, self._scene, self._notes = work, scene, notes
        self._memories = Memories(work.number, scene, pointers, self.entries, notes)
        self._steps = Steps(work, scene, self.entries, notes, self._memories)

    def accesses(self, memory: Memory) -> Accesses:
        rows, offsets = self._memories.rows_of(memory)
        made = self.entries.columns[rows]
        sizes, counts = self._shapes[made["note"]].T
        parts = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        rows, offsets, sizes, marks = (
            np.repeat(each, counts) for each in (rows, offsets, sizes, made["marks"])
        )
        return Accesses(
            self._work.time(0) + rows * TIMES_A_ROW + OWN_TIMES + parts,
            np.zeros(len(rows), np.int64),
            offsets + parts * sizes,
            sizes,
            marks & Mark.ACTIVE != 0,
            marks & Mark.WRITES != 0,
        )

    def step(self, time: int) -> Step:
        return self._steps.at(*divmod(Work.parts_of(int(time))[1] - OWN_TIMES, TIMES_A_ROW))

    def last_steps(self, program: Index, thread: Index | None) -> Iterator[Step]:
        """The very last counts whatever it is, since a barrier or a guard may be what a finding is about."""
        columns = self.entries.columns
        rows = np.flatnonzero(columns["block"] == place_of(program, self._scene.grid))
        if thread is not None:
            rows = rows[columns["thread"][rows] == place_of(thread, self._scene.block)]
        rows = rows[columns["note"][rows] != 0][::-1]
        is_wanted = np.isin(columns["note"][rows], self._numbers(Kind.ACCESS, Kind.BRANCH))
        is_wanted[:1] = True
        for row in map(int, rows[is_wanted]):
            yield from reversed(self._steps.covering(row, 0, 64))

    def detours(self, memory: Memory) -> Iterator[Step]:
        columns, stores = self.entries.columns, self._memories.stores_to(memory)
        rows = np.flatnonzero(np.isin(columns["note"], self._numbers(Kind.BRANCH) if stores else ()))
        if isinstance(memory, SharedArray) and not self._scene.words.cluster_size:
            rows = rows[columns["block"][rows] == memory.block]
        ways = columns["value"][rows] << np.uint64(32) | columns["note"][rows]
        going_round = [
            each
            for each in np.unique(ways).tolist()
            if self._goes_round(each >> 32, each % (1 << 32), stores)
        ]
        return map(self._steps.at, map(int, rows[np.isin(ways, np.array(going_round, np.uint64))]))

    def _goes_round(self, way: int, number: int, stores: set[Instruction]) -> bool:
        skipped = self._notes[number - 1].skipped
        return skipped is not None and not stores.isdisjoint(skipped(way))

    def _numbers(self, *kinds: Kind) -> list[int]:
        return [number for number, note in enumerate(self._notes, 1) if note.kind in kinds]

    @cached_property
    def _shapes(self) -> np.ndarray:
        return np.array([(0, 0), *((note.size, note.parts) for note in self._notes)], np.int64)
