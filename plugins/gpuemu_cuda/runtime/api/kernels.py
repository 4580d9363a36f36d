"""Launching kernels, and their attributes and occupancy."""

from __future__ import annotations

import ctypes
import functools
import math
import re
import struct
import threading
from collections import defaultdict

from gpuemu_cuda.libraries import refusal
from gpuemu_cuda.runtime import occupancy, sites
from gpuemu_cuda.runtime.api import clusters, coverage
from gpuemu_cuda.runtime.api.registration import Function, function_at
from gpuemu_cuda.runtime.api.streams import stream_of
from gpuemu_cuda.runtime.calls import Call, Failure, put_int, put_word
from gpuemu_cuda.runtime.declarations import enumeration, fill
from gpuemu_cuda.runtime.exports import Dim3, Int, exports
from gpuemu_cuda.runtime.jobs import Job, submit
from gpuemu_device.archs import Arch
from gpuemu_device.buffers import Buffer
from gpuemu_device.launches import MAX_GRID, Grid, LaunchResult
from gpuemu_device.sanitizer.selection import select
from gpuemu_ptx.engine.launch import Configuration, launch, required_cluster, resident_blocks
from gpuemu_ptx.engine.layout import WARP
from gpuemu_ptx.engine.spans import Span
from gpuemu_ptx.syntax.names import short_name

MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
_DIM3 = struct.Struct("<3I")
_CONFIGURATION = struct.Struct("<3I3IQQQI")  # cudaLaunchConfig_t
_ATTRIBUTE = struct.Struct("<I4x3I52x")  # cudaLaunchAttribute
_COOPERATIVE, _CLUSTER = 2, 4
_CLUSTER_FIELDS = ("requiredClusterWidth", "requiredClusterHeight", "requiredClusterDepth")

# By thread, what stands between <<< and >>>, and where. A kernel's argument may itself launch one.
_pushed: dict[int, list[tuple[Configuration, int, sites.Frames]]] = defaultdict(list)


def _registers(function: Function, arch: Arch) -> int:
    return occupancy.registers_of(function.module.images[0], function.symbol, arch)


def _dynamic_limit(function: Function) -> int:
    default = max(0, occupancy.DEFAULT_SHARED - function.kernel.static_shared)
    return default if function.dynamic_shared is None else function.dynamic_shared


def _resident(function: Function, threads: int, shared: int, arch: Arch) -> int:
    if threads > MAX_THREADS or shared > _dynamic_limit(function):
        return 0
    by_registers = occupancy.warps_that_fit(_registers(function, arch)) // -(-threads // WARP)
    return min(by_registers, resident_blocks(function.kernel, threads, shared, arch))


def _check(function: Function, wanted: Configuration, arch: Arch) -> None:
    kernel, threads = function.kernel, math.prod(wanted.block)
    if (
        kernel.static_shared > occupancy.DEFAULT_SHARED
        or function.module.constant_bytes > occupancy.CONSTANT_BYTES
    ):
        _registers(function, arch)  # a build for a GPU would have failed, and ptxas says why
    for name, sizes, limits in (("grid", wanted.grid, MAX_GRID), ("block", wanted.block, MAX_BLOCK)):
        if not all(0 < size <= limit for size, limit in zip(sizes, limits, strict=True)):
            raise Failure("cudaErrorInvalidValue", f"its {name} {sizes} is outside (1, 1, 1) to {limits}")
    if threads > min(kernel.max_threads, MAX_THREADS):
        reason = f"its block {wanted.block} has {threads} threads, and the limit is {kernel.max_threads}"
        raise Failure("cudaErrorInvalidValue", reason)
    if kernel.required_block not in (None, wanted.block):
        raise Failure(
            "cudaErrorInvalidValue", f"its block must be {kernel.required_block}, not {wanted.block}"
        )
    if wanted.shared_bytes > (limit := _dynamic_limit(function)):
        reason = f"it asks for {wanted.shared_bytes} bytes of dynamic shared memory, and the limit is {limit}"
        if wanted.shared_bytes + kernel.static_shared <= arch.shared_kib_per_block << 10:
            reason += " until cudaFuncSetAttribute raises it"
        raise Failure("cudaErrorInvalidValue", reason)
    clusters.cluster_of(function, wanted, arch)
    # ptxas keeps to __launch_bounds__.
    if threads > occupancy.ALWAYS_FITS and kernel.max_threads >= MAX_THREADS:
        registers = _registers(function, arch)
        if threads > (room := occupancy.warps_that_fit(registers) * WARP):
            reason = f"at {registers} registers each, {room} threads fit a block, not {threads}"
            raise Failure("cudaErrorLaunchOutOfResources", reason)
    if wanted.cooperative:
        room = _resident(function, threads, wanted.shared_bytes, arch) * arch.multiprocessors
        if math.prod(wanted.grid) > room:
            reason = f"{room} of its blocks fit the device at once, not {math.prod(wanted.grid)}"
            raise Failure("cudaErrorCooperativeLaunchTooLarge", reason)


