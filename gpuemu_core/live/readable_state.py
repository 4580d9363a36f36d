"""The state that some Python code can read: variables, attributes, containers and arrays."""

from __future__ import annotations

import collections
import contextvars
import dis
import functools
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.adapters.detect import closure_of
from gpuemu_core.live import frameworks, trees
from gpuemu_core.live.wrapper import original
from gpuemu_core.plugin.live import LiveAdapter

# The walk is paid for on the request's path. It takes the nearest values first.
_MOST_VALUES, _LONGEST = 3000, 1024
_ABSENT = object()
SCALARS = (int, float, bool, str, bytes)
# Methods that code calls without naming them.
_IMPLIED = ("forward", "call", "__call__", "__enter__", "__exit__", "__getattr__", "__getitem__", "__iter__")
_WRAPPERS: Sequence[tuple[Any, Sequence[str]]] = (
    (types.MethodType, ("__func__", "__self__")),
    (types.BuiltinFunctionType, ("__self__",)),
    (staticmethod | classmethod, ("__func__",)),
    (property, ("fget",)),
    (functools.cached_property, ("func",)),
    (functools.partial, ("func", "args", "keywords")),
)

Read = Callable[[], Mapping[Any, Any]]


@dataclass(frozen=True)
class Place:
    read: Read
    # The names under which code finds a container; empty if it needs none. None where the keys are the names.
    names: set[str] | None = None


class ReadableState:
    """Follows only the names that the code mentions, and never looks into a framework or the standard library."""

    def __init__(self, roots: Iterable[Any], *, logs: bool) -> None:
        """Without `logs`, lists and random streams are left out: a reference may keep its own."""
        self.places: list[Place] = []
        self.arrays: list[tuple[Any, LiveAdapter]] = []
        self._logs, self._adapters = logs, frameworks.adapters()
        self._seen: dict[int, tuple[Any, set[str]]] = {}
        self._mentioned = set(_IMPLIED)
        self._spaces: list[Read] = []
        self._waiting: collections.deque[tuple[Any, set[str]]] = collections.deque()
        for root in roots:
            self._add(root, ())
        while self._waiting:
            while self._waiting:
                value, names = self._waiting.popleft()
                for part in self._parts(value, names):
                    self._add(part, names)
            for space in self._spaces if len(self._seen) < _MOST_VALUES else ():
                self._add_named(_named(self._mentioned, space))
        self._spaces += [lambda: os.environ] * bool(self._mentioned & {"environ", "getenv"})
        self.places += [Place(functools.partial(_named, self._mentioned, space)) for space in self._spaces]

    def _add(self, value: Any, names: Iterable[str]) -> None:
        if value is None or type(value) in SCALARS:
            return
        if id(value) in self._seen:
            if known := self._seen[id(value)][1]:
                known.update(names)
        elif len(self._seen) < _MOST_VALUES:
            self._seen[id(value)] = entry = value, set(names)
            self._waiting.append(entry)

    def _add_named(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._add(value, (name,))

    def _watch(self, read: Read, names: set[str]) -> Iterable[Any]:
        self.places.append(Place(read, names))
        return read().values()

    def _parts(self, value: Any, names: set[str]) -> Iterable[Any]:
        kind = type(value)
        if (adapter := frameworks.owner(kind)) is not None:
            if not adapter.is_tracer(kind) and adapter.revision(value) is not None:
                self.arrays.append((value, adapter))
            return ()
        if kind is types.CodeType:
            self._mentioned |= mentioned_in(value)
            return [sys.modules.get(name) for name in _imports(value)]
        if kind is types.FunctionType:
            return self._of_function(original(value))
        if issubclass(kind, types.ModuleType):
            return self._of_module(value)
        if issubclass(kind, type):
            own = [base for base in value.__mro__ if not trees.is_library(base.__module__)]
            self._spaces += [functools.partial(vars, value)] * (value in own)
            return own
        if issubclass(kind, tuple | frozenset):
            return value if len(value) <= _LONGEST else ()
        if issubclass(kind, dict | list | set | collections.deque):
            read = functools.partial(_contents, value)
            return self._watch(read, names) if self._logs or issubclass(kind, dict) else read().values()
        return self._of_object(value, names)

    def _of_function(self, function: Any) -> Iterator[Any]:
        if not isinstance(function, types.FunctionType):
            yield function
            return
        yield vars(function).get("__wrapped__")
        if trees.is_library(
            function.__globals__.get("__name__")
        ):  # It may be a decorator round the program's.
            inside = closure_of(function).values()
            yield from (part for part in inside if isinstance(part, types.FunctionType))
            return
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        self.places.append(Place(functools.partial(trees.variables_of, function)))
        self._add_named(trees.variables_of(function))
        self._spaces += [functools.partial(vars, function)] * bool(vars(function))

    def _of_module(self, module: types.ModuleType) -> Iterable[Any]:
        name = vars(module).get("__name__")
        if module is random:
            return [vars(random)["_inst"]]
        if name in ("numpy", "numpy.random") and self._logs:
            mentioned = self._mentioned
            self._watch(lambda: _numpy_stream() if "random" in mentioned else {}, {"random"})
        if not trees.is_library(name):
            self._spaces.append(functools.partial(vars, module))
        return ()

    def _of_object(self, value: Any, names: set[str]) -> Iterable[Any]:
        kind: Any = type(value)
        if wrapped := next((parts for base, parts in _WRAPPERS if issubclass(kind, base)), None):
            return [getattr(value, part) for part in wrapped]
        if kind is contextvars.ContextVar:
            return self._watch(lambda: {0: value.get(_ABSENT)}, names)
        if kind is random.Random:
            return self._watch(lambda: {0: hash(value.getstate()[1])}, names) if self._logs else ()
        if expanded := next(filter(None, (adapter.expand(value) for adapter in self._adapters)), None):
            return [kind, *expanded[0].values()]
        is_own = not trees.is_library(kind.__module__)
        if slots := trees.slots_of(kind) if is_own else ():
            self._spaces.append(lambda: {name: getattr(value, name, _ABSENT) for name in slots})
        if not kind.__dictoffset__ and not issubclass(kind, threading.local):
            return [kind]
        if hasattr(kind, "forward"):  # A framework's own code reads a layer's weights.
            return [kind, *self._watch(lambda: _contents(vars(value)), names)]
        if is_own or issubclass(kind, threading.local) or trees.is_plain(kind):
            self._spaces.append(functools.partial(vars, value))
        # The second is the body of a torch custom operator.
        return [kind, vars(value).get("__wrapped__"), vars(value).get("_init_fn")]


@functools.lru_cache(maxsize=4096)
def mentioned_in(code: types.CodeType) -> frozenset[str]:
    """Text counts too, for `getattr` and the environment."""
    texts = [part for part in code.co_consts if isinstance(part, str) and part.isidentifier()]
    inner = [mentioned_in(part) for part in code.co_consts if isinstance(part, types.CodeType)]
    return frozenset([*code.co_names, *texts]).union(*inner)


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType) -> list[str]:
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    return [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]


def _named(mentioned: set[str], space: Read) -> Mapping[str, Any]:
    found = space()
    return {name: found.get(name) for name in sorted(mentioned.intersection(found))}


def _contents(container: Any) -> Mapping[Any, Any]:
    if len(container) > _LONGEST:
        return {"length": len(container)}
    return dict(dict.items(container)) if isinstance(container, dict) else dict(enumerate(container))


def _numpy_stream() -> Mapping[str, Any]:
    state: Any = np.random.get_state(legacy=False)
    return {name: np.asarray(part).tobytes() for name, part in state["state"].items()}
