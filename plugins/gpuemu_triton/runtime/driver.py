"""A driver for Triton, and caches for its JIT that the real ones never see."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.driver import DriverConfig
from triton.runtime.jit import JITFunction

from gpuemu_device.patches import Patch, around, stand_in
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda import streams
from gpuemu_device.torch_cuda.cuda_api import current_arch
from gpuemu_device.torch_cuda.transfers import CUDA
from gpuemu_triton.runtime.kernels import EmulatedKernel
from gpuemu_triton.runtime.specialisations import options_of


class Utilities:
    def get_device_properties(self, device: Any) -> dict[str, int]:
        arch = current_arch()
        return {
            "max_shared_mem": arch.shared_kib_per_block << 10,
            "max_num_regs": 1 << 16,
            "multiprocessor_count": arch.multiprocessors,
            "warpSize": 32,
            # Nominal: an emulator has no clock to report.
            "sm_clock_rate": 1_000_000,
            "mem_clock_rate": 1_000_000,
            "mem_bus_width": 1024,
        }

    def load_binary(self, *_: Any) -> tuple[Any, ...]:
        kernel = EmulatedKernel
        return kernel.module, kernel.function, kernel.n_regs, kernel.n_spills, kernel.n_max_threads

    def set_printf_fifo_size(self, size: int) -> None:
        pass


class Driver:
    utils = Utilities()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return CudaDriver  # or Inductor's kernels would load the real one

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", current_arch().capability, 32)

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: Any) -> None:
        torch.cuda.set_device(device)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return current_arch().version

    def get_current_stream(self, device: Any = None) -> int:
        return streams.current_stream().cuda_stream

    def get_active_torch_device(self) -> Any:
        return CUDA

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        return torch.empty(0, device=CUDA)

    def clear_cache(self, cache: Any) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        """Launches what `triton.compile` built ahead of time."""
        return EmulatedKernel(source, metadata.target, options_of(metadata)).run


DRIVER = Driver()


def _emulated_caches(function: Any) -> Any:
    by_arch = vars(function).setdefault("_gpuemu_caches", {})
    capability = current_arch().capability
    if capability not in by_arch:
        by_arch[capability] = collections.defaultdict(function.create_binder)
    return by_arch[capability]


def _instance_attribute(name: str, emulated: Callable[[Any], Any]) -> Patch:
    """An attribute of every JITFunction that reads differently in threads that are emulating."""

    def read(function: Any) -> Any:
        return emulated(function) if emulating() else vars(function)[name]

    def write(function: Any, value: Any) -> None:
        vars(function)[name] = value

    return Patch(JITFunction, name, lambda _: property(read, write))


def _driver_property(patch: Patch) -> property:
    return property(lambda config: DRIVER if emulating() else patch.original.fget(config))


def _bench_without_graph(fn: Any, rep: int = 20, *args: Any, **kwargs: Any) -> Any:
    return triton.testing.do_bench(fn, 0, rep, *args, **kwargs)


def _warn_once(original: Callable[[str], None], message: str) -> None:
    """Every user of Triton 3.9 is told that a default will change, which says nothing of their kernel."""
    if not (emulating() and "TRITON_DEFAULT_FP_FUSION" in message):
        original(message)


def patches() -> list[Patch]:
    return [
        Patch(DriverConfig, "active", _driver_property),
        Patch(DriverConfig, "default", _driver_property),
        Patch(
            CudaDriver, "is_active", lambda patch: staticmethod(lambda: bool(emulating()) or patch.original())
        ),
        stand_in(triton.testing, "do_bench_cudagraph", _bench_without_graph),
        *([around(triton.knobs, "warn_once", _warn_once)] if hasattr(triton.knobs, "warn_once") else []),
        # Test suites set TRITON_INTERPRET for themselves, which would bypass every check.
        stand_in(vars(type(triton.knobs.runtime))["interpret"], "get", lambda: False),
        _instance_attribute("device_caches", _emulated_caches),
        _instance_attribute("compile", lambda _: EmulatedKernel),
    ]
