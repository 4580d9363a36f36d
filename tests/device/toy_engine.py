"""A second engine, for kernels that are Python functions of a thread's number. It has no Triton in it."""

import contextlib
import ctypes
import inspect

import numpy as np

import gpuemu
from gpuemu_core.plugin.device import Engine
from gpuemu_device.engines import Launcher
from gpuemu_device.launches import LaunchResult
from gpuemu_device.recording import emulating
from gpuemu_device.sanitizer import checks, findings
from gpuemu_device.sanitizer.layout import ADDRESS_MASK, Frame, Machine, Note, Region, Status
from gpuemu_device.sanitizer.regions import Entry, Regions, Use

attached = []


@contextlib.contextmanager
def attach(session):
    attached.append(session)
    try:
        yield
    finally:
        attached.remove(session)


@gpuemu.hookimpl
def gpuemu_engines(device):
    return [Engine("toy", attach)] if device == "emulated" else []


def native(routine, *words):
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))(routine.address())(*words)


class Pointer:
    """To float32. Every access goes through the device's own checks."""

    def __init__(self, name, entry, regions, frame, machine):
        self.name, self.entry, self.start = name, entry, regions.start_of(entry)
        self.frame, self.machine = frame, machine

    def __getitem__(self, index):
        element, pointer = self.checked(index, "loads")
        native(checks.read_taint, self.frame.ctypes.data, self.machine.ctypes.data, pointer, 4, 0)
        return element.value

    def __setitem__(self, index, value):
        element, pointer = self.checked(index, "stores")
        element.value = value
        native(checks.write_taint, self.machine.ctypes.data, pointer, 4, 0)

    def checked(self, index, verb):
        pointer, state = self.start + 4 * index, (self.frame.ctypes.data, self.machine.ctypes.data)
        if native(checks.check_bounds, *state, pointer, 4, verb == "stores", 0):
            caller = inspect.stack(0)[2]
            details = {"kernel": self.name, "file": caller.filename, "line": caller.lineno}
            details |= {
                "program": [int(self.frame[Frame.PROGRAM]), 0, 0],
                "argument": self.entry.name,
                "offset": index,
            }
            status = Status(self.machine[Machine.STATUS])
            raise findings.access_fault(status, verb, pointer, self.entry, details, (0, 0, 0))
        return ctypes.c_float.from_address(pointer & ADDRESS_MASK), pointer


def launch(kernel, threads, **tensors):
    session = emulating()
    assert session in attached
    launcher = Launcher(session, kernel.__name__)
    entries = [
        Entry(name, launcher.view(name, each), slot) for slot, (name, each) in enumerate(tensors.items())
    ]

    def execute(grid):
        uses = {entry.slot: Use(loads=True, stores=True, smallest=4) for entry in entries}
        regions = Regions(entries, uses, grid[0], launcher.resolve, exact=False)
        regions.start_tracking()
        frame, machine, notes = (np.zeros(len(record), np.int64) for record in (Frame, Machine, Note))
        machine[[Machine.REGIONS, Machine.REGION_COUNT]] = regions.table.ctypes.data, len(entries) + 1
        machine[[Machine.NOTES, Machine.TRACKING]] = notes.ctypes.data, 1
        pointers = {entry.name: Pointer(kernel.__name__, entry, regions, frame, machine) for entry in entries}
        for thread in range(grid[0]):
            frame[Frame.PROGRAM] = thread
            kernel(thread, **pointers)
        read, written = (
            tuple(entry.view.buffer for entry, _ in regions.field(name))
            for name in (Region.READ, Region.WRITTEN)
        )
        return LaunchResult(read=read, written=written)

    launcher.run((threads,), {}, execute)
