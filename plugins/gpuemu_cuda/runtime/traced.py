"""The runtime's copies and memsets in a trace, so that what they write is not put down to an earlier kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from gpuemu_core.sdk.traces import (
    Access,
    Action,
    Input,
    Instruction,
    Place,
    PlainLog,
    Step,
    Work,
)
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.calls import Call
from gpuemu_device.buffers import View

_ROOM_FOR_A_BYTE = 128  # that the log takes, by the time it has been looked up


def trace_copy(call: Call, written: View, read: View | None) -> None:
    """Both are views of bytes. `read` is None for the host's own memory."""
    _begin(call, written, "load" if read else "unseen", read)


def trace_fill(call: Call, written: View) -> None:
    _begin(call, written, "constant", None)


def _begin(call: Call, written: View, origin: Action, read: View | None) -> None:
    if (trace := call.visit.session.trace) is None:
        return
    place = Place(*sites.place_of(call.frames) or ("", 0))
    work = trace.begin(call.name, place, (), [read.traced("")] if read else [])
    work.writes, work.only_copies = {written.buffer: [place]}, read is not None
    if math.prod(written.shape) * _ROOM_FOR_A_BYTE < trace.room:
        source = _Step(work, 0, origin, read or written)
        work.log = PlainLog([source, _Step(work, 1, "store", written, source)])


class _Step(Step):
    """It has a lane for each byte, and no values, since only the caller knows what they mean."""

    program = ()

    def __init__(
        self, work: Work, count: int, action: Action, view: View, source: _Step | None = None
    ) -> None:
        self.instruction = Instruction(work.place, action, work.name)
        self.work, self.time, self.shape, self.source = work, work.time(count), view.shape, source
        if action in ("load", "store"):
            offsets = view.traced("").offsets()
            self.access = Access(view.buffer, offsets, np.ones(len(offsets), bool), 1)

    def inputs(self, lanes: np.ndarray) -> Iterable[Input]:
        return [Input(self.source, "value", lanes[:, None])] if self.source else []
