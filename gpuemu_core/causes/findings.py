"""The steps behind what the sanitizer found: a stray access, a race, memory that nobody wrote."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import FIRST_LANE, Slice
from gpuemu_core.causes.steering import steered
from gpuemu_core.model.trace import Memory, Step

VERBS = {"load": "loads", "store": "stores", "atomic": "updates"}
_MOST_DETOURS = 8


def culprit(memories: Memories, details: Mapping[str, Any]) -> tuple[Step, np.ndarray] | None:
    """The access or the branch that a finding names, and its lane."""
    if "program" not in details:
        return None
    thread = tuple(details["thread"]) if "thread" in details else None
    for work in reversed(memories.trace.works):
        if work.log is None or work.name != details.get("kernel"):
            continue
        steps = work.log.last_steps(tuple(details["program"]), thread)
        for step in (each for each in steps if each.instruction.place.line == details.get("line")):
            access = step.access
            if access is None or access.tensor is None or "offset" not in details or not step.shape:
                return step, np.flatnonzero(access.active) if access and step.shape else FIRST_LANE
            offset = access.tensor.start + details["offset"] * access.size
            if (lanes := np.flatnonzero(access.active & (access.offsets == offset))).size:
                return step, lanes
    return None


def rival(
    memories: Memories, step: Step, lanes: np.ndarray, details: Mapping[str, Any]
) -> tuple[Step, np.ndarray] | None:
    """The other access of a race."""
    if step.access is None or "other_program" not in details:
        return None
    table, offset = memories.accesses(step.access.memory), step.access.offsets[lanes[0]]
    meets = (table.offsets < offset + step.access.size) & (offset < table.offsets + table.sizes)
    conflicts = table.writes | (step.instruction.action != "load")
    rows = np.flatnonzero(meets & conflicts & table.active & (table.times >= step.work.time(0)))
    named = details["other_program"], details.get("other_thread"), details.get("other_line")
    for other, own in reversed(list(memories.at(step.access.memory, rows))):
        line = other.instruction.place.line if "other_line" in details else None
        if other is not step and (list(other.program), other.thread and list(other.thread), line) == named:
            return other, own
    return None


def astray(memories: Memories, step: Step, lanes: np.ndarray, weight: float, what: str) -> Iterator[Clue]:
    """Of an access that should not have been made, or not there. `what` says why not."""
    action = step.instruction.action
    masks = [each.step for each in step.inputs(lanes) if each.role == "condition"]
    is_masked = step.thread is not None or any(each.instruction.action != "branch" for each in masks)
    text = f"{VERBS.get(action, 'uses')} {wording.element(step, lanes[0])}{what}"
    yield Clue(
        step.instruction.place,
        weight * (0.9 if is_masked else 1.1),
        text + "; it has no mask" * (not is_masked),
    )
    yield from steered(memories, step, lanes, ("address", "condition"), weight, f"that {action}")


def strays(memories: Memories, found: Slice) -> Iterator[Clue]:
    """Loads between a tensor's elements, which are inside its allocation and so no finding by themselves."""
    seen = set()
    for node in found.having("value"):
        step, access = node.step, node.step.access
        if step.instruction.action != "load" or not (access and access.tensor and step.work.grid):
            continue
        given = [each for each in memories.trace.tensors.values() if each.memory is access.memory]
        if given and step.instruction not in seen:
            lanes = node.lanes[access.active[node.lanes]]
            is_element = np.any([each.indices_of(access.offsets[lanes])[1] for each in given], axis=0)
            if not is_element.all():
                seen.add(step.instruction)
                yield from astray(
                    memories, step, lanes[~is_element], 1.0, f", which is no element of {given[0].name}"
                )


def left_unwritten(
    memories: Memories, memory: Memory, offset: int, name: str, weight: float
) -> Iterator[Clue]:
    """Why no kernel stored to this place, whose name is `name`."""
    table = memories.accesses(memory)
    launches = [work for work in memories.trace.works if work.grid and work.log]
    by_kernel = (
        np.isin(table.times // launches[0].SPAN, [work.number for work in launches]) if launches else False
    )
    stores = table.writes & by_kernel
    masked = np.flatnonzero(stores & ~table.active & (table.offsets == offset))
    if masked.size:
        # A tile that hangs over the end of a row points into the next, so the earliest lane is the one that is meant.
        step, lanes = next(memories.at(memory, masked[np.argsort(table.lanes[masked], kind="stable")[:1]]))
        yield Clue(
            step.instruction.place,
            0.9 * weight,
            f"points at {name} in {wording.who(step)}, with its mask off",
        )
        yield from steered(memories, step, lanes, ("condition",), weight, "that store")
        weight *= 0.8
    if (made := np.flatnonzero(stores & table.active)).size:
        step, lanes = next(memories.at(memory, made[[np.argmin(np.abs(table.offsets[made] - offset))]]))
        text = f"comes no nearer to {name} than {wording.element(step, lanes[0])}"
        yield Clue(step.instruction.place, 0.65 * weight, text)
        yield from steered(memories, step, lanes, ("address", "condition"), 0.9 * weight, "the nearest store")
    for work in launches:
        assert work.log is not None
        detours = {each.instruction: each for each in work.log.detours(memory)}
        for branch in list(detours.values())[:_MOST_DETOURS]:
            yield from steered(memories, branch, FIRST_LANE, ("condition",), weight, "a store to that tensor")
        if detours or memory in work.writes or any(each.memory is memory for each in work.reads):
            yield Clue(
                work.place,
                0.5 * weight,
                f"launches {work.name} on the grid {work.grid}, and nothing stores {name}",
            )


def unwritten_reads(memories: Memories, found: Slice) -> Iterator[Clue]:
    """The latest load in the chain of memory that the call allocated and never wrote."""
    for node in found.nodes:
        step, access, lanes = node.step, node.step.access, node.unwritten
        if access is None or lanes is None or not lanes.size:
            continue
        if access.memory in memories.trace.blank or access.is_shared:
            name = wording.element(step, lanes[0])
            if step.work.grid:
                yield from astray(memories, step, lanes, 0.9, ", which nothing had written")
            yield from left_unwritten(memories, access.memory, int(access.offsets[lanes[0]]), name, 1.0)
            return