def _launch(call: Call, address: int, wanted: Configuration, arguments: int, stream: int) -> None:
    try:
        work = job(call, address, wanted, arguments)
    except Failure:
        call.timeline.spoil_capture(stream_of(call, stream))
        raise
    submit(call, stream_of(call, stream), work)


def job(call: Call, address: int, wanted: Configuration, arguments: int) -> Job:
    visit, function = call.visit, function_at(address)
    # Only a launch by <<< >>> has no status of its own that the code may have looked at.
    chevrons = call.visit.chevrons.pop(threading.get_native_id(), None)
    call.frames = chevrons or call.frames
    kernel = function.kernel
    visit.flush()
    try:
        with visit.session.attempting(kernel.name, launches=False):
            _check(function, wanted, visit.arch)
    except Failure as failure:
        failure.kernel, failure.defect = kernel.name, "crash" if chevrons else failure.defect
        raise
    parameters = bytearray(kernel.parameter_bytes)
    pointers = (ctypes.c_uint64 * len(kernel.parameters)).from_address(arguments)
    for pointer, (offset, size) in zip(pointers, kernel.parameters, strict=True):
        parameters[offset : offset + size] = ctypes.string_at(pointer, size)
    words = struct.unpack_from(f"<{len(parameters) // 8}Q", parameters)
    return Job("Kernel", functools.partial(_run, function, wanted, bytes(parameters)), words, kernel.name)


def _run(function: Function, wanted: Configuration, parameters: bytes, work: Call) -> None:
    visit, kernel, reached = work.visit, function.kernel, set[Buffer]()

    def find(address: int) -> Span | None:
        block = work.block_at(address)
        reached.update([block.buffer] if block else ())
        return block.span if block and address - block.buffer.address < block.buffer.nbytes else None

    def execute(grid: Grid) -> LaunchResult:
        timeout, output = visit.session.request.timeout, visit.printed.extend
        if tally := visit.session.tally:
            coverage.add_launch(tally, function)
            kernel.add_clues(tally, grid, wanted.block, parameters)
        return launch(
            kernel,
            wanted,
            parameters,
            find=find,
            arch=visit.arch,
            timeout=timeout,
            output=output,
            selection=select(visit.session, grid, short_name(kernel.name)),
            tally=tally,
            work=visit.session.work,
        )

    work.run(wanted.grid, execute)
    visit.unread.update(function.module.variables[name] for name in function.module.managed)
    if any(map(work.launcher.host_sees, reached)) and _may_signal_host(function.module.images[0].text):
        work.timeline.clocks.tell_host(work.stream)


@functools.cache
def _may_signal_host(ptx: str) -> bool:
    """The host may then poll a flag in place of a wait."""
    return bool(re.search(r"\.sys\b|\bst\.volatile\.(?!shared)", ptx))


@exports("__cudaPushCallConfiguration", after_fault="works")
def push(call: Call, grid: Dim3, block: Dim3, shared: int, stream: int) -> None:
    _pushed[threading.get_native_id()].append((Configuration(grid, block, shared), stream, call.frames))


@exports("__cudaPopCallConfiguration", after_fault="works")
def pop(call: Call, grid_out: int, block_out: int, shared_out: int, stream_out: int) -> None:
    thread = threading.get_native_id()
    if not _pushed[thread]:
        raise Failure("cudaErrorMissingConfiguration", "a kernel was called without <<< >>>", "crash")
    wanted, stream, call.visit.chevrons[thread] = _pushed[thread].pop()
    ctypes.memmove(grid_out, _DIM3.pack(*wanted.grid), _DIM3.size)
    ctypes.memmove(block_out, _DIM3.pack(*wanted.block), _DIM3.size)
    put_word(shared_out, wanted.shared_bytes)
    put_word(stream_out, stream)


@exports("__cudaLaunchKernel", "cudaLaunchKernel", "cudaLaunchCooperativeKernel", after_fault="skipped")
def launch_kernel(
    call: Call, address: int, grid: Dim3, block: Dim3, arguments: int, shared: int, stream: int
) -> None:
    if call.name == "__cudaLaunchKernel":
        call.visit.chevrons.setdefault(threading.get_native_id(), call.frames)
    _launch(call, address, Configuration(grid, block, shared, "Cooperative" in call.name), arguments, stream)


