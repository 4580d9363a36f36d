"""From a call's functions, objects and arrays to data. No element of an array is part of that data."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import keyword
import linecache
import math
import re
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.infer.signatures import identifier
from gpuemu_core.live import frameworks, trees
from gpuemu_core.live.saved import names
from gpuemu_core.live.saved.savers import savers
from gpuemu_core.live.wrapper import original
from gpuemu_core.model import saved as data
from gpuemu_core.model.layouts import Layout
from gpuemu_core.model.saved import (
    Array,
    Bound,
    Input,
    Instance,
    Items,
    Missing,
    Named,
    Special,
    Table,
    Value,
)
from gpuemu_core.plugin.live import Fetch, Form, Unchecked
from gpuemu_core.plugin.saving import Unsaved

_MOST_VALUES = 200_000
_MOST_SIZES = 8  # A short tuple of integers is a shape or a stride. A longer one may be a user's tokens.
_WORD = re.compile(r"[\w.-]{0,64}", re.ASCII)
# How much more memory than its elements an input may span before it is saved as dense.
_SPARSEST, _SMALL = 8, 1 << 20


@dataclass(frozen=True, eq=False)
class Slot:
    """What is known of one of a call's arrays."""

    form: Form
    is_weight: bool = False
    is_numpy: bool = False
    fetch: Fetch | None = None  # called only for a snapshot
    array: Any = None  # the program's own, if it is being kept anyway


@dataclass(frozen=True)
class Reading:
    """The part of the argument `name` that a path leads to."""

    name: str
    root: Any
    path: str


def slot_for(array: Any) -> Slot:
    """It keeps the array, and reads it when it is asked."""
    adapter = frameworks.owner(type(array)) or frameworks.NUMPY
    is_numpy, is_weight = adapter is frameworks.NUMPY, adapter.is_weight(array)
    return Slot(adapter.form(array), is_weight, is_numpy, lambda: adapter.snapshot(array, {})(), array)


def number(value: float) -> Value:
    return value if math.isfinite(value) else Special(str(value))  # type: ignore[arg-type]


