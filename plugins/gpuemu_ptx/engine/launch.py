"""One launch of a kernel."""

from __future__ import annotations

import ctypes
import math
import operator
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_core.sdk.showing import running_time
from gpuemu_core.sdk.traces import Place, Work
from gpuemu_device.archs import Arch
from gpuemu_device.buffers import Buffer
from gpuemu_device.coverage.tally import Tally
from gpuemu_device.launches import Grid, LaunchResult
from gpuemu_device.sanitizer.selection import ALWAYS_RUN, Selection
from gpuemu_ptx.engine import layout, runtime
from gpuemu_ptx.engine.compiler import Program
from gpuemu_ptx.engine.excuses import excuse_dropped_load
from gpuemu_ptx.engine.findings import FINDINGS, describe_origin
from gpuemu_ptx.engine.frames import aligned
from gpuemu_ptx.engine.image import callee_of
from gpuemu_ptx.engine.layout import MAX_CLUSTER, WARP, Space, Status, Trait
from gpuemu_ptx.engine.modules import Kernel
from gpuemu_ptx.engine.regions import Regions
from gpuemu_ptx.engine.replicas import Replicas
from gpuemu_ptx.engine.scene import Scene
from gpuemu_ptx.engine.services import SERVICES
from gpuemu_ptx.engine.spans import Finder, Span, new_span
from gpuemu_ptx.engine.tracing.log import keeping_log
from gpuemu_ptx.engine.wraps import LARGE_BYTES
from gpuemu_ptx.syntax.model import Malformed, Symbol
from gpuemu_ptx.syntax.names import short_name, uses_unset_values_by_design

_ONE_AT_A_TIME = threading.Lock()  # the runtime has one machine
_SHARED_PADDING = 16  # between the shadows of two arrays; the runtime reads them a word at a time
_WORKSPACE_BYTES = 16
_UNDEFINED_USES = (Status.UNDEFINED_ADDRESS, Status.UNDEFINED_BRANCH)


@dataclass(frozen=True)
class Configuration:
    grid: Grid
    block: Grid
    shared_bytes: int = 0
    cooperative: bool = False
    cluster: Grid | None = None  # `grid` counts blocks, not clusters


def required_cluster(kernel: Kernel) -> Grid | None:
    x, y, z = (*kernel.function.directives.get("reqnctapercluster", (0,)), 1, 1)[:3]
    return (x, y, z) if x else None


def resident_blocks(kernel: Kernel, threads: int, shared_bytes: int, arch: Arch) -> int:
    """On one multiprocessor. Only ptxas knows the registers, so they are left to the caller."""
    shared = aligned(kernel.static_shared + shared_bytes, 128) + arch.reserved_shared_bytes
    return min(
        arch.blocks_per_multiprocessor,
        arch.threads_per_multiprocessor // aligned(max(1, threads), WARP),
        (arch.shared_kib_per_multiprocessor << 10) // max(1, shared),
    )


def launch(
    kernel: Kernel,
    configuration: Configuration,
    parameters: bytes,
    *,
    find: Finder,
    arch: Arch,
    timeout: float = 60.0,
    output: Callable[[bytes], None] | None = None,
    selection: Selection | None = None,
    replicas: Replicas | None = None,
    tally: Tally | None = None,
    work: Work | None = None,
) -> LaunchResult:
    """Raises KernelFault for a defect, and Unsupported, before running, for code that cannot be emulated.

    `work` is given a log of the launch's steps.
    """
    block = new_span(kernel.parameter_bytes, read_only=True, name="(the parameters)")
    assert block.memory is not None
    block.memory[:] = memoryview(parameters.ljust(kernel.parameter_bytes, b"\0")[: kernel.parameter_bytes])
    workspace = [new_span(_WORKSPACE_BYTES, name="(the grid's barrier)")] if configuration.cooperative else []
    try:
        program = kernel.program(marks=bool(tally), traces=bool(work))
    except Malformed as error:
        raise Unsupported(f"the PTX of {kernel.name} cannot be read: {error}") from None
    regions = Regions(find, [block, *workspace, *kernel.linked.spans])
    spans = (regions.find(value) for value, _ in _pointers(program, block))
    if any(span and span.buffer.nbytes >= LARGE_BYTES for span in spans):
        program = kernel.program(follows_wraps=True, marks=bool(tally), traces=bool(work))
    sites, arrays = program.table.copy(), _shared_arrays(kernel, configuration.shared_bytes)
    words = _words(kernel, program, configuration, arch)
    words.sites, words.site_count, words.parameters = sites.ctypes.data, len(sites), block.buffer.address
    words.arrays, words.array_count, words.shared_bytes = (
        arrays.ctypes.data,
        len(arrays) - 1,
        int(arrays[-1]["offset"]),
    )
    words.workspace = workspace[0].buffer.address if workspace else 0
    words.has_replicas = replicas is not None
    selection = None if words.cluster_size > 1 else selection  # a sample would split clusters
    if selection:
        words.order, words.blocks = selection.order.ctypes.data, len(selection.order)
    scene = Scene(
        kernel.image,
        program.sites,
        configuration.grid,
        configuration.block,
        kernel.parameters,
        regions,
        words,
        output or _print,
        selection,
    )
    marking = program.coverage.marking(tally) if program.coverage else nullcontext(0)
    logging = keeping_log(work, scene, _pointers(program, block), program.notes) if work else nullcontext(0)
    with _ONE_AT_A_TIME, marking as words.marks, logging as words.log:
        runtime.library().gpuemu_start(ctypes.addressof(words))
        began = time.monotonic()
        try:
            regions.bind(_pointers(program, block), program.narrowest_stores)
            words.roots = regions.roots.ctypes.data
            if selection:
                selection.begin()
            is_whole = _run(scene, timeout, replicas)
            if replicas:
                replicas.raise_if_behind(*(each.record.taint_origin for each in regions.reached))
            kernel.seconds_run += time.monotonic() - began
            if is_whole:
                return _result(scene, program, sites)
            share = _forget_unstored(scene)
            return replace(_result(scene, program, sites), share=share)
        finally:
            _note_origins(scene)
            regions.settle()
            runtime.library().gpuemu_finish()


