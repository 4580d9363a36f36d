"""Stand-ins for `torch.cuda`, `torch.accelerator` and the few other places that need a CUDA build."""

from __future__ import annotations

import collections
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.parallel._functions
import torch.utils._triton

from gpuemu_core.sdk.kernels import DEFAULT_ARCH
from gpuemu_device.archs import ARCHS, Arch
from gpuemu_device.patches import Patch, around, stand_in, stand_ins
from gpuemu_device.recording import emulating, unsupported
from gpuemu_device.streams.clocks import DEFAULT_STREAM, current_stream
from gpuemu_device.torch_cuda import graphs, ordering, streams, waits
from gpuemu_device.torch_cuda.generators import DEFAULT_GENERATOR
from gpuemu_device.torch_cuda.modes import is_compiling
from gpuemu_device.torch_cuda.storage import MEMORY, allocation_in, on_device, put_on_device, unobserved
from gpuemu_device.torch_cuda.transfers import CUDA, is_cuda

CUDA_VERSION = "13.0"  # the first toolkit that knows every emulated arch
# These parts of torch keep the answer for good, or go on to native CUDA code.
_TOLD_THE_TRUTH = (
    "torch._dynamo",
    "torch._inductor",
    "torch._native",
    "torch._subclasses",
    "torch.autograd.profiler",
    "torch.distributed",
    "torch.profiler",
    "torch.utils._triton",
    "torch.utils.cpp_extension",
    "torch.utils.data",
)


def current_arch() -> Arch:
    session = emulating()
    return (session and session.arch) or ARCHS[DEFAULT_ARCH]


def _caller_may_believe(depth: int = 3) -> bool:
    """`depth` counts the frames between here and whoever asked: a stand-in has two."""
    caller = sys._getframe(depth)
    if is_compiling() and caller.f_code.co_name != "<module>":  # what a module learns as it loads, it keeps
        return True
    return bool(emulating()) and not str(caller.f_globals.get("__name__")).startswith(_TOLD_THE_TRUTH)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _select(device: Any = None) -> int:
    if device is not None and device != -1 and not is_cuda(getattr(device, "idx", device)):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return 0


class Properties(types.SimpleNamespace):
    """A class of its own, which Dynamo can be told is a constant."""


def _properties(device: Any = None) -> Any:
    _select(device)
    arch = current_arch()
    return Properties(
        name=f"{arch.card} (emulated)",
        gcnArchName=arch.card,
        major=arch.version[0],
        minor=arch.version[1],
        total_memory=arch.memory_gib << 30,
        multi_processor_count=arch.multiprocessors,
        L2_cache_size=arch.l2_mib << 20,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=arch.threads_per_multiprocessor,
        regs_per_multiprocessor=1 << 16,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=arch.shared_kib_per_block << 10,
        shared_memory_per_multiprocessor=arch.shared_kib_per_multiprocessor << 10,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid="00000000-0000-0000-0000-000000000000",
        # Nominal, in kHz and bits: an emulator has no clock to report.
        clock_rate=1_000_000,
        memory_clock_rate=1_000_000,
        memory_bus_width=1024,
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
    )


def _memory_stats(*args: Any, **kwargs: Any) -> dict[str, int]:
    stats: dict[str, int] = collections.defaultdict(int)
    for kind in ("allocated", "reserved", "active", "requested"):
        stats[f"{kind}_bytes.all.current"] = MEMORY.allocated
        stats[f"{kind}_bytes.all.peak"] = MEMORY.peak
    return stats


def _reset_peak(*args: Any, **kwargs: Any) -> None:
    MEMORY.peak = MEMORY.allocated


def _memory_info(device: Any = None) -> tuple[int, int]:
    total = current_arch().memory_gib << 30
    return max(total - MEMORY.allocated, 0), total


def _seed(seed: int) -> None:
    DEFAULT_GENERATOR.manual_seed(int(seed))


def _restore_storage(original: Callable[..., Any], storage: Any, location: str) -> Any:
    if not (emulating() and str(location).startswith("cuda")):
        return original(storage, location)
    put_on_device(storage)
    return storage


