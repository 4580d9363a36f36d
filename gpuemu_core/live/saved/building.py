"""From data back to a call's functions and arguments."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any, NoReturn

from gpuemu_core.base.errors import UsageError
from gpuemu_core.live import mapping, trees
from gpuemu_core.live.saved import names
from gpuemu_core.live.saved.savers import saver_for, savers
from gpuemu_core.model import saved as data
from gpuemu_core.model.saved import Call, Value

_CONTAINERS: Mapping[str, Any] = {"list": list, "tuple": tuple, "set": set, "slice": lambda x: slice(*x)}


class LeftOut:
    """Stands for what a record does not hold. Code that looks at it would go another way, so that raises."""

    __slots__ = ("_what",)

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"the record leaves out {self._what}")

    __bool__ = __eq__ = __ne__ = __call__ = __iter__ = __len__ = __getitem__ = __str__ = _refuse
    __hash__ = _refuse


class Builder:
    def __init__(
        self, device: str, loaded: Mapping[str, Any] | None = None, local: Sequence[Any] = ()
    ) -> None:
        """The process that saves a call gives what it has of `Named` and `Missing` values."""
        self._device, self._loaded, self._local = device, dict(loaded or {}), local
        self._programs: dict[int, tuple[Any, Value]] = {}

    def load(self, value: Any) -> None:
        """Imports all that it names."""
        for named in data.find(data.Named, value):
            self.build(named)
        for source in {each for graph in data.find(data.Graph, value) for each in graph.imports}:
            if source not in self._loaded:
                self._loaded[source] = names.import_source(source)

    def call(self, call: Call, arrays: Sequence[Any]) -> tuple[Any, list[Any], dict[str, Any]]:
        args = [self.build(each, arrays) for each in call.args]
        return self.build(call.function, arrays), args, self.table(call.kwargs, arrays)

    def table(self, values: Mapping[str, Value], arrays: Sequence[Any]) -> dict[str, Any]:
        return {name: self.build(each, arrays) for name, each in values.items()}

    def build(self, value: Value, arrays: Sequence[Any] = ()) -> Any:
        """Raises UsageError for what cannot be loaded, or may not be."""
        match value:
            case data.Array(index):
                return arrays[index]
            case data.Special(name):
                return ... if name == "..." else float(name)
            case data.Items(kind, items):
                return _CONTAINERS[kind]([self.build(each, arrays) for each in items])
            case data.Table(parts):
                return self.table(parts, arrays)
            case data.Named(target):
                if target not in self._loaded:
                    self._loaded[target] = names.load(target)
                return self._loaded[target]
            case data.Instance(kind, state, methods):
                return _instance(self.build(kind), self.table(state, arrays), self.table(methods, arrays))
            case data.Bound(function, args, kwargs):
                inner, given, keywords = self.call(Call(function, args, kwargs), arrays)
                is_method = len(given) == 1 and given[0] is not None and not keywords
                return (
                    MethodType(inner, *given) if is_method else functools.partial(inner, *given, **keywords)
                )
            case data.Read(root, path):
                return mapping.follow(self.build(root, arrays), path)
            case data.Missing(what, local):
                return self._local[local] if local is not None and local < len(self._local) else LeftOut(what)
            case (
                data.Constant()
                | data.Graph()
                | data.Compiled()
                | data.Launch()
                | data.Program()
                | data.View()
            ):
                return self._own(value, arrays)
            case data.Use():
                raise UsageError("a graph's value is used outside the graph")
        return value

    def _own(self, value: Any, arrays: Sequence[Any]) -> Any:
        """Compiled once, unless it holds arrays."""
        if id(value) in self._programs:
            return self._programs[id(value)][0]
        built = saver_for(value.framework).built(value, lambda part: self.build(part, arrays), self._device)
        if not any(data.find(data.Array, value)):
            self._programs[id(value)] = built, value
        return built


def _instance(kind: Any, state: Mapping[str, Any], methods: Mapping[str, Any]) -> Any:
    if isinstance(kind, LeftOut):
        return kind
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, state.values())
    if not isinstance(kind, type) or not (trees.is_plain(kind) or dataclasses.is_dataclass(kind)):
        raise UsageError(f"a {getattr(kind, '__name__', 'value')} cannot be made from its attributes")
    made: Any = object.__new__(kind)
    for saver in savers():
        saver.initialise(made)
    for name, part in {**state, **{name: MethodType(each, made) for name, each in methods.items()}}.items():
        if hasattr(made, "__dict__"):
            vars(made)[name] = part
        else:
            object.__setattr__(made, name, part)
    return made
