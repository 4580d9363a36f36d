"""Runs a grid's programs, one after another, and sets aside those that wait for others."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections import deque
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_core.sdk.showing import running_time
from gpuemu_device.buffers import lazy_zeros
from gpuemu_device.sanitizer.layout import Frame, Machine, Note, Region, Segment, Status
from gpuemu_device.sanitizer.races import MAX_SEGMENTS
from gpuemu_triton.engine.findings import Call, Scene
from gpuemu_triton.engine.lowering.assembler import ALIGNMENT, Instruction
from gpuemu_triton.engine.native import steps
from gpuemu_triton.ir.addresses import has_sink

FUEL = 20_000_000  # elements' worth of work between looks at the clock: some milliseconds
MAX_RESIDENT = 132 * 32  # what an H100 holds: 32 blocks on each of its SMs
MAX_RESIDENT_BYTES = 512 << 20
_CLASHES = (Status.RACE_WITH_WRITE, Status.RACE_BETWEEN_LANES)
_RETRIED = (Status.NEEDS_TRACKING, Status.RACE_WITH_READ, *_CLASHES)
_SET_ASIDE = (Status.WAITING, Status.GIVING_WAY)
_SPARE_SEGMENTS = 1 << 23


@cache
def _native_run() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(steps.run.address())


@dataclass
class _Resident:
    """A frame, which takes the grid's next program whenever it finishes one."""

    frame: np.ndarray
    address: int
    position: int = 0
    state: tuple[int, int] | None = (
        None  # the count of writes, and a checksum of the frame, when it last waited
    )