def _storage_location(original: Callable[[Any], Any], storage: Any) -> Any:
    """`torch.save` asks this of each storage that it is about to read."""
    session, untyped = emulating(), getattr(storage, "_untyped_storage", storage)
    allocation = allocation_in(untyped) if session else None
    if session and allocation and (allocation.on_device or allocation.pinned):
        with unobserved():
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(untyped)
            ordering.read_by_host(session, "torch.save", whole)
    return "cuda:0" if allocation and allocation.on_device else original(storage)


def _stream_data(handle: int) -> tuple[int, int, int]:
    return handle, streams.Stream.device_index, streams.Stream.device_type


def _initialise(original: Callable[[], None]) -> None:
    """Every part of `torch.cuda` that has no stand-in starts here."""
    try:
        original()
    except (AssertionError, RuntimeError) as error:
        if not emulating():
            raise
        raise unsupported("this call needs the CUDA runtime itself, which is not emulated") from error


def _grouped(original: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
    """Native code sees the CPU, to which optimisers and gradient clipping would then copy their numbers."""
    groups = original(lists, *args, **kwargs)
    with unobserved():
        return {
            (CUDA if emulating() and all(map(on_device, group[0][0])) else device, dtype): group
            for (device, dtype), group in groups.items()
        }


def _empty_strided(size: Any, stride: Any, dtype: Any) -> Any:
    return torch.empty_strided(size, stride, dtype=dtype, device=CUDA)


def _scatter(tensor: Any, devices: Any, sizes: Any, dim: int, streams: Any) -> Any:
    """`nn.DataParallel` does this even for one device."""
    parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.cuda(device) for part, device in zip(parts, devices, strict=False)]


def _gather(tensors: Any, dim: int, device: int) -> Any:
    return torch.cat(list(tensors), dim).to("cpu" if device == -1 else CUDA)


class _Version(types.ModuleType):
    @property
    def cuda(self) -> Any:
        return vars(self)["cuda"] or (CUDA_VERSION if _caller_may_believe(2) else None)

    @cuda.setter
    def cuda(self, value: Any) -> None:
        vars(self)["cuda"] = value


_NVTX = ("range_push", "range_pop", "range_start", "range_end", "mark")
_SHARED: dict[str, Callable[..., Any]] = {
    "synchronize": streams.synchronize,
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "empty_cache": _nothing,
    "memory_stats": _memory_stats,
    "memory_allocated": lambda *args, **kwargs: MEMORY.allocated,
    "memory_reserved": lambda *args, **kwargs: MEMORY.allocated,
    "max_memory_allocated": lambda *args, **kwargs: MEMORY.peak,
    "max_memory_reserved": lambda *args, **kwargs: MEMORY.peak,
    "reset_peak_memory_stats": _reset_peak,
    "reset_accumulated_memory_stats": _nothing,
}
_CUDA: dict[str, Callable[..., Any]] = {
    **_SHARED,
    "init": _nothing,
    "is_initialized": _always(True),
    "current_device": _always(0),
    "set_device": lambda device: _nothing(_select(device)),
    "_exchange_device": _select,
    "_maybe_exchange_device": _select,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_capability": lambda device=None: current_arch().version,
    "get_arch_list": lambda: list(ARCHS),
    "is_bf16_supported": lambda including_emulation=True: (
        including_emulation or current_arch().capability >= 80
    ),
    "is_tf32_supported": lambda: current_arch().capability >= 80,
    "default_stream": _always(streams.DEFAULT_STREAM),
    "stream": streams.Using,
    "get_stream_from_external": lambda data_ptr, device=None: streams.Stream(stream_ptr=data_ptr),
    "mem_get_info": _memory_info,
    "memory_summary": lambda *args, **kwargs: f"{MEMORY.allocated} bytes allocated (emulated)",
    "reset_max_memory_allocated": _reset_peak,
    "reset_max_memory_cached": _reset_peak,
    "set_per_process_memory_fraction": _nothing,
    "set_sync_debug_mode": waits.set_debug_mode,
    "get_sync_debug_mode": waits.debug_mode,
    "ipc_collect": _nothing,
    "_sleep": streams.sleep,
    # "cuda" draws come from the CPU's generator.
    "manual_seed": _seed,
    "manual_seed_all": _seed,
    "seed": _nothing,
    "seed_all": _nothing,
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda device="cuda": torch.get_rng_state(),
    "set_rng_state": lambda new_state, device="cuda": _nothing(DEFAULT_GENERATOR.set_state(new_state)),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state_all": lambda new_states: _nothing(DEFAULT_GENERATOR.set_state(next(iter(new_states)))),
}
_ACCELERATOR: dict[str, Callable[..., Any]] = {
    **_SHARED,
    "current_device_index": _always(0),
    "current_device_idx": _always(0),
    "set_device_index": _CUDA["set_device"],
    "set_device_idx": _CUDA["set_device"],
    "get_memory_info": _memory_info,
}


