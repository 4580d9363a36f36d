"""Running a captured launch again in the emulator, on private copies of its memory."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import KernelFault, Unsupported
from gpuemu_core.live.worker import WORKER
from gpuemu_core.plugin.live import Unchecked
from gpuemu_device.buffers import Buffer, View
from gpuemu_triton.engine.launch import Descriptor, launch
from gpuemu_triton.live.capture import Described, Launched, Path, Place
from gpuemu_triton.live.roles import Analysis

# Seconds for one run, which an exiting program may have to wait out, and for all the runs of one check.
_ONE_RUN, _ALL_RUNS = 10.0, 60.0
_TOO_SLOW = "too slow to emulate"


class Replayer:
    def __init__(self, launched: Launched, analysis: Analysis) -> None:
        if any(op.name == "tt.print" for op in analysis.program.flow.ops):
            raise Unchecked("the kernel prints")
        self._launched, self._analysis = launched, analysis
        self._deadline = time.monotonic() + _ALL_RUNS
        self.warnings: tuple[str, ...] = ()  # of the first run
        self._runs = 0

    def run(
        self, *, exact: bool = False, changed: Mapping[Place, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """The written arguments; in float64 if `exact`. `changed` replaces the values of some arguments."""
        WORKER.stop_if_closed()
        if time.monotonic() > self._deadline:
            raise Unchecked(_TOO_SLOW)
        launched, analysis = self._launched, self._analysis
        touched = {place.memory for place in (*analysis.written, *(changed or ()))}
        memories = [held.copy() if at in touched else held for at, held in enumerate(launched.before)]
        buffers = [Buffer(memory.ctypes.data, memory.nbytes) for memory in memories]
        views = {
            at: View(buffers[at.memory], at.dtype, at.offset, at.shape, at.strides)
            for at in launched.places.values()
        }
        for place, values in (changed or {}).items():
            place.over(memories)[...] = dtypes.round_to(values, place.dtype)
            if exact:
                views[place].set_exact_values(values)

        def argument(value: Any, path: Path) -> Any:
            if isinstance(value, tuple):
                return tuple(argument(each, (*path, at)) for at, each in enumerate(value))
            if isinstance(value, Described):
                return Descriptor(views[launched.places[path]], **vars(value))
            return views[launched.places[path]] if path in launched.places else value

        arguments = argument(tuple(launched.arguments.values()), ())
        try:
            result = launch(analysis.program, launched.grid, arguments, exact=exact, timeout=_ONE_RUN)
        except Unsupported as error:
            raise Unchecked("the emulator cannot run the kernel") from error
        except KernelFault as fault:
            if (
                fault.kind == "timeout"
            ):  # It ended on the GPU, which is faster and has other devices to hear from.
                raise Unchecked(_TOO_SLOW) from None
            raise
        self._runs += 1
        self.warnings = result.warnings if self._runs == 1 else self.warnings
        for buffer in buffers:
            buffer.inexact = False  # The caller knows whether float64 changes this kernel's meaning.
        held = [(place, place.over(memories)) for place in analysis.written]
        return [
            _exact(views[place]) if exact and dtypes.is_float(place.dtype) else got for place, got in held
        ]


def _exact(view: View) -> np.ndarray:
    values = view.exact_values()
    assert values is not None
    return values
