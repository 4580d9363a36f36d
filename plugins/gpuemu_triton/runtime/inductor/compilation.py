"""How Inductor is set up to compile for the emulated GPU: nothing is timed, and no graph is captured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gpuemu_device.patches import Patch, around, stand_in, stand_ins
from gpuemu_device.recording import emulating, unsupported
from gpuemu_device.torch_cuda.compiler.scope import compiling
from gpuemu_device.torch_cuda.cuda_api import current_arch
from gpuemu_device.torch_cuda.modes import FUNCTION_MODES
from gpuemu_device.torch_cuda.placement import PLACEMENT

_SETTINGS = {
    "fx_graph_remote_cache": False,
    "bundled_autotune_remote_cache": False,
    "bundle_triton_into_fx_graph_cache": False,
    # Without timings, whatever can be fused is.
    "benchmark_epilogue_fusion": False,
    "benchmark_fusion": False,
    "benchmark_combo_kernel": False,
    "pipeline_max_autotune_gemm": False,
    "triton.autotune_at_compile_time": False,
    "triton.mix_order_reduction_autotune_split_size": False,
    "triton.cudagraph_trees": False,
    "size_asserts": True,  # where an operator's result is given a GPU's layout
}
_REFUSED = {
    "cpp_wrapper": "Inductor's C++ wrapper, which AOTInductor uses too, cannot be emulated",
    "fx_wrapper": "Inductor's fx_wrapper cannot be emulated",
    "triton.multi_kernel": "Inductor's triton.multi_kernel chooses by timing, and cannot be emulated",
}
_NO_GRAPHS = "torch.compile's CUDA graphs were not captured: their kernels were launched one by one"


def _compile(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Also around the step that lowers one graph: a backward graph waits until it is first needed."""
    session = emulating()
    if session is None:
        return original(*args, **kwargs)
    config = torch._inductor.config
    for name, reason in _REFUSED.items():
        if getattr(config, name, False):
            raise unsupported(reason)
    with (
        compiling(session),
        FUNCTION_MODES.holding(PLACEMENT),
        config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}),
        torch._functorch.config.patch(enable_remote_autograd_cache=False, bundled_autograd_cache=False),
        torch.compiler.config.patch(cache_key_tag=f"gpuemu {current_arch().name}"),
    ):
        return original(*args, **kwargs)


def _without_graph(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    def run(inputs: list[Any]) -> Any:
        if session := emulating():
            session.note(_NO_GRAPHS)
        return model(inputs)

    return run


def _benchmarkers(module: Any) -> list[Patch]:
    """Every candidate takes the same time, so Inductor keeps to what it had."""
    kinds = type(module.benchmarker).__mro__
    names = ("benchmark", "benchmark_gpu")
    return [
        stand_in(kind, name, lambda *_, **__: 1.0) for kind in kinds for name in names if name in vars(kind)
    ]


PATCHES: dict[str, Callable[[Any], list[Patch]]] = {
    "torch._inductor.compile_fx": lambda module: [
        around(module, "compile_fx", _compile),
        around(module, "_compile_fx_inner", _compile),
        stand_in(module, "cudagraphify", _without_graph),
    ],
    "torch._inductor.cudagraph_utils": lambda module: stand_ins(
        module, {"check_caching_allocator_for_cudagraphs": lambda: None}
    ),
    "torch._inductor.runtime.benchmarking": _benchmarkers,
}
