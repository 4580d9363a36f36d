"""The log's entries as steps, each made when it is first asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpuemu_core.sdk.traces import NONE, Access, Input, Instruction, Role, Step, Work
from gpuemu_ptx.engine.layout import WARP, Mark
from gpuemu_ptx.engine.scene import Scene, unravelled
from gpuemu_ptx.engine.tracing.entries import Entries, Entry
from gpuemu_ptx.engine.tracing.memories import Memories, is_private
from gpuemu_ptx.engine.tracing.notes import Asked, Kind, Note, Source, Spot

# A row has this many times. Its own steps come last, after those that are made up for its inputs.
TIMES_A_ROW, OWN_TIMES = 128, 120
_MOST_PARTS = 8
_NEGATIONS, _GATHERED = 8 * _MOST_PARTS, 9 * _MOST_PARTS
_FOLLOWED, _ENDED, _WRITES = int(Mark.FOLLOWED), int(Mark.ENDED), int(Mark.WRITES)
_READS = int(Mark.LOCATED | Mark.ACTIVE)

Edge = tuple["ThreadStep", Role]


class ThreadStep(Step):
    """One element of an entry's value, or of a literal."""

    def __init__(self, steps: Steps, count: int, entry: Entry, note: Note, part: int) -> None:
        self._steps, self._row, self._entry = steps, count // TIMES_A_ROW, entry
        self.note, self._part = note, part
        self.instruction, self.work, self.time = note.instruction, steps.work, steps.work.time(count)
        self.program, self.thread = steps.block_at(entry.block), steps.thread_at(entry.thread)
        self.is_followed = bool(entry.marks & _FOLLOWED)
        if note.kind is not Kind.ACCESS:
            self.access = None
        elif is_private(entry.address):
            self.instruction, self.access = note.as_move, None
        if note.instruction.dtype.endswith("int64") and steps.memories.is_pointer(entry.value):
            # It is another in each run, and the access says where it leads.
            self.instruction = note.as_pointer if self.instruction is note.instruction else note.as_move
        elif note.kind in (Kind.BRANCH, Kind.GUARD):
            tests = self._first_source()
            self.values = tests[0].values if tests else None
        elif note.has_value and entry.marks & _ENDED:
            content = (entry.value ^ note.is_inverted).to_bytes(8, "little")
            self.values = np.frombuffer(content, note.dtype, 1, part * note.size)

    @cached_property
    def access(self) -> Access | None:  # type: ignore[override]
        return self._steps.memories.access(self._row, self._entry, self.note.size, self._part)

    def inputs(self, lanes: np.ndarray) -> list[Input]:
        if not self.is_followed:
            return []
        column = lanes[:, None]
        found = [Input(step, role, column) for step, role in self.edges()]
        if self.instruction.action == "product":
            found[:0] = [
                Input(each, "value", np.tile(np.arange(each.shape[0]), (len(lanes), 1)))
                for each in self._factors
            ]
        return found

    def edges(self) -> list[Edge]:
        note, entry = self.note, self._entry
        found: list[Edge] = []
        if note.link:
            spots = self._linked()[-1]
            found += [
                (step, "value")
                for step in dict.fromkeys(step for each in spots for step in self._offered(each))
            ]
        for position, source in enumerate(note.sources):
            found += [(step, source.role) for step in self._from(source, position)]
        if note.kind is Kind.LOGIC:
            found = [
                (step, role) for step, role in found if step.values == self.values or step.values is None
            ]
        elif (
            note.kind is Kind.ACCESS
            and entry.marks & (_READS | _WRITES) == _READS
            and is_private(entry.address)
        ):
            start = entry.address + self._part * note.size
            stores = self._steps.memories.private_stores(self._row, entry, start, start + note.size)
            found[:0] = [(step, "value") for store in stores for step in self._steps.covering(*store)]
        if entry.governor:
            governor = self._steps.at(entry.governor)
            found += governor.edges() if governor.note.kind is Kind.GUARD else [(governor, "condition")]
        return found

    def _first_source(self) -> list[ThreadStep]:
        return self._from(self.note.sources[0], 0) if self.note.sources else []

    def _from(self, source: Source, position: int) -> list[ThreadStep]:
        """The steps of one source that give any of this step's bits."""
        steps, bits = self._steps, 8 * self.note.size
        start, stop = max(source.start, self._part * bits), min(source.stop, (self._part + 1) * bits)
        if start >= stop:
            return []
        start, stop = (0, 64) if source.shift is None else (start + source.shift, stop + source.shift)
        if source.literal:
            note, value = source.literal
            own, first = self._entry, position * _MOST_PARTS
            entry = Entry(value, 0, own.block, 0, own.thread, _FOLLOWED | _ENDED, ())
            return [
                steps.made(self._row, first + each, entry, note, each) for each in _parts(note, start, stop)
            ]
        found = steps.covering(self._entry.inputs[source.slot], start, stop)
        if found and found[0].note.kind is Kind.GUARD:
            return found[0]._first_source()
        if found and found[0].note.is_inverted != self.note.is_inverted:
            is_predicate = source.role == "value" and found[0].instruction.dtype == "bool"
            return [self._negation(found[0], position)] if is_predicate else found
        return found

    def _negation(self, test: ThreadStep, position: int) -> ThreadStep:
        """For a step that takes a predicate the other way round than it is shown."""
        entry = test._entry._replace(inputs=(test._row,), governor=0)
        return self._steps.made(self._row, _NEGATIONS + position, entry, _negating(self.note), 0, Negation)

    def _linked(self) -> Sequence[Sequence[Spot]]:
        assert self.note.link is not None
        lane, bits = self._entry.thread % WARP, 8 * self.note.size
        partner = self._steps.entries[self._meeting + lane].value % WARP
        return self.note.link(Asked(lane, partner, self._part * bits, (self._part + 1) * bits))

    @property
    def _meeting(self) -> int:
        return self._entry.inputs[next(each.slot for each in self.note.sources if not each.stop)]

    def _offered(self, spot: Spot) -> Iterator[ThreadStep]:
        """Nothing from a lane that was not there."""
        first = self._steps.entries[self._meeting + spot.lane].inputs[0]
        for step in self._steps.covering(first and first + spot.offer, spot.start, spot.stop):
            yield from step._first_source() if step.note.kind is Kind.OFFER else [step]

    @cached_property
    def _factors(self) -> list[Gathered]:
        first = self.work.time(self._row * TIMES_A_ROW + _GATHERED + 2 * self._part)
        terms = ([next(self._offered(each), None) for each in spots] for spots in self._linked()[:2])
        return [Gathered(self, first + at, each) for at, each in enumerate(terms)]


