"""From a trace and a verdict to the causes of that failure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuemu_core.causes import chain, findings, wording
from gpuemu_core.causes.clues import Clue, ranked
from gpuemu_core.causes.dependence import Reference, dependence_clues
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.numbers import non_finite_clues, parting_clues, rounding_clues
from gpuemu_core.causes.padding import padding_clues
from gpuemu_core.causes.slices import Slice
from gpuemu_core.causes.source import line_at
from gpuemu_core.causes.steering import steered
from gpuemu_core.causes.storing import before_copies, last_store
from gpuemu_core.causes.unwritten import is_preset, left_unwritten, leftovers, unwritten_reads
from gpuemu_core.model.explanation import Causes, Event
from gpuemu_core.model.trace import Index, Place, Step, Tensor, Trace, Work
from gpuemu_core.model.verdict import Verdict

_MOST_SUSPECTS = 5


@dataclass(frozen=True)
class Comparands:
    """What the failing run can be held against."""

    reference: Reference | None = None
    exact: Trace | None = None  # the same call in float64
    passing: Sequence[tuple[Trace, str]] = ()  # cases that pass, and how each differs
    narrow: dict[Place, str] = field(default_factory=dict)  # the steps below float32, in words
    has_history: bool = False  # Earlier calls may be what makes it fail.


class Reading:
    """Making one only follows the failure back, which tells whether the trace has what that takes."""

    def __init__(self, trace: Trace, verdict: Verdict) -> None:
        self.memories, self._verdict = Memories(trace), verdict
        self.acts: list[tuple[str, Step, np.ndarray]] = []  # what is to be shown as events
        self.target = _target(trace, verdict)
        self.slice: Slice | None = None
        if self.target is not None:
            if (stored := last_store(self.memories, *self.target)) is not None:
                self.slice = Slice(self.memories, *stored)
                name = wording.indexed(self.target[0].name, self.target[1])
                self.acts.append((f"stored {name}", *before_copies(self.memories, *stored)))
        elif (
            access := findings.culprit(self.memories, verdict.details) or self._changed_input()
        ) is not None:
            self.slice = Slice(self.memories, *access)
            rival = findings.rival(self.memories, *access, verdict.details)
            for step, lanes in filter(None, (access, rival)):
                verb = findings.VERBS.get(step.instruction.action)
                self.acts.append(
                    (
                        f"{verb} {wording.element(step, lanes[0])}"
                        if verb
                        else f"is at its {step.instruction.word}",
                        step,
                        lanes,
                    )
                )

    @property
    def programs(self) -> Iterator[tuple[Work, Index]]:
        """Those whose steps it takes, each with its work, the most needed first."""
        details, works = self._verdict.details, self.memories.trace.works
        named = [work for work in works if work.name == details.get("kernel")]
        for key in ("program", "other_program"):
            yield from ((work, tuple(details[key])) for work in named[::-1] if key in details)
        if self.slice is not None:
            yield from ((node.step.work, node.step.program) for node in self.slice.nodes)
        elif self.target is not None:
            tensor, index = self.target
            table = self.memories.accesses(tensor.memory)
            distances = np.abs(table.offsets - tensor.offset_of(index))
            for step, _ in self.memories.at(tensor.memory, np.argsort(distances, kind="stable")[:4]):
                yield step.work, step.program

    @property
    def came_out_right(self) -> bool:
        """Whether the traced call, unlike the one that was judged, stored what the reference has."""
        worst, start = self._verdict.worst, self.slice.start if self.slice else None
        if worst is None or start is None or not start.values.size:
            return False
        instruction, stored = start.step.instruction, float(start.values[0])
        is_comparable = instruction.action == "store" and "float" in instruction.dtype
        return is_comparable and abs(stored - worst.expected) < abs(stored - worst.actual) / 4

    def causes(self, comparands: Comparands) -> Causes:
        return Causes(
            events=[
                Event(what, line_at(step.instruction.place), step.work.name, wording.who(step))
                for what, step, _ in self.acts
                if step.instruction.place.file
            ],
            suspects=ranked(self._clues(comparands))[:_MOST_SUSPECTS],
            chain=chain.links(self.slice) if self.slice else (),
            unknown=list(self._unknown()),
            tile=self._tile(),
        )

    def _changed_input(self) -> tuple[Step, np.ndarray] | None:
        tensor = self.memories.trace.tensors.get(self._verdict.output or "")
        if self._verdict.kind != "input_mutated" or tensor is None:
            return None
        table = self.memories.accesses(tensor.memory)
        return next(self.memories.at(tensor.memory, np.flatnonzero(table.writes & table.active)[:1]), None)

    def _clues(self, comparands: Comparands) -> Iterator[Clue]:
        memories, found, kind = self.memories, self.slice, self._verdict.kind
        if self.target is None:
            yield from self._finding_clues()
        elif found is None or is_preset(self.acts[0][1]):
            tensor, index = self.target
            name = wording.indexed(tensor.name, index)
            yield from left_unwritten(memories, tensor.memory, tensor.offset_of(index), name, 1.0)
        if found is None:
            return
        yield from unwritten_reads(memories, found)
        if self.target is None:
            return
        yield from findings.strays(memories, found)
        yield from chain.nearness_clues(found)
        if kind in ("unwritten", "uninitialised_read"):
            return
        yield from non_finite_clues(memories, found)
        if comparands.has_history:
            yield from leftovers(memories, found)
        if self._verdict.cause != "logic" and kind != "nondeterministic":
            yield from self._precision_clues(found, comparands)
        if self._verdict.cause == "precision":
            return
        yield from padding_clues(memories, found)
        if comparands.reference is not None:
            yield from dependence_clues(memories, found, comparands.reference)
        for trace, difference in comparands.passing:
            if passing := self._same_element(trace):
                yield from chain.contrast_clues(found, passing, difference)
        store, lanes = self.acts[0][1:]
        yield from steered(memories, store, lanes, ("address", "condition"), 0.22, "the store")

    def _precision_clues(self, found: Slice, comparands: Comparands) -> Iterator[Clue]:
        worst, exact = self._verdict.worst, self._same_element(comparands.exact)
        if exact and (self._verdict.cause or not np.array_equal(found.start.values, exact.start.values)):
            yield from parting_clues(found, exact, comparands.narrow, 1.0)
        elif worst is not None:
            yield from rounding_clues(found, worst.actual, worst.expected)

    def _finding_clues(self) -> Iterator[Clue]:
        details, kind = self._verdict.details, self._verdict.kind
        if not self.acts and details.get("file") and details.get("line"):
            yield Clue(Place(details["file"], details["line"]), 1.0, "is where the fault was found")
            if details.get("other_file") and details.get("other_line"):
                yield Clue(Place(details["other_file"], details["other_line"]), 0.9, "is the other access")
        for position, (_, step, lanes) in enumerate(self.acts):
            if kind == "race" and len(self.acts) > 1:
                other = self.acts[1 - position][1]
                place = wording.beside(other.instruction.place, step.instruction.place)
                why = f", with nothing to order that against {wording.who(other)} at {place}"
            else:
                why = _WHY.get(str(kind), "")
            if kind == "input_mutated" and step.work.grid and step.access and step.access.tensor:
                given = f"{self._verdict.output} as {step.access.tensor.name}"
                yield Clue(step.work.place, 0.95, f"launches {step.work.name} with {given}")
            if step.access:
                yield from findings.astray(
                    self.memories, step, lanes, 0.6 if kind == "uninitialised_read" else 1.0, why
                )
            else:
                yield from steered(self.memories, step, lanes, ("condition",), 0.6, "the branch")

    def _same_element(self, trace: Trace | None) -> Slice | None:
        """Or the nearest, in a result of another size."""
        assert self.target is not None
        tensor, index = self.target
        other = trace and trace.tensors.get(tensor.name)
        if trace is None or not other or len(other.shape) != len(index) or 0 in other.shape:
            return None
        memories = Memories(trace)
        stored = last_store(
            memories, other, [min(at, size - 1) for at, size in zip(index, other.shape, strict=True)]
        )
        found = stored and Slice(memories, *stored)
        return found if found and not found.hidden else None

    def _unknown(self) -> Iterator[str]:
        if self.slice is None:
            return
        if self.came_out_right:
            yield "how it went wrong: the element came out right in the call that was traced"
        for name in dict.fromkeys(step.work.name for step in self.slice.hidden):
            yield f"the chain stops in {name}, which was too large to follow or is a library's"
        if self.target is not None and (place := self.memories.trace.lost_at):
            where = "to the host, or into a tensor that is not of plain numbers"
            yield f"what became of the values that {wording.at(place)} takes {where}"
        if self.slice.is_cut:
            yield f"the chain is cut short after {len(self.slice.nodes):,} steps"

    def _tile(self) -> Sequence[int]:
        """The box that the element's store covers, if its program is not the only one to store."""
        if self.target is None or not self.acts or (access := (step := self.acts[0][1]).access) is None:
            return ()
        tensor = self.target[0]
        if not step.work.grid or step.thread is not None or access.memory is not tensor.memory:
            return ()
        table = self.memories.accesses(tensor.memory)
        rows = np.flatnonzero(
            table.writes & table.active & (table.times // step.work.SPAN == step.work.number)
        )
        first = rows[table.times[rows] == table.times[rows[np.argmin(table.offsets[rows])]]]
        indices = tensor.indices_of(table.offsets[first])[0]
        extents = (np.ptp(indices, axis=0) + 1).tolist()
        if np.prod(extents) != len(first):
            return ()
        # A tile that the result does not fill is as large as its lanes say.
        sides = sorted(side for side in step.shape if side > 1)
        for axis in sorted(range(len(extents)), key=lambda axis: -extents[axis]):
            fitting = [side for side in sides if side >= extents[axis] > 1]
            extents[axis] = sides.pop(sides.index(fitting[0])) if fitting else extents[axis]
        return list(extents)


_WHY = {
    "out_of_bounds": ", which is out of bounds",
    "race": " from several lanes or threads",
    "input_mutated": ", which is an input",
}


def _target(trace: Trace, verdict: Verdict) -> tuple[Tensor, Index] | None:
    """The element of a result that the verdict is about."""
    if verdict.worst is not None and (tensor := trace.tensors.get(verdict.output or "")):
        return (tensor, verdict.worst.index) if len(verdict.worst.index) == len(tensor.shape) else None
    is_of_result = "index" in verdict.details and "of the result" in verdict.message
    if is_of_result and verdict.kind != "race" and trace.tensors:
        return list(trace.tensors.values())[-1], tuple(verdict.details["index"])
    return None
