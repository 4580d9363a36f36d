"""Entry point. Imports no framework."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

from gpuemu_core.sdk.basics import Capability, hookimpl, missing_extra
from gpuemu_core.sdk.kernels import Adapter, LiveAdapter, Preset, Saver


def load() -> Adapter:
    if importlib.util.find_spec("jax") is None:
        raise missing_extra("JAX", "jax")
    from gpuemu_jax.adapter import JaxAdapter

    return JaxAdapter()


def load_live() -> LiveAdapter:
    from gpuemu_jax.live import JaxLive

    return JaxLive()


@hookimpl
def gpuemu_live_adapters() -> Mapping[str, Callable[[], LiveAdapter]]:
    return {"jax": load_live}


def watch_jit(jax: ModuleType) -> None:
    from gpuemu_jax import auto

    # These add settings to the keys of JAX's caches. Loaded later, they would have the program traced again.
    load()
    load_live()
    auto.install()


@hookimpl
def gpuemu_presets() -> Iterable[Preset]:
    return [Preset("jax", watch_jit)]


def load_saver() -> Saver:
    from gpuemu_jax.saver import JaxSaver

    return JaxSaver()


@hookimpl
def gpuemu_savers() -> Mapping[str, Callable[[], Saver]]:
    return {"jax": load_saver}


@hookimpl
def gpuemu_adapters() -> Mapping[str, Callable[[], Adapter]]:
    return {"jax": load}


@hookimpl
def gpuemu_doctor() -> Iterable[Capability]:
    if importlib.util.find_spec("jax") is None:
        return [Capability("jax", False, str(missing_extra("JAX", "jax")))]
    adapter = load()
    device = adapter.choose_device("auto")
    where = adapter.describe_device(device) if device == "cuda" else "the CPU, Pallas kernels included"
    return [Capability("jax", True, f"{adapter.versions()['jax']} on {where}")]
