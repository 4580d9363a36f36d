"""The accesses behind what the sanitizer found, and others that went astray."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import FIRST_LANE, Slice
from gpuemu_core.causes.source import if_around
from gpuemu_core.causes.steering import steered
from gpuemu_core.model.trace import Step

VERBS = {"load": "loads", "store": "stores", "atomic": "updates"}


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
    """The other party to a race."""
    if "other_program" not in details:
        return None
    if step.access is None:  # Two threads wait at different barriers.
        other = {key: details.get(f"other_{key}") for key in ("program", "thread", "line")}
        return culprit(memories, {**details, **other}) if None not in other.values() else None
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
        text + "; it has no mask" * (not is_masked and bool(step.shape)),
    )
    yield from steered(memories, step, lanes, ("address", "condition"), weight, f"that {action}")
    if step.thread is not None and (test := if_around(step.instruction.place)):
        yield Clue(test, 0.75 * weight, f"is the `if` around that {action}, and lets it through")
    access, tensor = step.access, step.access and step.access.tensor
    is_later_program = step.thread is None and any(step.program)
    if (
        access
        and tensor
        and is_later_program
        and not tensor.indices_of(access.offsets[access.active])[1].any()
    ):
        text = f"launches the grid {step.work.grid}, whose {wording.who(step)} points at no element of {tensor.name}"
        yield Clue(step.work.place, 0.65 * weight, text)


def overhangs(step: Step, lane: int) -> bool:
    """Whether a masked lane is past the end of a row. It then points into the next, which is not what is meant."""
    access = step.access
    if access is None or access.tensor is None or not access.active.any():
        return False
    numbers = np.arange(len(access.active)).reshape(step.shape)
    own = [int(each) for each in np.unravel_index(lane, step.shape)]
    for axis, at in enumerate(own):
        line: list[int | slice] = [*own[:axis], slice(at), *own[axis + 1 :]]
        before = numbers[tuple(line)]
        if (active := before[access.active[before]]).size:
            last, this = access.tensor.indices_of(access.offsets[[active[-1], lane]])[0]
            return bool((this < last).any())
    return True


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