class Describer:
    def __init__(
        self,
        framework: str = "torch",
        *,
        keeps_values: bool = False,
        copied: Mapping[int, Slot] | None = None,
    ) -> None:
        """`copied` has the slots of arrays that were copied at the call, by their identity."""
        self.inputs: list[Input] = []
        self.slots: list[Slot] = []
        self.local: list[Any] = []  # what each `Missing.local` stands for
        self.loaded: dict[str, Any] = {}  # and each `Named`
        self._framework, self._copied = framework, copied or {}
        self._indices: dict[int, tuple[int, Any]] = {}
        self._open: dict[int, None] = {}
        self._files: set[str] = set()  # whose string literals may be kept
        self._names: set[str] = set()
        self._count = 0
        self.keeps_values = keeps_values

    def describe(self, value: Any, path: str = "") -> Value:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise Unsaved("it holds too many objects")
        if value is None or type(value) in (bool, int):
            return value  # type: ignore[no-any-return]
        if type(value) is float:
            return number(value)
        if type(value) is str:
            return value if self._may_keep(value) else Missing("text")
        if isinstance(value, data.Data):
            return value  # type: ignore[return-value]
        if isinstance(value, Reading):
            return data.Read(self.describe(value.root, value.name), value.path)
        if value is Ellipsis:
            return Special("...")
        if isinstance(value, Slot | np.number | np.bool_) or frameworks.owner(type(value)):
            try:
                return Array(self.index_of(value, path))
            except Unchecked as reason:
                return Missing(f"an array ({reason})")
        if id(value) in self._open or len(self._open) > data.MOST_DEPTH // 2:
            return Missing("an object that holds itself")
        self._open[id(value)] = None
        try:
            return self._opened(original(value), path)
        finally:
            del self._open[id(value)]

    def index_of(self, array: Any, path: str = "constant", *, is_weight: bool = False) -> int:
        """Of an array, or of a Slot."""
        if id(array) not in self._indices:
            slot = array if isinstance(array, Slot) else self._copied.get(id(array))
            slot = slot or slot_for(np.asarray(array) if isinstance(array, np.generic) else array)
            slot = dataclasses.replace(slot, is_weight=True) if is_weight else slot
            self._indices[id(array)] = len(self.inputs), array  # which keeps its id from being used again
            self.inputs.append(self._input(slot, path))
            self.slots.append(slot)
        return self._indices[id(array)][0]

    def _input(self, slot: Slot, path: str) -> Input:
        form, name = slot.form, identifier(path or "x")[-200:]
        if name in self._names or keyword.iskeyword(name) or not name.isidentifier():
            name = f"_{name}_{len(self.inputs)}"
        self._names.add(name)
        strides = form.strides
        if strides is not None:
            span = Layout(form.shape, strides).extent
            if min(strides, default=0) < 0 or span > _SPARSEST * math.prod(form.shape) + _SMALL:
                strides = None
        is_plain = slot.is_numpy and self._framework == "torch"
        place: Any = "numpy" if is_plain else "host" if form.device == "cpu" else "device"
        return Input(name, tuple(form.shape), form.dtype, strides, place, slot.is_weight)

    def name_of(self, value: Any) -> Named | None:
        self._note_file(value)
        if (target := names.target_of(value)) is None:
            return None
        self.loaded[target] = value
        return Named(target)

    def _opened(self, value: Any, path: str) -> Value:
        for saver in savers():
            if (own := saver.described(value, self, path)) is not None:
                return own
        if type(value) in (list, tuple, set, slice):
            return self._items(value, path)
        if type(value) in (dict, collections.OrderedDict):
            if not all(type(key) is str and _WORD.fullmatch(key) for key in value):
                return Missing("a dict whose keys are not names")
            return Table(self._parts(value, path))
        if isinstance(value, types.MethodType):
            return Bound(self.describe(value.__func__), [self.describe(value.__self__, path or "self")])
        if isinstance(value, functools.partial):
            args = [self.describe(each, path) for each in value.args]
            return Bound(self.describe(value.func), args, self._parts(value.keywords, path))
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return Instance(self.describe(type(value)), self._parts(value._asdict(), path))
        is_code = inspect.isroutine(value) or isinstance(value, type)
        if not is_code and (state := _state_of(value)) is not None:
            kind, methods = self.describe(type(value)), _methods_of(value, state)
            rest = {name: part for name, part in state.items() if name not in methods}
            return Instance(kind, self._parts(rest, path), self._parts(methods, path))
        return self._named(value, is_code)

    def _named(self, value: Any, is_code: bool) -> Value:
        if (named := self.name_of(value)) is not None:
            return named
        if not is_code and not callable(value):
            return Missing(f"a {type(value).__name__}")
        self.local.append(value)
        code = getattr(value, "__code__", None)
        name = code.co_qualname if code else getattr(value, "__qualname__", type(value).__name__)
        return Missing(f"{name}, which is not at the top level of a file"[-300:], len(self.local) - 1)

    def _items(self, value: Any, path: str) -> Value:
        items = [value.start, value.stop, value.step] if isinstance(value, slice) else list(value)
        numbers = [item for item in items if type(item) in (int, float)]
        if numbers and not self.keeps_values and not isinstance(value, slice):
            is_sizes = len(numbers) <= _MOST_SIZES and all(type(each) is int for each in numbers)
            if type(value) is not tuple or not (is_sizes or len(numbers) < min(len(items), _MOST_SIZES)):
                return Missing("a list of numbers")
        kind: Any = type(value).__name__
        return Items(kind, [self.describe(item, f"{path}_{at}") for at, item in enumerate(items)])

    def _parts(self, parts: Mapping[str, Any], path: str) -> dict[str, Value]:
        def joined(key: str) -> str:
            return path if key in ("_parameters", "_buffers", "_modules") else f"{path}_{key}".lstrip("_")

        return {key: self.describe(part, joined(key)) for key, part in list(parts.items())}

    def _note_file(self, value: Any) -> None:
        for each in getattr(value, "__mro__", [value]):
            try:
                self._files.add(inspect.getfile(inspect.unwrap(each)))
            except (TypeError, OSError, ValueError):
                continue

    def _may_keep(self, text: str) -> bool:
        """A setting stands in the source that reads it. Other text may be a user's."""
        if not _WORD.fullmatch(text):
            return False
        lines: Iterable[str] = (line for file in self._files for line in linecache.getlines(file))
        return self.keeps_values or any(f'"{text}"' in line or f"'{text}'" in line for line in lines)


def _methods_of(owner: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    methods = {}
    for name, part in state.items():
        if isinstance(part, types.MethodType) and part.__self__ is owner:
            methods[name] = part.__func__
        elif isinstance(part, functools.partial) and list(map(id, part.args)) == [id(owner)]:
            methods[name] = functools.partial(part.func, **part.keywords)
    return methods


def _state_of(value: Any) -> Mapping[str, Any] | None:
    for saver in savers():
        if (state := saver.state_of(value)) is not None:
            return state
    kind: Any = type(value)
    if trees.is_plain(kind) and isinstance(getattr(value, "__dict__", None), dict):
        return {name: part for name, part in vars(value).items() if not name.startswith("__gpuemu")}
    if dataclasses.is_dataclass(value) and not isinstance(value, dict):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return None
