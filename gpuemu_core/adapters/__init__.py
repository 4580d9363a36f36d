"""Frameworks behind one small interface. An adapter converts and widens; it never compares or reports."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuemu_core.adapters.numpy_adapter import NumpyAdapter
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.model.op import MAX_ELEMENTS
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.plugin.hooks import hook

_SPELLINGS = {"np": "numpy", "pytorch": "torch", "tensorflow": "tf"}
_TOP_MODULES = {
    "numpy": "numpy",
    "scipy": "numpy",
    "ml_dtypes": "numpy",
    "torch": "torch",
    "triton": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "tensorflow": "tf",
}


def framework_names() -> list[str]:
    return list(_loaders())


def adapter_for(framework: str) -> Adapter:
    name = str(framework).strip().lower()
    name = _SPELLINGS.get(name, name)
    if name not in _loaders():
        raise unknown("framework", framework, _loaders())
    return _load(_loaders()[name])


def framework_of_module(module: str | None) -> str | None:
    top = (module or "").partition(".")[0]
    return _TOP_MODULES.get(top) or (top if top in _loaders() else None)


def owner_of(value: object) -> Adapter | None:
    """The adapter whose array this is. Decided by type, so that no other framework gets imported."""
    for kind in type(value).__mro__:
        if (name := framework_of_module(kind.__module__)) and (adapter := adapter_for(name)).owns(value):
            return adapter
    return None


def _loaders() -> dict[str, Callable[[], Adapter]]:
    offers = [{"numpy": NumpyAdapter}, *reversed(hook().gpuemu_adapters())]
    return {name: load for offered in offers for name, load in offered.items()}


@functools.cache
def _load(loader: Callable[[], Adapter]) -> Adapter:
    return loader()


def to_host(value: Any, label: str, adapter: Adapter | None = None) -> np.ndarray:
    if math.prod(map(int, getattr(value, "shape", ()))) > MAX_ELEMENTS:
        raise UsageError(f"{label} has shape {list(value.shape)}; the limit is {MAX_ELEMENTS:,} elements")
    owner = adapter if adapter is not None and adapter.owns(value) else owner_of(value)
    try:
        array = owner.to_numpy(value) if owner else np.array(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if dtypes.name_of(array.dtype) not in dtypes.NAMES:
        raise UsageError(
            f"{label} is {getattr(value, 'dtype', type(value).__name__)}, not an array of real numbers"
        )
    return array
