"""Where an element goes missing that the program did load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import STRUCTURAL, Slice
from gpuemu_core.causes.source import loop_around
from gpuemu_core.causes.steering import steered
from gpuemu_core.model.trace import Step, Tensor

_FADING = 0.97  # for each line between the store and the clue


def lost_after_loading(
    memories: Memories, found: Slice, tensor: Tensor, index: Sequence[int], lost: str
) -> Iterator[Clue]:
    """`lost` says that the element at `index` is missing from the chain."""
    table, offset = memories.accesses(tensor.memory), tensor.offset_of(index)
    meets = (table.offsets <= offset) & (offset < table.offsets + table.sizes)
    loads = memories.at(tensor.memory, np.flatnonzero(meets & table.active & ~table.writes))
    programs = {(node.step.work, node.step.program) for node in found.nodes if node.step.work.grid}
    for load, _ in loads:
        if (load.work, load.program) in programs and found.node(load) is None:
            yield from _between_trips(found, load, lost)
            yield from _between_threads(memories, found, load, lost)
            return


def _between_trips(found: Slice, load: Step, lost: str) -> Iterator[Clue]:
    """Of a loop whose later trips are in the chain: the lines that end a trip, and should carry it on."""
    values = found.having("value")
    trips = [
        node
        for node in values
        if (node.step.instruction, node.step.thread) == (load.instruction, load.thread)
    ]
    if not trips or trips[-1].step.time < load.time or not (loop := loop_around(load.instruction.place)):
        return
    inside = {
        node.step.instruction.place: node
        for node, _ in found.made_from(trips[0].step, trips[0].lanes)
        if node.step.instruction.word not in STRUCTURAL and node.step.instruction.action != "move"
    }
    for place, node in inside.items():
        if loop_around(place) == loop:
            text = f"{lost}; an earlier trip loads it, and this line takes nothing that was made of it"
            yield Clue(place, 0.9 * _FADING**node.depth, text)


def _between_threads(memories: Memories, found: Slice, load: Step, lost: str) -> Iterator[Clue]:
    exchanges = {
        node.step.instruction.place: node
        for node in found.having("value")
        if node.step.work is load.work and any(_are_mates(node.step, edge.step) for edge in node.sources())
    }
    for place, node in exchanges.items():
        weight = _FADING**node.depth
        text = f"{lost}; thread {load.thread} loads it, and this line takes values from other threads"
        yield Clue(place, 0.95 * weight, text)
        yield from steered(memories, node.step, node.lanes, ("address", "condition"), 0.85, "that exchange")
        if loop := loop_around(place):
            yield Clue(loop, 0.9 * weight, f"is the loop around the exchange at line {place.line}")


def _are_mates(one: Step, other: Step) -> bool:
    """Whether they are of two threads of one block."""
    return (one.work, one.program) == (other.work, other.program) and one.thread != other.thread
