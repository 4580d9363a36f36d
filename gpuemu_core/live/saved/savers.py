"""The savers of the frameworks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.saved import Constant, Value
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.plugin.saving import Describes, Own, Saver

# Parts of the libraries that have no saver, which only compute.
_HARMLESS = ("jax._src.nn.", "keras.src.activations.", "keras.src.layers.")


class _NumpySaver(Saver):
    def described(self, value: Any, describer: Describes, path: str) -> Value:
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number)):
            name = np.dtype(value).name
            return Constant("numpy", name) if name in dtypes.NAMES else None
        is_ufunc = isinstance(value, np.ufunc) and getattr(np, value.__name__, None) is value
        return Constant("numpy", value.__name__) if is_ufunc else None

    def admits(self, value: Any) -> bool:
        return f"{getattr(value, '__module__', '')}.".startswith(_HARMLESS)

    def built(self, value: Own, build: Callable[[Value], Any], device: str) -> Any:
        if not isinstance(value, Constant):
            return super().built(value, build, device)
        if value.name in dtypes.NAMES:
            return dtypes.to_numpy(value.name)
        if not isinstance(vars(np).get(value.name), np.ufunc):
            raise UsageError(f"numpy.{value.name} is not a dtype or a ufunc")
        return vars(np)[value.name]

    def source(self, value: Own, spell: Callable[[Value], str], define: Callable[[str], str]) -> str:
        assert isinstance(value, Constant)
        return f"np.dtype({value.name!r})" if value.name in dtypes.NAMES else f"np.{value.name}"


_NUMPY = _NumpySaver()


def savers() -> list[Saver]:
    """Of the frameworks that the program has imported."""
    return [*(saver_for(name) for name in _offered() if name in sys.modules), _NUMPY]


@functools.cache
def saver_for(framework: str) -> Saver:
    return _offered()[framework]() if framework in _offered() else _NUMPY


@functools.cache
def _offered() -> Mapping[str, Callable[[], Saver]]:
    return {name: load for offer in hook().gpuemu_savers() for name, load in offer.items()}
