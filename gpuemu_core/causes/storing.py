"""The store that left an element in a result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gpuemu_core.causes.memory import AT_THE_END, Memories
from gpuemu_core.model.trace import NONE, Memory, Place, Step, Tensor, Trace


def storing_lines(trace: Trace, memory: Memory, before: int | None = None) -> list[Place]:
    """Every line that may have, going by the lines alone. A copy stands for what it copies.

    A place with no file stands for a writer whose line is not known.
    """
    lines: list[Place] = []
    for work in trace.works[:before]:
        if memory in work.writes:
            is_passive = work.only_copies or not (work.grid or work.place.file)
            copied = work.reads if is_passive else ()
            sources = [line for each in copied for line in storing_lines(trace, each.memory, work.number)]
            lines += sources or work.writes[memory] or [work.place]
    return list(dict.fromkeys(lines))


def last_store(memories: Memories, tensor: Tensor, index: Sequence[int]) -> tuple[Step, np.ndarray] | None:
    """With its lane. None if no step of the call wrote the element."""
    offsets = np.array([tensor.offset_of(index)])
    found = memories.writers(tensor.memory, offsets, tensor.itemsize, AT_THE_END)
    return (found[-1].step, found[-1].lanes[:1]) if found else None


def before_copies(memories: Memories, store: Step, lane: np.ndarray) -> tuple[Step, np.ndarray]:
    """The store whose value this one merely copies or casts, and so on."""
    for load, _, lanes in copied_loads(store, lane):
        assert load.access is not None
        found = memories.writers(load.access.memory, load.access.offsets[lanes], load.access.size, load.time)
        if found:
            return before_copies(memories, found[-1].step, found[-1].lanes[:1])
    return store, lane


def copied_loads(step: Step, lanes: np.ndarray) -> Iterator[tuple[Step, np.ndarray, np.ndarray]]:
    """In work that only copies: each load behind these lanes, for which of them by position, and its own lanes."""
    if step.instruction.action == "load":
        yield from [(step, np.arange(len(lanes)), lanes)] * (step.access is not None)
    elif step.work.only_copies:
        for source in (each for each in step.inputs(lanes) if each.role == "value"):
            if (rows := np.flatnonzero(source.lanes[:, 0] != NONE)).size:
                for load, inner, own in copied_loads(source.step, source.lanes[rows, 0]):
                    yield load, rows[inner], own
