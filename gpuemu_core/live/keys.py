"""The class of a call: its arrays' shapes, strides and dtypes, and its scalars."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.live.frameworks import owner

KeyFunction = Callable[[Any], Hashable]

# Longer than this, a list or a text is data, not a setting.
_LONGEST = 32
_MOST_TYPES = 4096


class _KeyFunctions(dict[type, KeyFunction]):
    def __missing__(self, kind: type) -> KeyFunction:
        if len(self) > _MOST_TYPES:
            self.clear()
        function = self[kind] = _key_function(kind)
        return function

    def __reduce__(self) -> str:
        return "KEYS"


KEYS = _KeyFunctions()


def key_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Raises for a tracer, and for an array that has no plain shape."""
    keys = [KEYS[type(value)](value) for value in args]
    for name, value in kwargs.items():
        keys += (name, KEYS[type(value)](value))
    return tuple(keys)


def bucketed(key: Any) -> Hashable:
    """Sizes that tile alike fall together: the same power of two, alignment, and one past a multiple or not."""
    if isinstance(key, tuple):
        return tuple(map(bucketed, key))
    if isinstance(key, float):
        return (key > 0, math.frexp(key)[1]) if math.isfinite(key) else str(key)
    if isinstance(key, int) and abs(key) > 4:
        return key > 0, key.bit_length(), key % 2 == 0, key % 16 == 0, key % 128 == 0, key % 16 == 1
    return key  # type: ignore[no-any-return]


def skeleton(key: Any) -> Hashable:
    """Only dtypes, ranks, flags, and which sizes and strides are 0 or 1."""
    if isinstance(key, tuple):
        return tuple(map(skeleton, key))
    return None if isinstance(key, int | float) and key not in (0, 1) else key


def _key_function(kind: type) -> KeyFunction:
    if (adapter := owner(kind)) is not None:
        return _refuse if adapter.is_tracer(kind) else adapter.key_function(kind)
    if kind in (int, float, bool):
        return kind
    if issubclass(kind, np.bool_ | np.number):
        return kind.item
    if issubclass(kind, str | bytes):
        return lambda text: text if len(text) <= _LONGEST else None
    if issubclass(kind, tuple | list):
        return _sequence
    if issubclass(kind, dict):
        return lambda items: (_sequence(list(items)), _sequence(list(items.values())))
    is_setting = issubclass(kind, enum.Enum | numbers.Number | np.dtype | type)
    if is_setting or kind.__name__.lower() in ("dtype", "device"):
        return lambda value: value
    # Inside an autograd function, only its context says whether a backward pass can come.
    if hasattr(kind, "next_functions"):
        return lambda context: bool(context.next_functions)
    # Each layer of a model is worth a check of its own; each request's context object is not.
    return id if any("__call__" in vars(base) for base in kind.__mro__) else type


def _sequence(items: Sequence[Any]) -> Hashable:
    if len(items) > _LONGEST:
        first = items[0]
        return len(items), None if isinstance(first, int | float | str) else KEYS[type(first)](first)
    return tuple([KEYS[type(item)](item) for item in items])


def _refuse(tracer: Any) -> Hashable:
    raise TypeError("a tracer has no key")
