"""What the adapters of frameworks with dense, immutable arrays have in common."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.plugin.adapter import FlatFunction

Program = TypeVar("Program")
_NARROW = ("float32", "bfloat16", "float16")
_MAX_SIGNATURES = 8
# A kernel that cannot be differentiated has a missing gradient. A reference that cannot is broken.
IN_REFERENCE = contextvars.ContextVar("gpuemu_in_reference", default=False)


@contextlib.contextmanager
def running_reference() -> Iterator[None]:
    token = IN_REFERENCE.set(True)
    try:
        yield
    finally:
        IN_REFERENCE.reset(token)


class ImmutableArgument:
    """It has no gaps, and no kernel can change it: sharing its memory with a result is harmless."""

    def __init__(self, values: np.ndarray, to_device: Callable[[np.ndarray], Any]) -> None:
        self._to_device = to_device
        self.write(values)

    def write(self, values: np.ndarray) -> None:
        self._values, self.array = values, self._to_device(np.array(values, order="C"))

    def read(self) -> np.ndarray:
        return self._values

    def gaps_intact(self) -> bool:
        return True

    def shares_memory(self, other: Any) -> bool:
        return False


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: str


class Traces(Generic[Program]):
    """A reference is evaluated up to a hundred times for one case, and traced once."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[FlatFunction, dict[Hashable, Program]]
        self._known = weakref.WeakKeyDictionary()

    def get(
        self,
        function: FlatFunction,
        arrays: Sequence[np.ndarray],
        widened: bool,
        trace: Callable[[FlatFunction, Sequence[Spec], bool], Program],
    ) -> Program:
        key = (widened, *((array.shape, array.dtype) for array in arrays))
        known = self._known.setdefault(function, {})
        if key not in known:
            if len(known) >= _MAX_SIGNATURES:
                known.clear()
            known[key] = trace(function, [Spec(array.shape, array.dtype.name) for array in arrays], widened)
        return known[key]


def narrowed(specs: Sequence[Spec]) -> Iterable[list[Spec]]:
    """The signatures to try where a reference refuses float64, as one that holds float32 weights may."""
    for name in _NARROW if any(spec.dtype == "float64" for spec in specs) else ():
        yield [Spec(spec.shape, name) if dtypes.is_differentiable(spec.dtype) else spec for spec in specs]