def _print(text: bytes) -> None:
    sys.stdout.write(text.decode(errors="replace"))


def _pointers(program: Program, block: Span) -> list[tuple[int, int | None]]:
    """The value of each root, and its offset if it is a parameter."""
    assert block.memory is not None
    found: list[tuple[int, int | None]] = []
    for pointer in program.pointers:
        if isinstance(pointer, int):
            found.append((int.from_bytes(block.memory[pointer : pointer + 8].tobytes(), "little"), pointer))
        else:
            span = block if pointer == "parameters" else pointer
            found.append((span.buffer.address if isinstance(span, Span) else 0, None))
    return found


def _shared_arrays(kernel: Kernel, dynamic_bytes: int) -> np.ndarray:
    """By slot. One more, at the end, has the size of the shadows as its offset."""
    rows, offset = [(0, 0, 0)], 0
    for slot in kernel.image.slots:
        size = dynamic_bytes if slot.is_dynamic else slot.variable.size
        rows.append((slot.start, size, offset))
        offset += aligned(size, _SHARED_PADDING) + _SHARED_PADDING
    return np.array([*rows, (0, 0, offset)], np.dtype(layout.SharedArray))


def _words(kernel: Kernel, program: Program, configuration: Configuration, arch: Arch) -> Any:
    words, image = layout.Launch(), kernel.image
    words.entry, words.stack_bytes, words.variables = (
        program.entry,
        program.stack_bytes,
        program.variables.ctypes.data,
    )
    words.reaches, words.reach_words = program.reaches.ctypes.data, program.reaches.shape[1]
    words.grid_x, words.grid_y, words.grid_z = configuration.grid
    words.blocks = math.prod(configuration.grid)
    words.block_x, words.block_y, words.block_z = configuration.block
    resident = resident_blocks(kernel, math.prod(configuration.block), configuration.shared_bytes, arch)
    words.multiprocessors, words.capacity = arch.multiprocessors, arch.multiprocessors * max(1, resident)
    words.cooperative, words.dynamic_bytes = configuration.cooperative, configuration.shared_bytes
    words.shared_limit, words.shared_shift = image.shared_limit, image.shared_granule.bit_length() - 1
    words.never_waits = program.never_waits
    words.trusts_shared = uses_unset_values_by_design(kernel.function.name)
    words.lists_readers = image.orders_some_threads
    words.region = layout.NO_REGION
    if image.uses_clusters:
        cluster = required_cluster(kernel) or configuration.cluster or (1, 1, 1)
        if math.prod(cluster) > MAX_CLUSTER or any(map(operator.mod, configuration.grid, cluster)):
            raise ValueError(f"the grid {configuration.grid} cannot be made of clusters of {cluster}")
        words.cluster_x, words.cluster_y, words.cluster_z = cluster
        words.cluster_size, words.rank_shift = math.prod(cluster), image.rank_shift
        words.is_explicit_cluster = words.cluster_size > 1 or required_cluster(kernel) is not None
    return words


