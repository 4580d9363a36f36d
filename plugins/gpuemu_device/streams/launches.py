"""From what an engine says of a launch to the accesses that its stream makes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuemu_device.buffers import Buffer, View
from gpuemu_device.streams.footprints import Footprint, Touch, Trace, footprint_of, stretch
from gpuemu_device.streams.races import Access

# An engine adds the memory of its own that outlasts a launch, and says whether the host can reach it too.
ENGINE_MEMORY: weakref.WeakKeyDictionary[Buffer, bool] = weakref.WeakKeyDictionary()


class Touched(NamedTuple):
    buffer: Buffer
    touch: Touch
    footprint: Footprint
    label: str = "memory"


def own_access(touched: Touched) -> Access:
    """To memory that is no tensor's."""
    buffer = touched.buffer
    return Access(buffer, *touched[1:], buffer.address if ENGINE_MEMORY.get(buffer) else None)


def launch_touches(
    read: Sequence[Buffer], written: Sequence[Buffer], trace: Trace, arguments: Sequence[tuple[str, View]]
) -> Iterator[Touched]:
    """What was not traced counts as all of each argument, or else of the allocation."""
    traced = trace.footprints()
    for buffer in dict.fromkeys((*written, *read, *traced)):
        named = [(name, footprint_of(view)) for name, view in arguments if view.buffer is buffer]
        if buffer in traced:
            label = " or ".join(name for name, _ in named) or "memory"
            yield from (Touched(buffer, touch, footprint, label) for touch, footprint in traced[buffer])
            continue
        touch = Touch.WRITE if buffer in written else Touch.READ
        for label, footprint in named or [("memory", stretch(0, buffer.nbytes))]:
            yield Touched(buffer, touch, footprint, label)
