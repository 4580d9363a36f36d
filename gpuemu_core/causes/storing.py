"""The store that left an element in a result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuemu_core.causes.memory import AT_THE_END, Memories
from gpuemu_core.model.trace import Memory, Place, Step, Tensor, Trace


def storing_lines(trace: Trace, memory: Memory, before: int | None = None) -> list[Place]:
    """Every line that may have, going by the lines alone. A copy stands for what it copies."""
    lines: list[Place] = []
    for work in trace.works[:before]:
        if memory in work.writes:
            copied = work.reads if work.only_copies or not work.place.file else ()
            sources = [line for each in copied for line in storing_lines(trace, each.memory, work.number)]
            lines += sources or work.writes[memory] or [work.place]
    return [line for line in dict.fromkeys(lines) if line.file]


def last_store(memories: Memories, tensor: Tensor, index: Sequence[int]) -> tuple[Step, np.ndarray] | None:
    """With its lane. None if no step of the call wrote the element."""
    offsets = np.array([tensor.offset_of(index)])
    found = memories.writers(tensor.memory, offsets, tensor.itemsize, AT_THE_END)
    return (found[-1].step, found[-1].lanes[:1]) if found else None


def before_copies(memories: Memories, store: Step, lane: np.ndarray) -> tuple[Step, np.ndarray]:
    """The store whose value this one merely copies or casts, and so on."""
    while store.work.only_copies and (load := copied_load(store, lane)) is not None:
        step, lanes = load
        assert step.access is not None
        found = memories.writers(step.access.memory, step.access.offsets[lanes], step.access.size, step.time)
        if not found:
            break
        store, lane = found[-1].step, found[-1].lanes[:1]
    return store, lane


def copied_load(store: Step, lanes: np.ndarray) -> tuple[Step, np.ndarray] | None:
    """In work that only copies: the load behind these lanes of its store, and its lane for each."""
    step = store
    while step.instruction.action != "load":
        if (source := next((each for each in step.inputs(lanes) if each.role == "value"), None)) is None:
            return None
        step, lanes = source.step, source.lanes[:, 0]
    return (step, lanes) if step.access else None
