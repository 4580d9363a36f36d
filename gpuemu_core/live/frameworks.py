"""The live adapters of the frameworks that the program has imported."""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import one_line
from gpuemu_core.live.log import LOG
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.plugin.live import Fetch, Form, LiveAdapter, Selection, Unchecked


class NumpyLive(LiveAdapter):
    def owns(self, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def key_function(self, kind: type) -> Callable[[Any], Hashable]:
        return operator.attrgetter("shape", "strides", "dtype")

    def form(self, array: Any) -> Form:
        if array.dtype.name not in dtypes.NAMES:
            raise Unchecked("unsupported dtype")
        return Form(array.shape, array.dtype.name, tuple(step // array.itemsize for step in array.strides))

    def snapshot(self, array: Any, selection: Selection) -> Fetch:
        array = np.asarray(array)
        if selection:
            # One gather: `take` would first copy the whole of an array that is not contiguous.
            depth = max(selection) + 1
            array = array[np.ix_(*(selection.get(axis, range(array.shape[axis])) for axis in range(depth)))]
        copied = np.array(array, dtype=array.dtype.newbyteorder("="), order="C", copy=not selection or None)
        return lambda: copied

    def revision(self, array: Any) -> Hashable | None:
        return tuple(array.shape)

    def memory_of(self, array: Any) -> Hashable | None:
        return id(array if array.base is None else array.base)


NUMPY = NumpyLive()
# Loading one adapter can import another framework, whose import hook asks for all the adapters again.
_LOADING = threading.local()


def adapters() -> list[LiveAdapter]:
    loading = vars(_LOADING).get("modules", ())
    found = (_load(module) for module in _offered() if module in sys.modules and module not in loading)
    return [*filter(None, found), NUMPY]


def adapter_named(framework: str) -> LiveAdapter:
    """The first is the one that owns the framework's arrays: Triton's also runs its references in torch."""
    matches = [adapter for adapter in adapters() if adapter.framework == framework]
    return max(matches, key=lambda adapter: type(adapter).owns is not LiveAdapter.owns, default=NUMPY)


def owner(kind: type) -> LiveAdapter | None:
    return _owner(kind)


@functools.lru_cache(maxsize=4096)
def _owner(kind: Any) -> LiveAdapter | None:
    return next((adapter for adapter in adapters() if adapter.owns(kind)), None)


def eager_twin(kernel: Any) -> tuple[Callable[..., Any], LiveAdapter] | None:
    found = ((adapter.eager_twin(kernel), adapter) for adapter in adapters())
    return next(((twin, adapter) for twin, adapter in found if twin is not None), None)


@functools.cache
def _offered() -> Mapping[str, Callable[[], LiveAdapter]]:
    return {module: load for offer in hook().gpuemu_live_adapters() for module, load in offer.items()}


@functools.cache
def _load(module: str) -> LiveAdapter | None:
    loading = vars(_LOADING).setdefault("modules", set())
    loading.add(module)
    try:
        return _offered()[module]()
    except Exception as error:  # noqa: BLE001 - its calls are then counted as unchecked
        LOG.error("gpuemu: live checks of %s are unavailable: %s", module, one_line(error))
        return None
    finally:
        loading.discard(module)
