"""Why no kernel stored an element."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.findings import astray, overhangs
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import FIRST_LANE, Slice
from gpuemu_core.causes.steering import steered
from gpuemu_core.model.trace import Memory, Step, Work

_MOST_LANES, _MOST_DETOURS = 64, 8
_MOST_BRANCHES = 4096


def is_preset(store: Step) -> bool:
    """Whether it is the framework's, and fills a tensor with one number."""
    sources = () if store.work.grid else store.inputs(FIRST_LANE)
    return any(each.step.instruction.action == "constant" for each in sources)


def left_unwritten(
    memories: Memories, memory: Memory, offset: int, name: str, weight: float
) -> Iterator[Clue]:
    """`name` is that of the element at `offset`."""
    table = memories.accesses(memory)
    launches = [work for work in memories.trace.works if work.grid]
    stores = table.writes & np.isin(table.times // Work.SPAN, [work.number for work in launches])
    masked = np.flatnonzero(stores & ~table.active & (table.offsets == offset))[-_MOST_LANES:]
    pointing = [(step, lane) for step, lanes in memories.at(memory, masked) for lane in lanes]
    meant = [each for each in pointing if not overhangs(*each)]
    for step, lane in meant[-1:]:
        text = f"points at {name} in {wording.who(step)}, with its mask off"
        yield Clue(step.instruction.place, 0.9 * weight, text)
        yield from steered(memories, step, np.array([lane]), ("condition",), weight, "that store")
        weight *= 0.8
    if (made := np.flatnonzero(stores & table.active)).size:
        step, lanes = next(memories.at(memory, made[[np.argmin(np.abs(table.offsets[made] - offset))]]))
        text = f"comes no nearer to {name} than {wording.element(step, lanes[0])}"
        yield Clue(step.instruction.place, 0.65 * weight, text)
        yield from steered(memories, step, lanes, ("address", "condition"), 0.9 * weight, "the nearest store")
    for work in launches:
        detours = _closest(work.log.detours(memory)) if work.log else []
        for branch in detours[:_MOST_DETOURS]:
            yield from steered(memories, branch, FIRST_LANE, ("condition",), weight, "a store to that tensor")
        if detours or memory in work.writes or any(each.memory is memory for each in work.reads):
            text = f"launches {work.name} on the grid {work.grid}, and nothing stores {name}"
            yield Clue(work.place, (0.5 if detours or meant else 0.8) * weight, text)


def _closest(branches: Iterable[Step]) -> list[Step]:
    """Of each instruction's, the one that came nearest to going the other way."""

    def margin(branch: Step) -> float:
        tests = [each.step for each in branch.inputs(FIRST_LANE) if each.step.instruction.action == "compare"]
        sides = [
            each.step.values for test in tests for each in test.inputs(FIRST_LANE) if each.role == "value"
        ]
        numbers = [float(each[0]) for each in sides if each is not None]
        return abs(numbers[0] - numbers[1]) if len(numbers) > 1 else 0.0

    ordered = sorted(itertools.islice(branches, _MOST_BRANCHES), key=margin, reverse=True)
    return list({each.instruction: each for each in ordered}.values())


def unwritten_reads(memories: Memories, found: Slice) -> Iterator[Clue]:
    """The latest load in the chain of memory that nothing wrote, or that a kernel wrote only in part."""
    for node in found.nodes:
        step, access, lanes = node.step, node.step.access, node.unwritten
        if access is None or lanes is None or step.instruction.action == "store":
            continue
        if lanes.size and (access.memory in memories.trace.blank or access.is_shared):
            if step.work.grid:
                yield from astray(memories, step, lanes, 0.9, ", which nothing had written")
            name = wording.element(step, lanes[0])
            is_update = step.instruction.action == "atomic"
            if allocated := memories.trace.blank.get(access.memory):
                yield Clue(allocated, 1.1 if is_update else 0.5, f"allocates {name}, and does not fill it")
            if not is_update:
                yield from left_unwritten(memories, access.memory, int(access.offsets[lanes[0]]), name, 1.0)
            return
        for edge in node.edges if step.instruction.action == "load" else ():
            between = memories.trace.works[edge.step.work.number : step.work.number]
            if (
                edge.is_memory
                and is_preset(edge.step)
                and any(_stores_to(work, access.memory) for work in between)
            ):
                lane = node.lanes[edge.rows][0]
                name = f"{wording.element(step, lane)} that {wording.at(step.instruction.place)} reads"
                yield from left_unwritten(memories, access.memory, int(access.offsets[lane]), name, 0.85)
                return


def leftovers(memories: Memories, found: Slice) -> Iterator[Clue]:
    """Reads in the chain of what was there before the call, and is no argument of it."""
    trace = memories.trace
    own = {*trace.blank, *(tensor.memory for tensor in trace.tensors.values())}
    for node in found.having("value"):
        step, access, lanes = node.step, node.step.access, node.unwritten
        if access and lanes is not None and lanes.size and not (access.is_shared or access.memory in own):
            text = f"reads {wording.element(step, lanes[0])} as it was before this call, in memory that is no argument"
            yield Clue(step.instruction.place, 1.0, text)


def _stores_to(work: Work, memory: Memory) -> bool:
    return bool(work.grid) and memory in work.writes
