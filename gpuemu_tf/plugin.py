"""Entry point. Imports no framework."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

from gpuemu_core.sdk.basics import Capability, hookimpl, missing_extra
from gpuemu_core.sdk.kernels import Adapter, LiveAdapter, Preset, Saver


def load() -> Adapter:
    if importlib.util.find_spec("tensorflow") is None:
        raise missing_extra("TensorFlow", "tf")
    from gpuemu_tf.adapter import TensorFlowAdapter

    return TensorFlowAdapter()


def load_live() -> LiveAdapter:
    from gpuemu_tf.live import TensorFlowLive

    return TensorFlowLive()


@hookimpl
def gpuemu_live_adapters() -> Mapping[str, Callable[[], LiveAdapter]]:
    return {"tensorflow": load_live}


def watch_xla(tensorflow: ModuleType) -> None:
    from gpuemu_tf import auto

    auto.install()


@hookimpl
def gpuemu_presets() -> Iterable[Preset]:
    return [Preset("tensorflow", watch_xla)]


def load_saver() -> Saver:
    from gpuemu_tf.saver import TensorFlowSaver

    return TensorFlowSaver()


@hookimpl
def gpuemu_savers() -> Mapping[str, Callable[[], Saver]]:
    return {"tf": load_saver}


@hookimpl
def gpuemu_adapters() -> Mapping[str, Callable[[], Adapter]]:
    return {"tf": load}


@hookimpl
def gpuemu_doctor() -> Iterable[Capability]:
    if importlib.util.find_spec("tensorflow") is None:
        return [Capability("tensorflow", False, str(missing_extra("TensorFlow", "tf")))]
    adapter = load()
    device = adapter.choose_device("auto")
    where = adapter.describe_device(device) if device == "cuda" else "the CPU"
    return [Capability("tensorflow", True, f"{adapter.versions()['tensorflow']} on {where}")]