class Negation(ThreadStep):
    def edges(self) -> list[Edge]:
        return [(self._steps.at(self._entry.inputs[0]), "value")]


class Gathered(Step):
    """The row or the column that one element of a product takes, from all over the warp."""

    def __init__(self, product: ThreadStep, time: int, terms: Sequence[ThreadStep | None]) -> None:
        self.work, self.time, self.program, self.thread = product.work, time, product.program, product.thread
        self.shape, self._terms = (len(terms),), terms
        dtypes = {each.instruction.dtype for each in terms if each}
        values = [each.values for each in terms if each and each.values is not None]
        self.instruction = replace(product.instruction, action="move", dtype=min(dtypes, default=""))
        self.values = np.concatenate(values) if len(values) == len(terms) and len(dtypes) == 1 else None

    def inputs(self, lanes: np.ndarray) -> list[Input]:
        asked = ((lane, self._terms[lane]) for lane in sorted(set(lanes.tolist())))
        return [
            Input(term, "value", np.where(lanes == lane, 0, NONE)[:, None]) for lane, term in asked if term
        ]


@functools.lru_cache(maxsize=1024)
def _negating(user: Note) -> Note:
    instruction = Instruction(user.instruction.place, "compute", "~", "bool")
    return Note(user.origin, instruction, 1, is_inverted=user.is_inverted)


def _parts(note: Note, start: int, stop: int) -> range:
    bits = 8 * note.size
    return range(max(0, start // bits), min(note.parts, -(-stop // bits)))


class Steps:
    def __init__(
        self, work: Work, scene: Scene, entries: Entries, notes: Sequence[Note], memories: Memories
    ) -> None:
        self.work, self.entries, self.memories, self._notes = work, entries, memories, notes
        self.block_at = functools.cache(functools.partial(unravelled, sizes=scene.grid))
        self.thread_at = functools.cache(functools.partial(unravelled, sizes=scene.block))
        self._made: dict[int, ThreadStep] = {}

    def at(self, row: int, part: int = 0) -> ThreadStep:
        if (step := self._made.get(row * TIMES_A_ROW + OWN_TIMES + part)) is None:
            entry = self.entries[row]
            step = self.made(row, OWN_TIMES + part, entry, self._notes[entry.note - 1], part)
        return step

    def covering(self, row: int, start: int, stop: int) -> list[ThreadStep]:
        """The steps of an entry that have any of these bits."""
        if not row:
            return []
        first = self.at(row)
        if first.note.parts == 1:
            return [first] if start < 8 * first.note.size and stop > 0 else []
        return [self.at(row, part) if part else first for part in _parts(first.note, start, stop)]

    def made(
        self,
        row: int,
        time: int,
        entry: Entry,
        note: Note,
        part: int,
        kind: Callable[..., ThreadStep] = ThreadStep,
    ) -> ThreadStep:
        count = row * TIMES_A_ROW + time
        if count not in self._made:
            self._made[count] = kind(self, count, entry, note, part)
        return self._made[count]
