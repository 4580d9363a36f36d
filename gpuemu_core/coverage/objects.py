"""Looking at the objects of running code without running any of it, or letting a framework notice."""

from __future__ import annotations

import collections
import enum
import inspect
import math
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuemu_core.base.libraries import is_library
from gpuemu_core.coverage.terms import Term, constant, flag, leaf

MISSING: Any = object()
MOST_ITEMS = 512  # of a table
# Methods of arrays, and the attributes that they give.
READERS = {"size": "shape", "stride": "strides", "dim": "ndim", "element_size": "itemsize"}
READERS |= dict.fromkeys(("numel", "nelement"), "size")

_FIELD = type(collections.namedtuple("_Field", "only").only)  # type: ignore[attr-defined]
_ARRAY_PACKAGES = ("jax", "jaxlib", "tensorflow", "gpuemu_jax")
_CONTAINERS = (tuple, list, set, frozenset, dict, range)
_PLAIN = frozenset({*_CONTAINERS, str, type(None), types.ModuleType, types.FunctionType})


class Form(NamedTuple):
    """All that is read of an array. Holding this does not keep its memory alive."""

    shape: tuple[int, ...]
    dtype: str | None
    itemsize: int | None = None
    strides: tuple[int, ...] | None = None  # in elements
    is_contiguous: bool | None = None
    requires_grad: bool | None = None


class Known(NamedTuple):
    """An object that is no number."""

    value: Any
    label: str  # what the leaves that are read from it are named after
    is_fixed: bool = False  # It is the same on every call, so its numbers are constants.


class Items(NamedTuple):
    """A container that is written out in the code. Of a dict, these are the keys."""

    items: tuple[Value, ...]
    is_sequence: bool = True


class Entry(NamedTuple):
    """What `TABLE.get(key)` gives: all that is known is whether it is None."""

    is_there: Term


Value = Term | Known | Items | Entry | None


def wrapped(value: Any, label: str, is_fixed: bool = False) -> Value:
    kind = type(value)
    if kind is int or kind is float or kind is bool:
        return constant(value) if is_fixed else leaf(label, value)
    if value is MISSING:
        return None
    if type(kind) is type and kind in _PLAIN:
        return Known(value, label, is_fixed)
    if issubclass(kind, np.integer | np.floating | np.bool_):
        return wrapped(value.item(), label, is_fixed) if kind is not np.longdouble else None
    if kind.__name__ == "constexpr" and kind.__module__.startswith("triton."):
        return wrapped(vars(value)["value"], label, is_fixed)
    if (form := _form(value)) is not None:
        return Known(form, label)
    return Known(value, label, is_fixed)


def attribute(owner: Known, name: str) -> Value:
    value, label = owner.value, f"{owner.label}_{name}"
    if type(value) is Form:
        return wrapped(_of_form(value, name), label)
    return wrapped(plain_attribute(value, name), label, owner.is_fixed)


def method_result(owner: Known, name: str) -> Value:
    """Of a method of an array that takes no argument. With one, `size` and `stride` index this."""
    if name == "is_contiguous":
        is_so = owner.value.is_contiguous
        return None if is_so is None else flag(f"{owner.label}_{name}", is_so)
    if name not in READERS:
        return None
    label = f"{owner.label}_{'shape' if name == 'size' else name}"
    return wrapped(
        owner.value.strides or MISSING if name == "stride" else _of_form(owner.value, READERS[name]), label
    )


def plain_attribute(owner: Any, name: str) -> Any:
    """MISSING for a property, and for whatever else would have to be computed."""
    if type(owner) is types.ModuleType:
        return vars(owner).get(name, MISSING)
    found = inspect.getattr_static(owner, name, MISSING)
    kind = type(found)
    if kind is types.MemberDescriptorType or kind is _FIELD:
        try:
            return found.__get__(owner)
        except (AttributeError, TypeError):
            return MISSING
    if found is MISSING and not name.startswith("_"):
        for table in ("_parameters", "_buffers", "_modules"):  # where a torch module keeps them
            if type(held := inspect.getattr_static(owner, table, None)) is dict and name in held:
                return held[name]
    return MISSING if hasattr(kind, "__get__") and not callable(found) else found


def items_of(container: Value) -> Sequence[Value] | None:
    """What iterating over it gives, in an order that is the same in every process."""
    if isinstance(container, Items):
        return container.items
    if not isinstance(container, Known) or (values := _contents(container.value)) is None:
        return None
    return [wrapped(each, f"{container.label}_{at}", container.is_fixed) for at, each in enumerate(values)]


