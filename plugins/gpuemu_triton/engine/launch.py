"""One launch of a program on a grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_core.sdk.traces import Work
from gpuemu_device.buffers import View
from gpuemu_device.coverage.tally import Tally
from gpuemu_device.launches import Grid, LaunchResult, checked_grid
from gpuemu_device.sanitizer.layout import Frame, Note, Region
from gpuemu_device.sanitizer.regions import Entry, Regions, Resolver
from gpuemu_device.sanitizer.selection import ALWAYS_RUN, Selection
from gpuemu_triton.engine.findings import Scene
from gpuemu_triton.engine.lowering.executable import Executable, executable
from gpuemu_triton.engine.scheduler import Scheduler
from gpuemu_triton.engine.trace.log import TileLog
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.program import Program


@dataclass(frozen=True)
class Descriptor:
    """A host-side `TensorDescriptor` argument."""

    base: View
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


def launch(
    program: Program,
    grid: Sequence[int],
    arguments: Sequence[Any],
    *,
    exact: bool = False,
    timeout: float = 60.0,
    resolve: Resolver | None = None,
    selection: Selection | None = None,
    tally: Tally | None = None,
    work: Work | None = None,
) -> LaunchResult:
    """Run a kernel. `arguments` are all of its arguments in order, with Views in place of tensors.

    Raises KernelFault for a defect and Unsupported for code that cannot be emulated.
    """
    sizes = checked_grid(grid)
    if 0 in sizes:
        return LaunchResult()
    code, values = executable(program, exact, work is not None), list(slot_values(program, arguments))
    names = program.slot_names
    entries = [
        Entry(names[slot], value, slot) for slot, value in enumerate(values) if isinstance(value, View)
    ]
    regions = Regions(entries, code.uses, ALWAYS_RUN if selection else math.prod(sizes), resolve, exact=exact)
    scene = Scene(code, sizes, regions, np.zeros((len(code.sites), len(Note)), np.int64), selection=selection)
    if work:
        work.log = log = TileLog(work, program, regions)
        scene = replace(scene, log=log)
    template = _first_frame(code, sizes, values, regions)
    if tally:
        code.marks.array(template)[...] = tally.marks(code.chart).ctypes.data
    code.asm.code(tracking=False)  # compiling is not the kernel's time
    scheduler = Scheduler(scene, template, timeout)
    if selection:
        selection.begin()
    try:
        scheduler.run()
    finally:
        regions.settle()
        regions.taint_clashes()
        for entry, taint in regions.field(Region.TAINTS):
            entry.view.buffer.origin = entry.view.buffer.origin or scene.origin(taint)
    regions.report_footprints(sampled=selection is not None)
    if scheduler.started == math.prod(sizes):
        return _result(scene)
    if None in code.uses and code.uses[None].writes:
        raise Unsupported(f"{program.name} stores through raw addresses, so all of its programs have to run")
    regions.forget_unstored(share := scheduler.started / math.prod(sizes))
    return replace(_result(scene), share=share)


def slot_values(program: Program, arguments: Sequence[Any]) -> Iterator[Any]:
    for parameter in program.parameters:
        value: Any = arguments
        for index in parameter.path:
            value = value[index]
        if parameter.slots > 1:  # a descriptor, which on a real GPU is Triton's own
            layout = (*value.shape, *value.strides)
            flags = (value.padding == "nan", getattr(value, "round_f32_to_tf32", False))
            yield from (value.base, *layout, *flags[: parameter.slots - 1 - 2 * len(layout)], *layout)
        else:
            yield value


def _first_frame(code: Executable, grid: Grid, values: Sequence[Any], regions: Regions) -> np.ndarray:
    frame = np.frombuffer(bytearray(code.asm.template), np.uint8)
    words = frame.view(np.uint64)
    words[Frame.SIZE_X : Frame.SIZE_Z + 1] = grid
    parameters = code.program.flow.entry.body().arguments
    for slot, (parameter, tile, value) in enumerate(zip(parameters, code.arguments, values, strict=True)):
        type = parameter.type
        if type.is_float:
            with np.errstate(over="ignore"):
                tile.array(frame)[...] = np.array(float(value)).astype(storage_dtype(type))
        elif type.is_pointer:
            pointer = (
                regions.pointers[slot]
                if isinstance(value, View)
                else regions.tag(value or 0, storage_dtype(type.pointee))
            )
            words[tile.address // 8] = pointer
        else:
            words[tile.address // 8] = int(value) % (1 << type.bits)
    return frame


def _result(scene: Scene) -> LaunchResult:
    regions, program = scene.regions, scene.code.program
    buffers = [entry.view.buffer for entry in regions.entries]
    flags = regions.table[1:, Region.READ : Region.READ_BACK + 1].T.tolist()
    read, written, reloaded = [tuple(dict.fromkeys(itertools.compress(buffers, each))) for each in flags]
    rounded = tuple(
        (entry.view.buffer, store.narrowing)
        for store in program.precision.rounded_stores
        for entry, _ in regions.field(Region.WRITTEN)
        if entry.slot in program.flow.roots[store.op]
    )
    if scene.code.exact and (program.precision.no_twin or any(buffer.inexact for buffer in read)):
        for buffer in written:
            buffer.inexact = True
    narrowings = (*program.precision.narrowings, *(step for buffer, step in rounded if buffer in reloaded))
    return LaunchResult(
        scene.warnings(),
        read,
        written,
        rounded,
        tuple(dict.fromkeys(narrowings)),
        scene.code.exact,
        excused_lines=scene.excused_lines(),
        store_lines=tuple(
            (entry.view.buffer, place)
            for entry, _ in regions.field(Region.WRITTEN)
            for place in program.store_lines.get(entry.slot, ())
        ),
    )
