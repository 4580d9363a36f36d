"""Finding the arrays inside arguments, and building the same arguments again round other arrays.

A reference runs later and on another thread, so it gets copies of whatever the program could change in the
meantime, or the reference could change under the program: containers, objects and a twin's variables.
"""

from __future__ import annotations

import collections
import dataclasses
import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_core.adapters.detect import closure_of
from gpuemu_core.live import frameworks
from gpuemu_core.live.wrapper import original
from gpuemu_core.plugin.live import LiveAdapter, Unchecked

_MOST_NODES = 100_000
_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_CLOSED = frozenset({"jax", "jaxlib", "keras", "numpy", "tensorflow", "triton", *sys.stdlib_module_names})
_PLAIN_BASES = ("object", "ABC", "Generic", "Protocol", "Namespace", "SimpleNamespace")

_CACHED: Any = type(functools.cache(abs))

Parts = Mapping[Any, Any]


@dataclass(eq=False)
class Leaf:
    path: str
    array: Any
    adapter: LiveAdapter
    index: int


@dataclass(eq=False)
class _Node:
    # An empty object comes first where there can be one, so that cycles close.
    start: Callable[..., Any] | None
    finish: Callable[[Any, Parts], Any]
    parts: dict[Any, Any] = field(default_factory=dict)
    needs: Sequence[_Node] = ()  # what `start` takes


class Tree:
    def __init__(self, *, objects: bool = True, functions: bool = False) -> None:
        """With `functions`, the variables that Python functions refer to are opened too."""
        self.leaves: list[Leaf] = []
        # What a copy still shares with the program: whatever was not opened, classes, and functions' code.
        self.shared: list[Any] = []
        self._objects, self._functions = objects, functions
        self._known: dict[int, Any] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._home: object = None
        # Functions share these, so that each sees what another assigns.
        self._scope = _Node(dict, _update)
        self._cells: dict[int, _Node] = {}
        self._adapters = frameworks.adapters()

    def add(self, value: Any, path: str) -> Any:
        """A template of the value, for `build`."""
        if type(value) in _ATOMS:
            return value
        if id(value) in self._known:
            return self._known[id(value)]
        if len(self._alive) > _MOST_NODES:
            raise Unchecked("too large")
        self._alive.append(value)
        adapter = frameworks.owner(type(value))
        if adapter is not None and (real := adapter.as_real(value)) is not None:
            node = self._known[id(value)] = _Node(None, lambda _, made: adapter.as_complex(made["_"]))
            node.parts = {"_": self.add(real, path)}
            return node
        if adapter is not None:
            leaf = self._known[id(value)] = Leaf(path, value, adapter, len(self.leaves))
            self.leaves.append(leaf)
            return leaf
        if (opened := self._open(value)) is None:
            self.shared.append(value)
            return value
        self.shared.append(value.__code__ if isinstance(value, types.FunctionType) else type(value))
        node = self._known[id(value)] = _Node(opened.start, opened.finish, needs=opened.needs)
        node.parts = {key: self.add(part, _joined(path, key)) for key, part in opened.parts.items()}
        return node

    def adopt(self, function: Any) -> None:
        """Open the functions of this one's module. Others are libraries, and are left as they are."""
        while not isinstance(function, types.FunctionType) and function is not None:
            inner = (getattr(function, name, None) for name in ("__func__", "func", "forward"))
            function = next(filter(callable, inner), None)
        home = self._home = getattr(original(function), "__globals__", None)
        self._scope.start = dict(home or {}).copy

    def let_go(self) -> None:
        self._known.clear()
        self._alive.clear()
        self.shared.clear()

    def _open(self, value: Any) -> _Node | None:
        if isinstance(value, types.ModuleType):
            return None
        if type(value) not in (tuple, list, dict):
            expansions = (adapter.expand(value) for adapter in self._adapters)
            if (expanded := next(filter(None, expansions), None)) is not None:
                return _Node(None, lambda _, made: expanded[1](made), dict(expanded[0]))
        if isinstance(value, types.FunctionType):
            return self._open_function(value) if self._functions else None
        if self._functions and isinstance(value, _CACHED):
            # A cache would hand what is made for a reference, in float64, to the program.
            return _Node(None, lambda _, made: made["_"], {"_": value.__wrapped__})
        return _open_container(value) or (_open_object(value) if self._objects else None)

    def _cell_for(self, cell: types.CellType) -> _Node:
        return self._cells.setdefault(id(cell), _Node(types.CellType, lambda shell, made: None))

    def _open_function(self, function: Any) -> _Node | None:
        twin = frameworks.eager_twin(original(function))
        inner: Any = twin[0] if twin else original(function)
        if inner is not function:
            return _Node(None, lambda _, made: made["_"], {"_": inner})
        return _open_function(inner, self._scope, self._cell_for) if inner.__globals__ is self._home else None


def build(template: Any, arrays: Sequence[Any], made: dict[int, Any] | None = None) -> Any:
    """`arrays` holds one value for each of the tree's leaves."""
    if isinstance(template, Leaf):
        return arrays[template.index]
    if not isinstance(template, _Node):
        return template
    made = {} if made is None else made
    if id(template) in made:
        return made[id(template)]
    shell = None
    if template.start is not None:
        shell = made[id(template)] = template.start(*(build(each, arrays, made) for each in template.needs))
    parts = {key: build(part, arrays, made) for key, part in template.parts.items()}
    finished = template.finish(shell, parts)
    return made.setdefault(id(template), finished)