def item(container: Value, key: Value) -> Value:
    if isinstance(container, Known) and type(container.value) is dict:
        name = key.value if isinstance(key, Known) else None
        if type(name) is not str or not name.isidentifier():
            return None
        return wrapped(container.value.get(name, MISSING), f"{container.label}_{name}", container.is_fixed)
    if not isinstance(key, Term) or not isinstance(at := key.value, int):
        return None
    if isinstance(container, Items):
        is_there = container.is_sequence and -len(container.items) <= at < len(container.items)
        return container.items[at] if is_there else None
    if isinstance(container, Known) and is_sequence(container.value):
        values = _contents(container.value) or ()
        if -len(values) <= at < len(values):
            label = f"{container.label}_{at}".replace("-", "m")
            return wrapped(values[at], label, container.is_fixed and not key.leaves)
    return None


def length(container: Value) -> Value:
    if isinstance(container, Items):
        return constant(len(container.items))
    if not isinstance(container, Known):
        return None
    if type(container.value) is Form:
        return item(attribute(container, "shape"), constant(0))
    values = _contents(container.value)
    return None if values is None else wrapped(len(values), f"{container.label}_len", container.is_fixed)


def is_sequence(value: Any) -> bool:
    return issubclass(type(value), tuple | list) and type(value) is not Form


def is_table(value: Value) -> bool:
    """Whether the code itself says what is in it."""
    if isinstance(value, Known):
        return value.is_fixed and issubclass(type(value.value), _CONTAINERS)
    return isinstance(value, Items)


def is_mapping(table: Value) -> bool:
    if isinstance(table, Items):
        return not table.is_sequence
    return isinstance(table, Known) and table.is_fixed and issubclass(type(table.value), dict)


def token(value: Any) -> str | None:
    """A word for None, a string, a dtype or an enum's member. Two are equal if their words are."""
    kind = type(value)
    if value is None or kind is str:
        return str(value)
    if issubclass(kind, np.dtype):
        return str(value.name)
    if issubclass(kind, enum.Enum):
        return str(vars(value)["_name_"])
    if issubclass(kind, type):
        is_dtype = value.__module__.partition(".")[0] in ("numpy", "ml_dtypes", "jax")
        return str(value.__name__).rstrip("_") if is_dtype else None
    if kind.__name__ in ("dtype", "DType") and is_library(kind.__module__):
        return str(getattr(value, "name", value)).removeprefix("torch.")
    return None


def _contents(value: Any) -> Sequence[Any] | None:
    if type(value) is tuple:
        return value if len(value) <= MOST_ITEMS else None
    base: Any = next((kind for kind in _CONTAINERS if issubclass(type(value), kind)), None)
    if base is None or type(value) is Form or base.__len__(value) > MOST_ITEMS:
        return None
    values = list(base.__iter__(value))
    return sorted(values, key=_order) if base in (set, frozenset) else values


def _order(value: Any) -> tuple[Any, ...]:
    if type(value) is tuple:
        return (2, [_order(each) for each in value])
    return (0, value) if type(value) in (int, float, bool) else (1, token(value) or "")


def _of_form(form: Form, name: str) -> Any:
    match name:
        case "ndim":
            return len(form.shape)
        case "size":
            return math.prod(form.shape)
        case "shape" | "dtype" | "itemsize" | "requires_grad" if getattr(form, name) is not None:
            return getattr(form, name)
    return MISSING


def _form(value: Any) -> Form | None:
    kind = type(value)
    if kind is np.ndarray:
        strides = tuple(step // (value.itemsize or 1) for step in value.strides)
        return Form(value.shape, _dtype_name(value.dtype), value.itemsize, strides, value.flags.c_contiguous)
    package = str(kind.__module__).partition(".")[0]
    try:
        if package == "torch" and kind.__name__ in ("Tensor", "Parameter"):
            # The emulated device is a mode, which would see each of these reads.
            with sys.modules["torch"]._C.DisableTorchFunction():
                shape, name = tuple(value.shape), _dtype_name(value.dtype)
                return Form(
                    shape, name, value.itemsize, value.stride(), value.is_contiguous(), value.requires_grad
                )
        if package in _ARRAY_PACKAGES and hasattr(kind, "shape") and hasattr(kind, "dtype"):
            shape = tuple(value.shape)
            if all(type(size) is int for size in shape):
                return Form(shape, str(value.dtype.name), getattr(value.dtype, "itemsize", None))
    except (
        AttributeError,
        RuntimeError,
        TypeError,
        ValueError,
    ):  # It is sparse, nested, or of no known rank.
        return None
    return None


_DTYPE_NAMES: dict[Any, str] = {}


def _dtype_name(dtype: Any) -> str:
    if dtype not in _DTYPE_NAMES:
        _DTYPE_NAMES[dtype] = token(dtype) or ""
    return _DTYPE_NAMES[dtype]
