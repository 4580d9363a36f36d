"""Which imports start the checks. This file imports no framework."""

from __future__ import annotations

import sys
from types import ModuleType

from gpuemu_core.sdk.kernels import Preset

_ENGINE_BASES = (
    "vllm.model_executor.custom_op",
    "sglang.kernels.fused_op",
    "sglang.srt.layers.utils.multi_platform",
    "sglang.srt.custom_op",
)


def presets() -> list[Preset]:
    return [
        Preset("transformers.activations", _remember),
        Preset("transformers.pytorch_utils", _remember),
        Preset("transformers.models.*.modeling_*", _watch_file),
        Preset("transformers.modeling_utils", _watch_models),
        *(Preset(name, _watch_engine) for name in _ENGINE_BASES),
        Preset("torch._dynamo", _watch_tracing),
    ]


def _remember(module: ModuleType) -> None:
    from gpuemu_torch.layers import originals

    originals.remember(module)


def _watch_file(module: ModuleType) -> None:
    from gpuemu_torch.layers import models

    models.watch_file(module)


def _watch_models(module: ModuleType) -> None:
    from gpuemu_torch.layers import models

    models.watch_models(module)
    _watch_tracing(module)


def _watch_engine(module: ModuleType) -> None:
    from gpuemu_torch.layers import engines

    engines.watch_base(module)
    _watch_tracing(module)


def _watch_tracing(_: ModuleType) -> None:
    """Once there are both a compiler and layers to look for."""
    if "torch._dynamo" in sys.modules and "gpuemu_torch.layers.eager" in sys.modules:
        from gpuemu_torch.layers import traced

        traced.install()