def _run(scene: Scene, timeout: float, replicas: Replicas | None) -> bool:
    """Whether every block of the grid ran to its end."""
    words, resume, deadline = scene.words, runtime.library().gpuemu_resume, running_time() + timeout
    while (status := Status(resume())) is not Status.DONE:
        if status is Status.NEEDS_REGION:
            scene.regions.add(words.address)
        elif status is Status.NEEDS_STATES:
            scene.regions.give_states(words.region)
        elif status is Status.HOST_CALL:
            callee = callee_of(scene.culprit.site.instruction)
            assert isinstance(callee, Symbol)
            words.result = SERVICES[callee.name](scene, words.argument_0, words.argument_1) % 2**64
        elif status is Status.RACE_WITH_READ:
            if not excuse_dropped_load(scene):
                raise FINDINGS[Status.RACE](scene)
        elif status is Status.RACING_REPLICA and replicas:
            replicas.meet(scene)
        elif status is Status.OUT_OF_MEMORY:
            raise MemoryError("the emulator cannot reserve memory for the launch's threads and checks")
        elif status in _UNDEFINED_USES and _has_left_the_sample(scene):
            return False
        elif status is not Status.TICK:
            if replicas and status in _UNDEFINED_USES:
                replicas.raise_if_behind(words.origin)
            raise FINDINGS[status](scene)
        if running_time() > deadline:
            raise scene.fault("timeout", f"still running after {timeout:g} s")
        if scene.selection:
            words.blocks = scene.selection.limit(words.started)
    return bool(words.started == math.prod(scene.grid))


def _has_left_the_sample(scene: Scene) -> bool:
    """A block that cannot go on for want of known values ends the launch, and those before it still count."""
    return bool(scene.selection and scene.selection.meets_unknown and scene.words.block >= ALWAYS_RUN)


def _forget_unstored(scene: Scene) -> float:
    """Gives the share of the blocks that ran."""
    is_orderly = scene.words.started >= scene.words.blocks
    if scene.regions.may_store_anywhere:
        name = short_name(scene.image.kernel.name)
        raise Unsupported(
            f"{name} stores through pointers of unknown origin, so all of its blocks have to run"
        )
    signals = (site for site in scene.sites if Trait.STRONG in site.traits)
    # After a block that could not go on, those under way have not stored all that they would.
    finished = scene.words.started if is_orderly else min(scene.words.started, scene.words.block)
    scene.regions.forget_unstored(
        share := max(finished, 1) / math.prod(scene.grid),
        atomics=any(site.space in (Space.GLOBAL, Space.GENERIC) for site in signals),
    )
    return share


def _note_origins(scene: Scene) -> None:
    """Whoever meets a tainted element later reports where its undefined value was read."""
    for each in (each for each in scene.regions.reached if each.record.taint_site):
        record, buffer = each.record, each.span.buffer
        source = scene.regions.holding(record.taint_origin % (1 << layout.ORIGIN_SHIFT))
        storer = scene.actor(record.taint_site - 1, record.taint_block, record.taint_thread)
        own = scene.details(storer) | describe_origin(scene, record.taint_origin)[1]
        buffer.origin = buffer.origin or (source and source.span.buffer.origin) or own


def _result(scene: Scene, program: Program, sites: np.ndarray) -> LaunchResult:
    regions, precision = scene.regions, program.precision
    read, written, reloaded = (
        tuple(each.span.buffer for each in regions.having(word))
        for word in ("was_read", "stored_bytes", "read_back")
    )
    records = {ctypes.addressof(each.record): each.span.buffer for each in regions.having("stored_bytes")}
    rounded = []
    for site, region in zip(
        program.sites if precision.rounded_stores else (), sites["region"].tolist(), strict=False
    ):
        if region and (step := precision.rounded_stores.get(site.instruction)):
            # A site remembers only the last allocation that it reached.
            rounded += [
                (buffer, step)
                for address, buffer in records.items()
                if address == region or site.roots.bit_count() != 1
            ]
    narrowings = (*precision.narrowings, *(step for buffer, step in rounded if buffer in reloaded))
    return LaunchResult(
        (),
        read,
        written,
        tuple(rounded),
        tuple(dict.fromkeys(narrowings)),
        replayable=False,
        store_lines=_store_lines(regions, program, sites),
    )


def _store_lines(regions: Regions, program: Program, sites: np.ndarray) -> tuple[tuple[Buffer, Place], ...]:
    reached = sites["base"].tolist()
    lines = dict.fromkeys((reached[number], place) for number, place in program.stores)
    written = [(each.span.buffer, each.record.index % 64) for each in regions.having("stored_bytes")]
    return tuple(
        dict.fromkeys((buffer, place) for bits, place in lines for buffer, bit in written if bits >> bit & 1)
    )
