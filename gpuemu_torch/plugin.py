"""Entry point. Imports no framework."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

from gpuemu_core.sdk.basics import Capability, hookimpl, missing_extra
from gpuemu_core.sdk.kernels import Adapter, LiveAdapter, Preset, Saver
from gpuemu_torch.layers.presets import presets


def load() -> Adapter:
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("PyTorch", "torch")
    from gpuemu_torch.adapter import TorchAdapter

    return TorchAdapter()


@hookimpl
def gpuemu_adapters() -> Mapping[str, Callable[[], Adapter]]:
    return {"torch": load}


def load_live() -> LiveAdapter:
    from gpuemu_torch.live import TorchLive

    return TorchLive()


@hookimpl
def gpuemu_live_adapters() -> Mapping[str, Callable[[], LiveAdapter]]:
    return {"torch": load_live}


def load_saver() -> Saver:
    from gpuemu_torch.saved.saver import TorchSaver

    return TorchSaver()


@hookimpl
def gpuemu_savers() -> Mapping[str, Callable[[], Saver]]:
    return {"torch": load_saver}


def _watch_graphs(output_graph: ModuleType) -> None:
    from gpuemu_torch.backend import watch_every_graph

    watch_every_graph()


def _note_graphs_made_ahead(aot_compile: ModuleType) -> None:
    from gpuemu_torch.backend import note_graphs_made_ahead

    note_graphs_made_ahead(aot_compile)


@hookimpl
def gpuemu_presets() -> Iterable[Preset]:
    return [
        Preset("torch._dynamo.output_graph", _watch_graphs),
        Preset("torch._dynamo.aot_compile", _note_graphs_made_ahead),
        *presets(),
    ]


@hookimpl
def gpuemu_doctor() -> Iterable[Capability]:
    if importlib.util.find_spec("torch") is None:
        return [Capability("torch", False, str(missing_extra("PyTorch", "torch")))]
    adapter = load()
    has_gpu = adapter.choose_device("auto") == "cuda"
    return [
        Capability("torch", True, adapter.versions()["torch"]),
        Capability(
            "gpu", has_gpu, adapter.describe_device("cuda") if has_gpu else "PyTorch sees no CUDA device"
        ),
    ]
