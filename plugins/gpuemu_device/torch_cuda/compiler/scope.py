"""A compilation for the emulated GPU: inside it, fake tensors really are "cuda", and torch believes in the GPU."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import fake_tensor, meta_utils
from torch.fx.experimental import proxy_tensor

from gpuemu_device.patches import Patch, PatchSet, around, replaced_by, stand_in
from gpuemu_device.recording import Recording, inside
from gpuemu_device.torch_cuda.compiler import library_choices
from gpuemu_device.torch_cuda.compiler.accelerator import accelerator_present
from gpuemu_device.torch_cuda.modes import FUNCTION_MODES, compiler, is_compiling
from gpuemu_device.torch_cuda.placement import PLACEMENT
from gpuemu_device.torch_cuda.storage import on_device, unobserved
from gpuemu_device.torch_cuda.transfers import CUDA

# Functions that remember what they learnt of the GPU, or where a cache on disk is. Not every version has each.
_REMEMBERED = {
    "torch.utils._triton": """has_triton _device_supports_tma has_triton_experimental_host_tma has_triton_tma
        has_triton_tensor_descriptor_host_tma has_triton_tma_device has_datacenter_blackwell_tma_device
        has_triton_stable_tma_api triton_backend triton_hash_with_backend""",
    "torch._inductor.utils": """get_gpu_type is_big_gpu get_max_num_sms using_b200 get_device_tflops
        get_gpu_dram_gbps _triton_supported_fp8_dtypes""",
    "torch._inductor.runtime.hints": "DeviceProperties.create",
    "torch._inductor.codecache": "CacheBase.get_system CacheBase.get_local_cache_path",
    "torch._inductor.codegen.cuda.cuda_env": "get_cuda_arch get_cuda_version is_datacenter_blackwell_arch",
    "torch._inductor.fx_passes.pad_mm": "get_pad_cache",
    "torch._inductor.kernel.mm": "_is_sm7x_or_older_gpu",
}
_INTERFACE = """current_device set_device device_count current_stream synchronize get_device_properties
    memory_allocated is_bf16_supported"""


@contextmanager
def compiling(session: Recording) -> Iterator[None]:
    from torch._dynamo.convert_frame import compile_lock

    if is_compiling():
        yield
        return
    # What the compiler computes, such as a folded constant, is no step of the call that set it off.
    request = replace(session.request, spans="block", exact=False, sample=None, muted=False)
    with compile_lock, accelerator_present(), _patches(), library_choices.attention_chosen():
        _forget_the_device()
        compiler.is_at_work = True
        try:
            # Autograd has no thread for this GPU.
            with inside(Recording(request, session.arch)), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            compiler.is_at_work = False
            _forget_the_device()


def _forget_the_device() -> None:
    for module, names in _REMEMBERED.items():
        for name in names.split():
            found = functools.reduce(
                lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
            )
            getattr(replaced_by(found) or found, "cache_clear", int)()


def _describe(original: Callable[..., Any], describer: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """From this description a fake copy is made."""
    description = original(describer, tensor, *args, **kwargs)
    with unobserved():
        return replace(description, device=CUDA) if is_compiling() and on_device(tensor) else description


@contextmanager
def _for_real(original: Callable[[], Any]) -> Iterator[Any]:
    """The tracers work out small constants as they go, below every mode."""
    with original() as given, FUNCTION_MODES.holding(PLACEMENT) if is_compiling() else nullcontext():
        yield given


def _avoids_the_device(patch: Patch) -> property:
    return property(lambda mode: is_compiling() or patch.original.fget(mode))


def _from_torch_cuda(interface: Any, name: str, target: str) -> Patch:
    """Dynamo's interface holds the functions that `torch.cuda` had when it was imported."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(torch.cuda, target)(*args, **kwargs)

    def choose(patch: Patch) -> Any:
        return staticmethod(
            lambda *args, **kwargs: (call if is_compiling() else patch.original)(*args, **kwargs)
        )

    return Patch(interface, name, choose)


@functools.cache
def _patches() -> PatchSet:
    interface = importlib.import_module("torch._dynamo.device_interface").CudaInterface
    return PatchSet(
        [
            around(meta_utils.MetaTensorDescriber, "describe_tensor", _describe),
            Patch(fake_tensor.FakeTensorMode, "avoid_device_init", _avoids_the_device),
            around(fake_tensor, "no_dispatch", _for_real),
            around(proxy_tensor, "unset_fake_temporarily", _for_real),
            stand_in(fake_tensor, "init_gpu_context", lambda device: None, is_compiling),
            *(_from_torch_cuda(interface, name, name) for name in _INTERFACE.split()),
            _from_torch_cuda(interface, "exchange_device", "_exchange_device"),
            _from_torch_cuda(interface, "maybe_exchange_device", "_maybe_exchange_device"),
            _from_torch_cuda(interface.Worker, "get_device_properties", "get_device_properties"),
            *library_choices.patches(),
        ]
    )
