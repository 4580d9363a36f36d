"""Running one launch from its source and as compiled code, on a copy of its memory, and comparing the two."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import KernelFault, Undefined, Unsupported, dtypes
from gpuemu_core.sdk.kernels import DeviceRecord, Observation
from gpuemu_core.sdk.live import Emulation, agreement
from gpuemu_device.archs import Arch
from gpuemu_device.launches import Grid, LaunchResult
from gpuemu_device.sanitizer.selection import Selection
from gpuemu_ptx.engine.replicas import Replicas
from gpuemu_ptx.engine.services import discard
from gpuemu_triton.compiled.compiler import Compiled
from gpuemu_triton.compiled.copies import Copies
from gpuemu_triton.compiled.launch import launch_compiled
from gpuemu_triton.engine.launch import launch
from gpuemu_triton.ir.ordering import depends_on_order, unsettled_arguments
from gpuemu_triton.ir.program import Program

DIFFERS = "the compiled code differs from the source"
_PATIENCE = 15.0  # seconds
_BARRIER = "a program's warps keep in step only at a tl.debug_barrier(), and its loads may be pipelined"


class FewPrograms(Selection):
    """Of a large grid. If one may wait for another, they are the first; else also some in between, and the last."""

    def __init__(self, grid: Grid, count: int, *, in_order: bool) -> None:
        self.total, self.meets_unknown = math.prod(grid), False
        part = 0 if in_order else count // 3
        between = np.linspace(count, self.total - part, part, endpoint=False).astype(np.int64)
        self.order = np.unique([*range(count - 2 * part), *between, *range(self.total - part, self.total)])

    def begin(self) -> None:
        pass

    def excuse(self, seconds: float) -> None:
        pass

    def limit(self, started: int) -> int:
        return len(self.order)


@functools.lru_cache(maxsize=256)
def _silent(program: Program) -> Program:
    lines = [line for line in program.ttir.splitlines() if not line.lstrip().startswith('"tt.print"')]
    return replace(program, ttir="\n".join(lines)) if '"tt.print"' in program.ttir else program


@dataclass
class CrossCheck:
    program: Program
    source: Any
    grid: Grid
    copies: Copies
    arch: Arch
    timeout: float
    most_programs: int

    def __post_init__(self) -> None:
        self.program = _silent(self.program)
        self._is_ordered = depends_on_order(self.program)
        is_whole = self.copies.has_raw_addresses or math.prod(self.grid) <= self.most_programs
        self._few = (
            None if is_whole else FewPrograms(self.grid, self.most_programs, in_order=self._is_ordered)
        )

    def run_source(self) -> None:
        """This comes first. Raises what the TTIR engine finds."""
        self.copies.reset()
        self._floats = [view for view in self.copies.inputs.values() if dtypes.is_float(view.dtype)]
        self._inputs = [view.values().copy() for view in self._floats]
        with np.errstate(invalid="ignore"):
            meets_nans = not all((values < math.inf).all() for values in self._inputs)
        self._unsettled = unsettled_arguments(self.program, meets_nans=meets_nans)
        self._compared = self.copies.outputs_apart_from(self._unsettled)
        try:
            self._result = self._launch_source(exact=False)
        except KernelFault as fault:
            if not (self._few and self._is_ordered and fault.kind == "timeout"):
                raise
            self._few = None  # they wait for programs that were left out
            return self.run_source()
        self._expected = self._outputs()

    def run_compiled(self, compiled: Compiled) -> bool:
        """Raises KernelFault if it differs. False if this launch cannot tell."""
        copies, replicas = self.copies, Replicas(shows_late_values=not self._unsettled)
        if self._few and compiled.num_ctas > 1:
            self._few = None
            self.run_source()
        copies.reset()
        try:
            launch_compiled(
                compiled,
                self.source,
                self.grid,
                copies.arguments,
                arch=self.arch,
                timeout=min(self.timeout, _PATIENCE),
                resolve=copies.resolve,
                replicas=replicas,
                selection=self._few,
                may_write=copies.may_write,
                output=discard,
            )
            return self._agrees(self._outputs())
        except KernelFault as found:
            fault = found if found.kind in ("race", "timeout") else replicas.overtaken or found
            lines = {None, fault.details.get("line"), fault.details.get("other_line")}
            if fault.kind == "race" and lines & self._result.excused_lines:
                return False
            if self._is_left_to_source(fault, compiled.num_ctas):
                raise Unsupported(f"the PTX engine gave up on {fault}") from None
            hint = f"; {_BARRIER}" * (fault.kind == "race")
            raise KernelFault(
                fault.kind, f"{DIFFERS}: {fault}{hint}", {**fault.details, "engine": "ptx"}
            ) from None

    def _is_left_to_source(self, fault: KernelFault, blocks_in_a_program: int) -> bool:
        """The TTIR engine has passed the launch, and knows better which of these are harmless."""
        details = fault.details
        if fault.kind == "race":
            blocks = details["program"], details.get("other_program", details["program"])
            programs = {(x // blocks_in_a_program, y, z) for x, y, z in blocks}
            return len(programs) > 1 and not self._is_ordered
        if fault.kind == "timeout":
            return bool(self._few) or "deadlock" not in str(fault)
        return fault.kind == "uninitialised_read" or "wrapped" in details

    def _agrees(self, found: Sequence[np.ndarray]) -> bool:
        if not any(values.size for values in found):
            return True
        precision = self.program.precision
        emulation = Emulation(self._expected, self._rerun, precision.no_twin is not None, "the two")
        seen = Observation(found, device=DeviceRecord(narrowings=self.program.narrowings))
        try:
            verdict = agreement(list(self._compared), self._inputs, seen, emulation)
        except Undefined:
            return False
        if verdict.status == "fail":
            code = self.source.fn.fn.__code__
            details = {"kernel": self.program.name, "file": code.co_filename, "line": code.co_firstlineno}
            message = f"in {self.program.name}, {verdict.message}"
            raise KernelFault(verdict.kind or "mismatch", message, {**details, "argument": verdict.output})
        return verdict.ok

    def _rerun(self, exact: bool, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.copies.reset()
        for view, values in zip(self._floats, inputs, strict=False):
            view.values()[...] = dtypes.round_to(values, view.dtype)
            if exact:
                view.set_exact_values(values)
        try:
            self._launch_source(exact=exact)
        except KernelFault:  # Changed values can steer a kernel anywhere.
            raise Undefined("it cannot be run in float64 to tell a fault from rounding") from None
        return self._outputs(exact=exact)

    def _launch_source(self, *, exact: bool) -> LaunchResult:
        copies = self.copies
        return launch(
            self.program,
            self.grid,
            copies.arguments,
            exact=exact,
            timeout=self.timeout,
            resolve=copies.resolve,
            selection=self._few,
        )

    def _outputs(self, *, exact: bool = False) -> list[np.ndarray]:
        found = []
        for view in self._compared.values():
            view.buffer.inexact = False  # `agreement` is told whether float64 changes the kernel's meaning
            wide = view.exact_values() if exact and dtypes.is_float(view.dtype) else None
            found.append(view.values().copy() if wide is None else wide)
        return found