class Scheduler:
    def __init__(self, scene: Scene, template: np.ndarray, timeout: float) -> None:
        self.scene, self.template, self.timeout = scene, template, timeout
        self.asm, self.deadline = scene.code.asm, running_time() + timeout
        self.residents: deque[_Resident] = deque()
        programs = len(scene.selection.order) if scene.selection else math.prod(scene.grid)
        limit = min(programs + 2 + _SPARE_SEGMENTS * scene.code.synchronises, MAX_SEGMENTS)
        kept = limit if scene.code.synchronises else 1
        self.segments = lazy_zeros(kept * len(Segment), np.int64, sparse=True)
        self.machine = machine = np.zeros(len(Machine), np.int64)
        machine[Machine.PROGRAMS] = programs
        machine[Machine.ORDER] = scene.selection.order.ctypes.data if scene.selection else 0
        if scene.rehearsed is not None:
            machine[Machine.NEXT], machine[Machine.PROGRAMS] = scene.rehearsed, scene.rehearsed + 1
            machine[Machine.TRACKING] = machine[Machine.REHEARSING] = 1
        machine[Machine.GRID_X : Machine.GRID_Z + 1] = scene.grid
        machine[Machine.SEGMENTS], machine[Machine.SEGMENT_LIMIT] = self.segments.ctypes.data, limit
        machine[Machine.SEGMENT_BYTES] = 8 * len(Segment) * scene.code.synchronises
        machine[Machine.NOTES], machine[Machine.FUEL] = scene.notes.ctypes.data, FUEL

    @property
    def started(self) -> int:
        return int(self.machine[Machine.NEXT])

    def run(self) -> None:
        self._admit()
        stuck = 0
        while self.residents:
            resident = self.residents[0]
            started = self.machine[Machine.NEXT] + (resident.position == 0)
            waiting = self._advance(resident)
            if waiting is None:
                self.residents.popleft()
                stuck = 0
                continue
            if self.machine[Machine.STATUS] == Status.GIVING_WAY:
                self.residents.rotate(-1)
                self._admit()
                continue
            state = (int(self.machine[Machine.CHANGES]), zlib.crc32(resident.frame[8 * len(Frame) :].data))
            stuck, resident.state = stuck + 1 if state == resident.state else 0, state
            self.residents.rotate(-1)
            # More frames are needed only once no program finishes, and none is merely being overtaken.
            if self.machine[Machine.NEXT] > started or self.residents[0].state is None or self._admit():
                stuck = 0
            if stuck >= len(self.residents):
                text = "deadlock: every resident program waits in a loop, and none can change anything"
                raise waiting.fault("timeout", text)
        if self.machine[Machine.SEGMENT_COUNT] + 1 >= self.machine[Machine.SEGMENT_LIMIT]:
            name = self.scene.code.program.name
            self.scene.excused.add(None)
            self.scene.doubts.append(
                f"{name} ran too many programs or atomics for all to be checked for races"
            )

    def _admit(self) -> bool:
        size = self.asm.frame_size
        full = len(self.residents) >= min(MAX_RESIDENT, max(2, MAX_RESIDENT_BYTES // size))
        if full or self.machine[Machine.NEXT] == self.machine[Machine.PROGRAMS]:
            return False
        memory = np.zeros(size + ALIGNMENT, np.uint8)
        address = memory.ctypes.data
        frame = memory[-address % ALIGNMENT :][:size]
        frame[: len(self.template)] = self.template
        self.residents.appendleft(_Resident(frame, address + -address % ALIGNMENT))
        return True

    def _advance(self, resident: _Resident) -> Call | None:
        """Run until the grid is used up (None) or the program waits."""
        regions, machine = self.scene.regions, self.machine
        while True:
            # An atomic cannot be restarted half way, so tracking starts before one can ask for it.
            if not regions.tracking and regions.atomics_may_meet_undefined():
                self._start_tracking()
            code = self.asm.code(regions.tracking)
            machine[Machine.REGIONS] = regions.table.ctypes.data
            machine[Machine.REGION_COUNT] = len(regions.entries) + 1
            status = Status(
                _native_run()(code.address_of(resident.position), resident.address, machine.ctypes.data)
            )
            if status is Status.DONE:
                return None
            step = code.instructions[code.index_at(int(machine[Machine.PC]))]
            program = int(resident.frame[:8].view(np.int64)[Frame.PROGRAM])
            call = Call(self.scene, step.op, program, resident.frame)
            resident.position = step.position + (status not in _RETRIED)
            self._serve(status, step, call)
            if status in _SET_ASIDE:
                return call

    def _serve(self, status: Status, step: Instruction, call: Call) -> None:
        if status is Status.NEEDS_TRACKING:
            self._start_tracking()
        elif status is Status.OUT_OF_FUEL:
            self.machine[Machine.FUEL] = FUEL
        elif status is Status.CALL and step.handler:
            step.handler(call)
            if self.scene.false_hints and not self.scene.regions.tracking:
                self._start_tracking()
        elif status not in _SET_ASIDE:
            pointer, rival = int(self.machine[Machine.DETAIL]), int(self.machine[Machine.RIVAL])
            readers = {
                (Status.RACE_WITH_WRITE, "tt.load"): call.program,
                (Status.RACE_WITH_READ, "tt.store"): rival,
            }
            reader = readers.get((status, call.op.name))
            if reader is None or not self._excuse(call, reader, pointer):
                fault = call.access_fault(status, pointer, rival)
                if status not in _CLASHES or not self._defer(call, fault, pointer):
                    raise fault
        if running_time() > self.deadline:
            raise self._too_slow(call)
        if self.scene.selection and self.scene.rehearsed is None:
            self.machine[Machine.PROGRAMS] = self.scene.selection.limit(self.started)

    def _excuse(self, call: Call, reader: int, pointer: int) -> bool:
        """A racing read is harmless if the value is thrown away: rerun its program with the value tainted."""
        scene, entry = self.scene, self.scene.regions.entry_of(pointer)
        if entry is None or scene.code.synchronises or None in scene.code.uses:
            return False
        regions = scene.regions.rehearsal(pointer, call.op.operands[0].type.pointee.itemsize)
        notes = np.zeros_like(scene.notes)
        rehearsal = replace(scene, regions=regions, notes=notes, rehearsed=reader, log=None)
        try:
            Scheduler(rehearsal, self.template, self.deadline - running_time()).run()
        except KernelFault:
            return False
        if regions.field(Region.TAINTS) or not notes[:, Note.UNDEFINED].any():
            return False
        scene.regions.forget_readers(entry.view.buffer)
        scene.excused.add(None)
        scene.doubts.append(
            f"{scene.code.program.name} loads elements of {entry.name} that another program writes, and "
            f"discards them; its other loads from {entry.name} were not checked for races"
        )
        return True

    def _defer(self, call: Call, fault: KernelFault, pointer: int) -> bool:
        """Stores that race for a spare slot are harmless unless somebody uses what it ends up with."""
        scene, entry = self.scene, self.scene.regions.entry_of(pointer)
        if entry is None or call.op.name != "tt.store" or not has_sink(scene.code.program.flow, call.op):
            return False
        scene.excused.add(None)
        call.warn(f"stores different values to one place in {entry.name}, which is then undefined")
        return scene.regions.tolerate_clashes(entry.view.buffer, {**fault.details, "race": str(fault)})

    def _too_slow(self, call: Call) -> KernelFault:
        started, total = self.machine[Machine.NEXT], self.machine[Machine.PROGRAMS]
        return call.fault(
            "timeout", f"still running after {self.timeout:g} s ({started} of {total} programs started)"
        )

    def _start_tracking(self) -> None:
        self.scene.regions.start_tracking()
        self.machine[Machine.TRACKING] = 1
        for resident in self.residents:
            resident.frame[self.asm.taint_start :] = 0
        before = running_time()
        self.asm.code(tracking=True)
        compiling = running_time() - before  # is not the kernel's time
        self.deadline += compiling
        if self.scene.selection:
            self.scene.selection.excuse(compiling)