def arrays_in(value: Any) -> list[Any]:
    """Those in containers and in a framework's modules. No plain object is opened."""
    tree = Tree(objects=False)
    tree.add(value, "")
    return [leaf.array for leaf in tree.leaves]


def results(value: Any, path: str = "output", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The arrays and numbers that a function returned, in order. Inside an object, only arrays count."""
    if (adapter := frameworks.owner(type(value))) is not None:
        real = adapter.as_real(value)
        yield path, value if real is None else real
    elif isinstance(value, int | float | np.bool_ | np.number):
        yield path, value
    elif isinstance(value, Mapping | tuple | list) and depth < 32:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from results(part, _joined(path, key), depth + 1)
    elif type(value) not in _ATOMS:
        tree = Tree()
        tree.add(value, path)
        yield from ((leaf.path, leaf.array) for leaf in tree.leaves)


def is_library(module: object) -> bool:
    top = str(module).partition(".")[0]
    return top in _CLOSED or top == "torch" or top.startswith("gpuemu")


def slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _joined(path: str, key: object) -> str:
    if key in ("_", "_parameters", "_buffers", "_modules"):
        return path
    return f"{path}_{key}" if path and isinstance(key, str | int) else path or str(key)


def _open_container(value: Any) -> _Node | None:
    kind: Any = type(value)
    if isinstance(value, tuple):
        make = getattr(kind, "_make", kind)
        is_flat = all(type(part) in _ATOMS for part in value)
        return None if is_flat else _Node(None, lambda _, made: make(made.values()), dict(enumerate(value)))
    if kind in (list, collections.deque):
        start: Any = functools.partial(collections.deque, maxlen=value.maxlen) if kind is not list else list
        return _Node(start, lambda shell, made: shell.extend(made.values()), dict(enumerate(value)))
    if isinstance(value, dict) and dataclasses.is_dataclass(value):
        return _Node(None, lambda _, made: kind(**made), dict(value))
    if isinstance(value, dict):
        factory = [value.default_factory] if isinstance(value, collections.defaultdict) else []
        return _Node(lambda: kind.__new__(kind) if not factory else kind(*factory), _update, dict(value))
    if kind is set:
        return _Node(set(value).copy, lambda shell, made: None)
    if isinstance(value, types.MethodType):
        parts = {"_": value.__self__, "function": value.__func__}
        return _Node(None, lambda _, made: types.MethodType(made["function"], made["_"]), parts)
    if isinstance(value, functools.partial):
        parts = {"_": value.func, "args": value.args, "keywords": value.keywords}
        return _Node(None, lambda _, made: kind(made["_"], *made["args"], **made["keywords"]), parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [*(each.name for each in dataclasses.fields(value)), *getattr(value, "__dict__", ())]
        parts = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return _Node(lambda: object.__new__(kind), _set_attributes, parts)
    return None


def _open_object(value: Any) -> _Node | None:
    kind: Any = type(value)
    if not is_plain(kind) or not isinstance(getattr(value, "__dict__", None), dict):
        return None
    return _Node(
        lambda: kind() if kind is types.SimpleNamespace else object.__new__(kind), _fill, vars(value).copy()
    )


@functools.lru_cache(maxsize=4096)
def is_plain(kind: type) -> bool:
    """Whether a copy of its `__dict__` is a copy of the object, and harmless to throw away."""
    if issubclass(kind, type | enum.Enum) or hasattr(kind, "__del__"):
        return False
    for base in kind.__mro__:
        top = str(base.__module__).partition(".")[0]
        is_foreign = top in _CLOSED or top.startswith("gpuemu") or vars(base).get("__slots__")
        is_native = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if (is_foreign or is_native) and base.__name__ not in _PLAIN_BASES:
            return False
    return True


def _open_function(
    function: types.FunctionType, shared: _Node, cell_for: Callable[[types.CellType], _Node]
) -> _Node:
    code = function.__code__
    defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    parts = variables_of(function) | defaults

    def start(variables: dict[str, Any], *cells: types.CellType) -> types.FunctionType:
        copy = types.FunctionType(code, variables, function.__name__, None, cells)
        vars(copy).update(vars(function))
        return copy

    def finish(copy: types.FunctionType, made: Parts) -> None:
        cells = dict(zip(code.co_freevars, copy.__closure__ or (), strict=True))
        for name, value in made.items():
            if name in cells:
                cells[name].cell_contents = value
            elif name in ("__defaults__", "__kwdefaults__"):
                setattr(copy, name, value)
            else:
                copy.__globals__[name] = value

    return _Node(start, finish, parts, [shared, *map(cell_for, function.__closure__ or ())])


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _globals_of(function.__code__) if name in scope} | closure_of(
        function
    )


@functools.lru_cache(maxsize=4096)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    inner = [
        name for part in code.co_consts if isinstance(part, types.CodeType) for name in _globals_of(part)
    ]
    return tuple(dict.fromkeys(loaded + inner))


def _update(shell: Any, made: Parts) -> None:
    base = collections.OrderedDict if isinstance(shell, collections.OrderedDict) else dict
    for key, value in made.items():
        base.__setitem__(shell, key, value)


def _fill(shell: Any, made: Parts) -> None:
    vars(shell).update(made)


def _set_attributes(shell: Any, made: Parts) -> None:
    for name, value in made.items():
        object.__setattr__(shell, name, value)