def _constructor(owner: type, emulated: Callable[..., Any]) -> Patch:
    """Patching `__new__` keeps the class itself, which annotations and `isinstance` use."""
    return stand_in(owner, "__new__", lambda cls, *args, **kwargs: emulated(*args, **kwargs))


def patches() -> list[Patch]:
    cuda, accelerator = torch.cuda, torch.accelerator
    presence = [
        (cuda, "is_available", True),
        (cuda, "device_count", 1),
        (accelerator, "is_available", True),
        (accelerator, "device_count", 1),
        (accelerator, "current_accelerator", torch.device("cuda")),
        (torch.backends.cuda, "is_built", True),
        (
            torch.utils._triton,
            "has_triton",
            bool(importlib.util.find_spec("triton")),
        ),  # test suites skip without it
    ]
    return [
        *(stand_in(owner, name, _always(value), _caller_may_believe) for owner, name, value in presence),
        *stand_ins(cuda, _CUDA),
        *stand_ins(cuda.memory, {name: _CUDA[name] for name in _CUDA if "mem" in name or "cache" in name}),
        *stand_ins(cuda.random, {name: _CUDA[name] for name in _CUDA if "seed" in name or "rng" in name}),
        *stand_ins(cuda.nvtx, dict.fromkeys(_NVTX, _nothing)),
        *stand_ins(cuda.profiler, dict.fromkeys(("start", "stop"), _nothing)),
        *stand_ins(cuda.memory, {"_record_memory_history": _nothing}),
        stand_in(cuda.Stream, "priority_range", _always((0, -5))),
        *stand_ins(accelerator, _ACCELERATOR),
        *stand_ins(accelerator.device_index, {"__enter__": _nothing, "__exit__": _nothing}),
        stand_in(torch.Tensor, "record_stream", streams.record_stream),
        stand_in(torch._C, "_cuda_getCurrentRawStream", lambda device: current_stream()),
        stand_in(torch._C, "_cuda_getDevice", _always(0)),
        # torch's own functions come down to these, if they were imported by name before the session.
        stand_in(torch._C, "_cuda_getCurrentStream", lambda device: _stream_data(current_stream())),
        stand_in(torch._C, "_cuda_getDefaultStream", lambda device: _stream_data(DEFAULT_STREAM)),
        stand_in(torch._C, "_cuda_setStream", lambda stream_id, **_: streams.make_current(stream_id)),
        stand_in(torch._C, "_cuda_synchronize", streams.synchronize),
        stand_in(torch._C, "_scatter", _scatter),
        stand_in(torch._C, "_gather", _gather),
        *stand_ins(torch.nn.parallel._functions, {"_get_stream": _nothing}),
        # A build with cuDNN would pack a recurrent layer's weights for it.
        stand_in(torch, "_use_cudnn_rnn_flatten_weight", _always(False)),
        *stand_ins(torch._C._dynamo.guards, {"_empty_strided_cuda": _empty_strided}),
        _constructor(cuda.Stream, streams.Stream),
        _constructor(cuda.Event, streams.Event),
        _constructor(cuda.CUDAGraph, graphs.Graph),
        *(
            [_constructor(accelerator.Graph, graphs.AcceleratorGraph)]
            if hasattr(accelerator, "Graph")
            else []
        ),
        around(
            torch, "get_device_module", lambda real, device=None: real(device or (emulating() and "cuda"))
        ),
        around(torch._C, "_group_tensors_by_device_and_dtype", _grouped),
        around(cuda, "_lazy_init", _initialise),
        around(torch.serialization, "default_restore_location", _restore_storage),
        around(torch.serialization, "location_tag", _storage_location),
        Patch(torch.version, "__class__", lambda _: _Version),
    ]