def _extended(configuration: int) -> tuple[Configuration, int]:
    """With its stream. Other attributes are hints, or order work that here is done in order anyway."""
    fields = _CONFIGURATION.unpack(ctypes.string_at(configuration, _CONFIGURATION.size))
    shared, stream, attributes, count = fields[6:]
    listed = ctypes.string_at(attributes, count * _ATTRIBUTE.size) if count else b""
    given = {kind: value for kind, *value in _ATTRIBUTE.iter_unpack(listed)}
    x, y, z = given.get(_CLUSTER, (0, 0, 0))
    cooperative = bool(given.get(_COOPERATIVE, [0])[0])
    return Configuration(
        fields[:3], fields[3:6], shared, cooperative, (x, y, z) if x or y or z else None
    ), stream


@exports("cudaLaunchKernelExC", after_fault="skipped")
def launch_extended(call: Call, configuration: int, address: int, arguments: int) -> None:
    wanted, stream = _extended(configuration)
    _launch(call, address, wanted, arguments, stream)


@exports("cudaFuncGetAttributes")
def attributes(call: Call, out: int, address: int) -> None:
    function, arch = function_at(address), call.visit.arch
    kernel, registers = function.kernel, _registers(function, arch)
    target = re.search(r"\.target\s+sm_(\d+)", function.module.images[0].text)
    values = {
        "sharedSizeBytes": kernel.static_shared,
        "localSizeBytes": kernel.local_bytes,
        "maxThreadsPerBlock": min(kernel.max_threads, occupancy.warps_that_fit(registers) * WARP),
        "numRegs": registers,
        "ptxVersion": int(target[1]) if target else arch.capability,
        "binaryVersion": arch.capability,
        "maxDynamicSharedSizeBytes": _dynamic_limit(function),
        "preferredShmemCarveout": function.carveout,
        "clusterDimMustBeSet": "explicitcluster" in kernel.function.directives,
        **dict(zip(_CLUSTER_FIELDS, required_cluster(kernel) or (0, 0, 0), strict=True)),
        "nonPortableClusterSizeAllowed": function.allows_large_clusters,
    }
    fill(out, "cudaFuncAttributes", values)


@exports("cudaFuncSetAttribute")
def set_attribute(call: Call, address: int, attribute: Int, value: Int) -> None:
    function = function_at(address)
    name = enumeration("cudaFuncAttribute").get(attribute, "")
    if name == "cudaFuncAttributeMaxDynamicSharedMemorySize":
        limit = (call.visit.arch.shared_kib_per_block << 10) - function.kernel.static_shared
        if not 0 <= value <= limit:
            reason = f"{function.kernel.name} can have {limit} bytes of dynamic shared memory, not {value}"
            raise Failure("cudaErrorInvalidValue", reason)
        function.dynamic_shared = value
    elif name == "cudaFuncAttributePreferredSharedMemoryCarveout" and -1 <= value <= 100:
        function.carveout = value
    elif name == "cudaFuncAttributeNonPortableClusterSizeAllowed":
        function.allows_large_clusters = bool(value)
    elif "RequiredCluster" in name or "ClusterDim" in name:
        raise refusal(f"cudaFuncSetAttribute of {name}", call.where)
    elif name != "cudaFuncAttributeClusterSchedulingPolicyPreference":
        raise Failure("cudaErrorInvalidValue")


@exports(
    "cudaOccupancyMaxActiveBlocksPerMultiprocessor", "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags"
)
def active_blocks(call: Call, out: int, address: int, threads: Int, shared: int) -> None:
    if threads <= 0:
        raise Failure("cudaErrorInvalidValue")
    put_int(out, _resident(function_at(address), threads, shared, call.visit.arch))


@exports("cudaOccupancyMaxPotentialClusterSize")
def largest_cluster(call: Call, out: int, address: int) -> None:
    put_int(out, clusters.largest(function_at(address), call.visit.arch))


@exports("cudaOccupancyMaxActiveClusters")
def active_clusters(call: Call, out: int, address: int, configuration: int) -> None:
    """A GPU fits somewhat fewer, since a cluster cannot span its groups of multiprocessors."""
    function, arch, (wanted, _) = function_at(address), call.visit.arch, _extended(configuration)
    blocks = (
        _resident(function, max(1, math.prod(wanted.block)), wanted.shared_bytes, arch) * arch.multiprocessors
    )
    put_int(out, blocks // math.prod(clusters.cluster_of(function, wanted, arch)))
