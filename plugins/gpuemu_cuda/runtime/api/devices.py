"""The one device: its properties, attributes, limits and settings."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from gpuemu_cuda.runtime import occupancy
from gpuemu_cuda.runtime.api.allocation import PITCH, RESET
from gpuemu_cuda.runtime.api.kernels import MAX_BLOCK, MAX_THREADS
from gpuemu_cuda.runtime.calls import HEAP, Call, Failure, put_int, put_word
from gpuemu_cuda.runtime.declarations import enumeration, fill
from gpuemu_cuda.runtime.exports import Int, exports
from gpuemu_cuda.toolchain import toolkit
from gpuemu_device.archs import Arch
from gpuemu_device.launches import MAX_GRID
from gpuemu_ptx.engine.layout import WARP

# By cudaLimit: the stack, printf's buffer, the device's heap, and four that only tune.
_limits = {0: 1024, 1: 8650752, 2: 8 << 20, 3: 2, 4: 2048, 5: 64, 6: 0}
_settings = {"DeviceFlags": 0, "CacheConfig": 0, "SharedMemConfig": 1}


@functools.cache
def _facts(arch: Arch) -> list[tuple[str, str, Any]]:
    """A field of cudaDeviceProp, its cudaDevAttr, and the value. What is not emulated is left at zero.

    Clocks and the bus are an H100's on every arch, for code that divides by them.
    """
    major, minor = arch.version
    return [
        ("name", "", arch.card.encode()),
        ("totalGlobalMem", "", arch.memory_gib << 30),
        ("major", "ComputeCapabilityMajor", major),
        ("minor", "ComputeCapabilityMinor", minor),
        ("multiProcessorCount", "MultiProcessorCount", arch.multiprocessors),
        ("warpSize", "WarpSize", WARP),
        ("l2CacheSize", "L2CacheSize", arch.l2_mib << 20),
        ("persistingL2CacheMaxSize", "MaxPersistingL2CacheSize", (arch.l2_mib << 17) * 5 * (major >= 8)),
        ("accessPolicyMaxWindowSize", "MaxAccessPolicyWindowSize", (128 << 20) * (major >= 8)),
        ("sharedMemPerBlock", "MaxSharedMemoryPerBlock", occupancy.DEFAULT_SHARED),
        ("sharedMemPerBlockOptin", "MaxSharedMemoryPerBlockOptin", arch.shared_kib_per_block << 10),
        (
            "sharedMemPerMultiprocessor",
            "MaxSharedMemoryPerMultiprocessor",
            arch.shared_kib_per_multiprocessor << 10,
        ),
        ("reservedSharedMemPerBlock", "ReservedSharedMemoryPerBlock", arch.reserved_shared_bytes),
        ("regsPerBlock", "MaxRegistersPerBlock", occupancy.REGISTERS),
        ("regsPerMultiprocessor", "MaxRegistersPerMultiprocessor", occupancy.REGISTERS),
        ("maxThreadsPerBlock", "MaxThreadsPerBlock", MAX_THREADS),
        ("maxThreadsPerMultiProcessor", "MaxThreadsPerMultiProcessor", arch.threads_per_multiprocessor),
        ("maxBlocksPerMultiProcessor", "MaxBlocksPerMultiprocessor", arch.blocks_per_multiprocessor),
        ("maxThreadsDim", "", MAX_BLOCK),
        ("maxGridSize", "", MAX_GRID),
        *(("", f"MaxBlockDim{axis}", size) for axis, size in zip("XYZ", MAX_BLOCK, strict=True)),
        *(("", f"MaxGridDim{axis}", size) for axis, size in zip("XYZ", MAX_GRID, strict=True)),
        ("totalConstMem", "TotalConstantMemory", occupancy.CONSTANT_BYTES),
        ("memPitch", "MaxPitch", 2**31 - 1),
        ("textureAlignment", "TextureAlignment", PITCH),
        ("texturePitchAlignment", "TexturePitchAlignment", 32),
        ("clockRate", "ClockRate", 1_980_000),
        ("memoryClockRate", "MemoryClockRate", 2_619_000),
        ("memoryBusWidth", "GlobalMemoryBusWidth", 5120),
        ("singleToDoublePrecisionPerfRatio", "SingleToDoublePrecisionPerfRatio", 2),
        ("asyncEngineCount", "AsyncEngineCount", 3),
        ("deviceNumaId", "NumaId", -1),
        ("clusterLaunch", "ClusterLaunch", int(arch.capability >= 90)),
        ("deviceOverlap", "GpuOverlap", 1),
        *(
            (name[0].lower() + name[1:], name, 1)
            for name in (
                "CanMapHostMemory",
                "CanUseHostPointerForRegisteredMem",
                "ComputePreemptionSupported",
                "ConcurrentKernels",
                "ConcurrentManagedAccess",
                "CooperativeLaunch",
                "GlobalL1CacheSupported",
                "HostRegisterSupported",
                "LocalL1CacheSupported",
                "ManagedMemory",
                "MemoryPoolsSupported",
                "StreamPrioritiesSupported",
                "UnifiedAddressing",
            )
        ),
    ]


@exports("cudaSetDevice", "cudaInitDevice")
def require_device(call: Call, device: Int) -> None:
    if device != 0:
        raise Failure("cudaErrorInvalidDevice")


@exports("cudaGetDeviceCount", after_fault="works")
def count(call: Call, out: int) -> None:
    put_int(out, 1)


@exports("cudaGetDevice", "cudaChooseDevice", after_fault="works")
def current(call: Call, out: int) -> None:
    put_int(out, 0)


@exports("cudaGetDeviceProperties", after_fault="works")
def properties(call: Call, out: int, device: Int) -> None:
    require_device(call, device)
    put_int(out, 0)
    fill(out, "cudaDeviceProp", {field: value for field, _, value in _facts(call.visit.arch)})


@exports("cudaDeviceGetAttribute", after_fault="works")
def attribute(call: Call, out: int, number: Int, device: Int) -> None:
    require_device(call, device)
    names = enumeration("cudaDeviceAttr")
    if not 0 < number < max(names):
        raise Failure("cudaErrorInvalidValue")
    values = {f"cudaDevAttr{name}": value for _, name, value in _facts(call.visit.arch)}
    put_int(out, values.get(names.get(number, ""), 0))


@exports("cudaDeviceGetPCIBusId")
def bus_id(call: Call, out: int, length: Int, device: Int) -> None:
    """The domain, bus and device that the properties give."""
    require_device(call, device)
    if not out or length <= 0:
        raise Failure("cudaErrorInvalidValue")
    text = b"0000:00:00.0"[: length - 1] + b"\0"
    ctypes.memmove(out, text, len(text))


@exports("cudaDeviceCanAccessPeer")
def can_access_peer(call: Call, out: int, device: Int, peer: Int) -> None:
    require_device(call, device or peer)
    put_int(out, 0)


@exports("cudaDeviceEnablePeerAccess", "cudaDeviceDisablePeerAccess")
def peer_access(call: Call) -> None:
    raise Failure("cudaErrorInvalidDevice")


@exports("cudaRuntimeGetVersion", "cudaDriverGetVersion", after_fault="works")
def version(call: Call, out: int) -> None:
    major, minor, *_ = toolkit().nvcc_version.split(".")
    put_int(out, 1000 * int(major) + 10 * int(minor))


@exports("cudaDeviceGetLimit")
def limit(call: Call, out: int, which: Int) -> None:
    if which not in _limits:
        raise Failure("cudaErrorInvalidValue")
    put_word(out, _limits[which])


@exports("cudaDeviceSetLimit")
def set_limit(call: Call, which: Int, value: int) -> None:
    if which not in _limits:
        raise Failure("cudaErrorInvalidValue")
    _limits[which] = value


@exports("cudaGetDeviceFlags", "cudaDeviceGetCacheConfig", "cudaDeviceGetSharedMemConfig")
def setting(call: Call, out: int) -> None:
    put_int(out, _settings[call.name.partition("Get")[2]])


@exports("cudaSetDeviceFlags", "cudaDeviceSetCacheConfig", "cudaDeviceSetSharedMemConfig")
def change_setting(call: Call, value: Int) -> None:
    _settings[call.name.partition("Set")[2]] = value


@exports(RESET)
def reset(call: Call) -> None:
    call.wait_for_device()
    for block in HEAP.live():
        if block.mapped:
            HEAP.free(block, f"{call.where} by {RESET}")
        elif block.kind == "registered":
            HEAP.remove(block)


@exports(
    "cudaProfilerStart",
    "cudaProfilerStop",
    "cudaFuncSetCacheConfig",
    "cudaFuncSetSharedMemConfig",
    "cudaCtxResetPersistingL2Cache",
    "cudaStreamSetAttribute",
    "cudaStreamAttachMemAsync",
    "cudaDeviceSetMemPool",
    "cudaMemPoolTrimTo",
    "cudaMemPoolDestroy",
)
def tune(call: Call) -> None:
    """These change only how fast a GPU is, or what a profiler sees."""
