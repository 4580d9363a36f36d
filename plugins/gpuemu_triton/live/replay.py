"""Running a captured launch again in the emulator, on private copies of its memory."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import KernelFault, Undefined, Unsupported, dtypes, missing_extra
from gpuemu_core.sdk.kernels import Observation, Unchecked, Verdict, adapter_for
from gpuemu_core.sdk.live import WORKER, Caveats, Emulation, example, judge, op_for
from gpuemu_device.buffers import Buffer, View
from gpuemu_device.sanitizer.selection import Selection
from gpuemu_triton.ir.ordering import depends_on_order
from gpuemu_triton.ir.program import Program
from gpuemu_triton.live.capture import Described, Launched, Path, Place
from gpuemu_triton.live.roles import Analysis

# Seconds for one run, which an exiting program may have to wait out, and for all the runs of one check.
_ONE_RUN, _ALL_RUNS = 10.0, 60.0
TOO_SLOW = "too slow to emulate"
_ORDERED = "its atomics let the order of programs change its results"


def judge_replay(
    launched: Launched, analysis: Analysis, seen: Observation, replayer: Replayer | None = None
) -> Verdict:
    """For a launch that has no reference, the emulator stands in for one."""
    replayer, program = replayer or Replayer(launched, analysis), analysis.program
    floats = [place for place in analysis.read if dtypes.is_float(place.dtype)]
    emulated, record = [], seen.device
    try:
        emulated = replayer.run()
    except KernelFault as fault:
        cut = [place.name for place in launched.places.values() if place.memory in launched.cut]
        argument = (
            str(fault.details.get("argument")).replace("[", "_").replace("]", "")
        )  # as a Place spells it
        if fault.kind == "out_of_bounds" and argument in cut:
            record = replace(
                record,
                unchecked=[f"it reaches into a part of a large allocation that was not copied: {fault}"],
            )
        else:
            record = replace(record, findings=[fault])

    def rerun(exact: bool, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return replayer.run(exact=exact, changed=dict(zip(floats, values, strict=False)))
        except KernelFault as fault:  # Changed values can steer a kernel anywhere.
            raise Undefined(
                "no fault was found, but it cannot be run in float64 to compare values"
            ) from fault

    inputs = {place.name: replayer.given(place) for place in floats}
    outputs = {place.name: values for place, values in zip(analysis.written, seen.outputs, strict=True)}
    caveats = Caveats(
        doubt=lambda: _ORDERED if depends_on_order(program) else None,
        emulation=Emulation(emulated, rerun, quantises=program.precision.no_twin is not None),
    )
    op = op_for(example(inputs, outputs), rerun, program.name)
    seen = replace(seen, device=replace(record, warnings=replayer.warnings))
    return judge(op, inputs, seen, adapter_for("numpy"), caveats=caveats)


def exact_replay(launched: Launched, analysis: Analysis, rounds_loop_sums: bool) -> Observation:
    """It has no outputs if float64 would change what the kernel means, or it would print a second time."""
    program = analysis.program
    if program.precision.no_twin is not None or _prints(program):
        return Observation()
    chosen = replace(analysis, program=program.with_rounded_loop_sums) if rounds_loop_sums else analysis
    try:
        return Observation(Replayer(launched, chosen).run(exact=True))
    except KernelFault as fault:
        return Observation(error=fault)


class Replayer:
    def __init__(self, launched: Launched, analysis: Analysis) -> None:
        if _prints(analysis.program):
            raise Unchecked("the kernel prints")
        self._launched, self._analysis = launched, analysis
        self._deadline = time.monotonic() + _ALL_RUNS
        self.warnings: tuple[str, ...] = ()  # of the first run
        self.selection: Selection | None = None  # of the programs that run
        self._runs = 0

    def run(
        self, *, exact: bool = False, changed: Mapping[Place, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """The written arguments; in float64 if `exact`. `changed` replaces the values of some arguments."""
        memories = self._memories({place.memory for place in (*self._analysis.written, *(changed or ()))})
        views = self._views(memories)
        for place, values in (changed or {}).items():
            for view, part in self._parts(place, views[place], values):
                view.values()[...] = dtypes.round_to(part, place.dtype)
                if exact:
                    view.set_exact_values(part)
        warnings = self._launch(views, exact=exact)
        self._runs += 1
        self.warnings = warnings if self._runs == 1 else self.warnings
        for view in views.values():
            view.buffer.inexact = False  # The caller knows whether float64 changes this kernel's meaning.
        return self._results(memories, views, exact=exact)

    def given(self, place: Place) -> np.ndarray:
        """An input, in the form in which `run` takes a change to it."""
        return place.over(self._launched.before)

    def _parts(self, place: Place, view: View, values: np.ndarray) -> Iterator[tuple[View, np.ndarray]]:
        """Where each part of an argument's values lies."""
        yield view, values

    def _memories(self, changing: set[int]) -> list[np.ndarray]:
        return [held.copy() if at in changing else held for at, held in enumerate(self._launched.before)]

    def _views(self, memories: Sequence[np.ndarray]) -> dict[Place, View]:
        sizes = [held.nbytes for held in self._launched.before]
        buffers = [Buffer(memory.ctypes.data, size) for memory, size in zip(memories, sizes, strict=True)]
        return {
            at: View(buffers[at.memory], at.dtype, at.offset, at.shape, at.strides)
            for at in self._launched.places.values()
        }

    def _launch(self, views: Mapping[Place, View], *, exact: bool) -> tuple[str, ...]:
        """Returns its warnings."""
        if importlib.util.find_spec("llvmlite") is None:
            raise missing_extra("llvmlite, which replaying a launch needs,", "triton")
        from gpuemu_triton.engine.launch import Descriptor, launch

        WORKER.stop_if_closed()
        if time.monotonic() > self._deadline:
            raise Unchecked(TOO_SLOW)
        launched, program = self._launched, self._analysis.program

        def argument(value: Any, path: Path) -> Any:
            if isinstance(value, tuple):
                return tuple(argument(each, (*path, at)) for at, each in enumerate(value))
            if isinstance(value, Described):
                return Descriptor(views[launched.places[path]], **vars(value))
            return views[launched.places[path]] if path in launched.places else value

        arguments = argument(tuple(launched.arguments.values()), ())
        try:
            return launch(
                program, launched.grid, arguments, exact=exact, timeout=_ONE_RUN, selection=self.selection
            ).warnings
        except Unsupported as error:
            raise Unchecked("the emulator cannot run the kernel") from error
        except KernelFault as fault:
            # It ended on the GPU, which is faster and has other devices to hear from.
            if fault.kind == "timeout":
                raise Unchecked(TOO_SLOW) from None
            raise

    def _results(
        self, memories: Sequence[np.ndarray], views: Mapping[Place, View], *, exact: bool
    ) -> list[np.ndarray]:
        return [
            exact_values(views[place]) if exact and dtypes.is_float(place.dtype) else place.over(memories)
            for place in self._analysis.written
        ]


def _prints(program: Program) -> bool:
    return any(op.name == "tt.print" for op in program.flow.ops)


def exact_values(view: View) -> np.ndarray:
    values = view.exact_values()
    assert values is not None
    return values
