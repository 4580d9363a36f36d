"""Which memory each logged access belongs to, and where in it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuemu_core.sdk.traces import Access, Memory, Tensor
from gpuemu_device.buffers import Buffer
from gpuemu_ptx.engine.layout import (
    CODE_WINDOW,
    LOCAL_WINDOW,
    SHARED_SLOT_SHIFT,
    SHARED_WINDOW,
    WINDOW_SHIFT,
    Mark,
    Space,
    Trait,
)
from gpuemu_ptx.engine.regions import Reached
from gpuemu_ptx.engine.scene import Scene, unravelled
from gpuemu_ptx.engine.tracing.entries import Entries, Entry, place_of
from gpuemu_ptx.engine.tracing.notes import Note
from gpuemu_ptx.syntax.model import Instruction
from gpuemu_ptx.syntax.names import short_name

_NOWHERE = -1
_STRAY_BYTES = 1 << 34  # a number this near an allocation is taken for a pointer
_LEAST_ADDRESS = 1 << 40
Pointers = Sequence[tuple[int, int | None]]  # the value of each root, and its offset if it is a parameter


@dataclass(frozen=True)
class SharedArray:
    work: int
    block: int
    slot: int


class _Target(NamedTuple):
    """An allocation, as one pointer leads into it."""

    buffer: Buffer
    pointer: int
    name: str


class _Located(NamedTuple):
    """Every access to global or shared memory. An owner is a target's number, or after those an array's."""

    rows: np.ndarray
    owners: np.ndarray
    offsets: np.ndarray


def is_private(address: int) -> bool:
    return LOCAL_WINDOW <= address < CODE_WINDOW + (1 << WINDOW_SHIFT)


class Memories:
    def __init__(
        self, work: int, scene: Scene, pointers: Pointers, entries: Entries, notes: Sequence[Note]
    ) -> None:
        self._work, self._scene, self._pointers, self._entries, self._notes = (
            work,
            scene,
            pointers,
            entries,
            notes,
        )
        self._slots = len(scene.image.slots) + 1
        self._tensor = functools.cache(self._new_tensor)
        self._array = functools.cache(SharedArray)

    def rows_of(self, memory: Memory) -> tuple[np.ndarray, np.ndarray]:
        """Of its accesses, in order, and their offsets."""
        owners: list[int] = []
        if not isinstance(memory, SharedArray):
            owners = [number for number, each in enumerate(self._targets) if each.buffer is memory]
        elif memory.work == self._work:
            owners = [len(self._targets) + memory.block * self._slots + memory.slot]
        order, ranked = self._by_owner
        spans = (order[slice(*np.searchsorted(ranked, [each, each + 1]))] for each in owners)
        positions = np.sort(np.concatenate([order[:0], *spans]))
        return self._located.rows[positions], self._located.offsets[positions]

    def access(self, row: int, entry: Entry, size: int, part: int) -> Access | None:
        rows, owners, offsets = self._located
        position = rows.searchsorted(row)
        if position == len(rows) or rows[position] != row:
            return None
        tensor = self._tensor(int(owners[position]), size)
        active, is_shared = (
            np.array([bool(entry.marks & Mark.ACTIVE)]),
            isinstance(tensor.memory, SharedArray),
        )
        return Access(
            tensor.memory, offsets[position : position + 1] + part * size, active, size, tensor, is_shared
        )

    def stores_to(self, memory: Memory) -> set[Instruction]:
        """The instructions that did, and those that might have if they had run."""
        rows, _ = self.rows_of(memory)
        made = self._entries.columns[rows]
        found = {
            self._notes[each - 1].origin for each in np.unique(made["note"][made["marks"] & Mark.WRITES != 0])
        }
        stores = (each for each in self._notes if each.instruction.action in ("store", "atomic"))
        return found | {each.origin for each in stores if self._may_write(each, memory)}

    def _may_write(self, store: Note, memory: Memory) -> bool:
        if isinstance(memory, SharedArray):
            return memory.work == self._work and memory.slot in store.arrays
        roots = self._roots.get((store.origin, True))
        if roots is None or (store.arrays and not roots):
            return False
        return any(self._targets[each].buffer is memory for each in self._candidates(roots))

    def is_pointer(self, value: int) -> bool:
        if value < _LEAST_ADDRESS:
            return False
        in_window = SHARED_WINDOW <= value < CODE_WINDOW + (1 << WINDOW_SHIFT)
        return in_window or any(abs(value - each.pointer) < _STRAY_BYTES for each in self._targets)

    def private_stores(self, row: int, entry: Entry, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The thread's latest stores to these addresses before the row, each with the bits that it gives."""
        rows, starts, stops = self._private.get((entry.block, entry.thread), _NO_STORES)
        count = rows.searchsorted(row)
        wanted = set(range(start, stop))
        for at in np.flatnonzero((starts[:count] < stop) & (stops[:count] > start))[::-1]:
            if given := wanted.intersection(range(first := int(starts[at]), stops[at])):
                yield int(rows[at]), 8 * (min(given) - first), 8 * (max(given) + 1 - first)
            if not (wanted := wanted - given):
                return

    @cached_property
    def _private(self) -> dict[tuple[int, int], tuple[np.ndarray, np.ndarray, np.ndarray]]:
        columns, wanted = self._entries.columns, Mark.LOCATED | Mark.ACTIVE | Mark.WRITES
        rows = np.flatnonzero(columns["marks"] & wanted == wanted)
        rows = rows[np.isin(columns["address"][rows] >> WINDOW_SHIFT, _PRIVATE_WINDOWS)]
        rows = rows[np.lexsort((columns["thread"][rows], columns["block"][rows]))]
        blocks, threads, starts = (
            columns["block"][rows],
            columns["thread"][rows],
            columns["address"][rows].astype(np.int64),
        )
        stops = (
            starts + np.array([0, *(each.size * each.parts for each in self._notes)])[columns["note"][rows]]
        )
        edges = np.flatnonzero(np.diff(blocks, prepend=-1) | np.diff(threads, prepend=-1)).tolist()
        return {
            (int(blocks[first]), int(threads[first])): (rows[first:end], starts[first:end], stops[first:end])
            for first, end in zip(edges, [*edges[1:], len(rows)], strict=False)
        }

    @cached_property
    def _targets(self) -> list[_Target]:
        """First the roots', which may have none."""
        scene = self._scene

        def target(region: Reached) -> _Target:
            return _Target(region.span.buffer, region.pointer, scene.name_of(region))

        def holding(value: int, argument: int | None) -> _Target:
            for inside in (value, value - 1):
                for each in scene.regions.reached:
                    if 0 <= inside - each.span.buffer.address < each.span.buffer.nbytes:
                        return target(replace(each, argument=argument, pointer=value))
            return _NO_TARGET

        return [*(holding(*each) for each in self._pointers), *map(target, scene.regions.reached)]

    @cached_property
    def _roots(self) -> dict[tuple[Instruction, bool], int]:
        """Of each instruction that reads, or that writes, global memory."""
        sites = (
            each for each in self._scene.sites if each.size and each.space in (Space.GLOBAL, Space.GENERIC)
        )
        return {(each.instruction, Trait.WRITES in each.traits): each.roots for each in sites}

    def _candidates(self, roots: int) -> list[int]:
        known = [number for number, each in enumerate(self._targets) if each is not _NO_TARGET]
        return [number for number in known if roots >> number & 1] or known

    @cached_property
    def _located(self) -> _Located:
        columns = self._entries.columns
        rows = np.flatnonzero(columns["marks"] & Mark.LOCATED)
        addresses = columns["address"][rows].astype(np.int64)
        windows = addresses >> WINDOW_SHIFT
        owners, offsets = np.full(len(rows), _NOWHERE), np.zeros(len(rows), np.int64)
        shared = np.flatnonzero(windows == SHARED_WINDOW >> WINDOW_SHIFT)
        owners[shared], offsets[shared] = self._in_shared(addresses[shared], columns["block"][rows[shared]])
        rest = np.flatnonzero(~np.isin(windows, [SHARED_WINDOW >> WINDOW_SHIFT, *_PRIVATE_WINDOWS]))
        by_roots: dict[int, list[int]] = defaultdict(list)
        notes = columns["note"][rows[rest]]
        for number in np.flatnonzero(np.bincount(notes)).tolist():
            note = self._notes[number - 1]
            writes = note.instruction.action != "load" or note.origin.name == "atom"
            by_roots[self._roots.get((note.origin, writes), 0)].append(number)
        for roots, numbers in by_roots.items():
            chosen = rest[np.isin(notes, numbers)]
            owners[chosen], offsets[chosen] = self._in_global(addresses[chosen], roots)
        kept = owners != _NOWHERE
        return _Located(rows[kept], owners[kept], offsets[kept])

    @cached_property
    def _by_owner(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self._located.owners, kind="stable")
        return order, self._located.owners[order]

    def _in_global(self, addresses: np.ndarray, roots: int) -> tuple[np.ndarray, np.ndarray]:
        """The nearest allocation that its pointer may lead to, as for the sanitizer; in that, the nearest pointer."""
        owners, offsets = np.full(len(addresses), _NOWHERE), np.zeros(len(addresses), np.int64)
        least, closest = (
            np.full(len(addresses), _STRAY_BYTES if not roots else 2**62),
            np.zeros(len(addresses), np.uint64),
        )
        for number in self._candidates(roots):
            buffer, pointer, _ = self._targets[number]
            own = addresses - buffer.address
            distance = np.maximum(np.maximum(-own, own - buffer.nbytes + 1), 0)
            beyond = (addresses - pointer).astype(np.uint64)
            better = (distance < least) | ((distance == least) & (beyond < closest))
            owners[better], offsets[better] = number, own[better]
            least[better], closest[better] = distance[better], beyond[better]
        return owners, offsets

    def _in_shared(self, addresses: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scene, words = self._scene, self._scene.words
        addresses, blocks = addresses & 2**32 - 1, blocks.astype(np.int64)
        if words.cluster_size:
            ranks, addresses = np.divmod(addresses, 1 << words.rank_shift)
            cluster = words.cluster_x, words.cluster_y, words.cluster_z
            axes = zip(unravelled(blocks, scene.grid), unravelled(ranks, cluster), cluster, strict=True)
            blocks = place_of((own - own % size + within for own, within, size in axes), scene.grid)
        slots = addresses + (1 << SHARED_SLOT_SHIFT - 1) >> SHARED_SLOT_SHIFT
        slots = np.where(slots < self._slots, slots, 0)
        starts = np.array([0, *(each.start for each in scene.image.slots)])
        return np.where(
            slots, len(self._targets) + blocks * self._slots + slots, _NOWHERE
        ), addresses - starts[slots]

    def _new_tensor(self, owner: int, size: int) -> Tensor:
        if owner < len(self._targets):
            buffer, pointer, name = self._targets[owner]
            start = pointer - buffer.address
            return Tensor(name, buffer, start, ((buffer.nbytes - start) // size,), (size,), size)
        block, number = divmod(owner - len(self._targets), self._slots)
        slot = self._scene.image.slots[number - 1]
        count = (self._scene.words.dynamic_bytes if slot.is_dynamic else slot.variable.size) // size
        return Tensor(
            short_name(slot.variable.name), self._array(self._work, block, number), 0, (count,), (size,), size
        )


_NO_TARGET = _Target(Buffer(0, 0), 0, "")
_NO_STORES = (np.zeros(0, np.int64),) * 3
_PRIVATE_WINDOWS = [LOCAL_WINDOW >> WINDOW_SHIFT, CODE_WINDOW >> WINDOW_SHIFT]
