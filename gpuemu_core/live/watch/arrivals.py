"""Running code once the program has imported a module, at a moment when it is safe to load a framework.

`torch.nn.functional` is complete long before `torch` is, and `triton` in the middle of `torch._dynamo`. Checking
either imports more of torch, which would be circular then. So a callback waits until its thread has left the
imports of all that gpuemu itself is made of.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]

FRAMEWORKS = ("torch", "triton", "jax", "tensorflow")
_FOUNDATIONS = frozenset((*FRAMEWORKS, "jaxlib", "keras", "numpy", "scipy", "ml_dtypes", "sympy", "gpuemu"))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.due: list[tuple[str, Callback]] = []
        self.is_calling = False
        self.finding: set[str] = set()


_thread = _Thread()
_awaited: list[tuple[str, Callback, set[str]]] = []  # with the modules that each has been given


def on_arrival(pattern: str, callback: Callback) -> None:
    """Calls back once for each module that matches, inside the user's import statement: it must not raise."""
    _awaited.append((pattern, callback, set()))
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for name in [name for name in list(sys.modules) if _matches(name, pattern)]:
        if is_loading(spec := getattr(sys.modules.get(name), "__spec__", None)):
            _when_loaded(spec, functools.partial(_arrived, name))
        else:
            _arrived(name)


def is_foundation(name: str) -> bool:
    package = name.partition(".")[0]
    return package in _FOUNDATIONS or package.startswith("gpuemu_")


def _matches(name: str, pattern: str) -> bool:
    """`*:softmax` means the program's own, and not torch's."""
    if pattern.startswith("*") and (is_foundation(name) or name.partition(".")[0] in sys.stdlib_module_names):
        return False
    return fnmatchcase(name, pattern)


def _arrived(name: str) -> None:
    if sys.modules.get(name) is None:  # its import failed, and may be tried again
        return
    for pattern, callback, given in list(_awaited):
        if name not in given and _matches(name, pattern):
            given.add(name)
            _thread.due.append((name, callback))
    _call_back(name)


def _call_back(loaded: str) -> None:
    if _thread.is_calling or not _thread.due:
        return
    if unfinished := [spec for spec in _loading() if is_foundation(spec.name)]:
        _when_loaded(unfinished[-1], functools.partial(_call_back, unfinished[-1].name))
        return
    parent, _, child = loaded.rpartition(".")
    if isinstance(sys.modules.get(parent), ModuleType) and loaded in sys.modules:
        vars(sys.modules[parent]).setdefault(child, sys.modules[loaded])  # Python does so only after this
    _thread.is_calling = True
    try:
        while _thread.due:
            name, callback = _thread.due.pop(0)
            if (module := sys.modules.get(name)) is not None:  # it may have put another object in its place
                callback(module)
    finally:
        _thread.is_calling = False


def _loading() -> Iterator[ModuleSpec]:
    """In this thread, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        spec: Any = frame.f_globals.get("__spec__") if frame.f_code.co_name == "<module>" else None
        if is_loading(spec):
            yield spec
        frame = frame.f_back


def is_loading(spec: object) -> bool:
    return isinstance(spec, ModuleSpec) and getattr(spec, "_initializing", False)


def _when_loaded(spec: Any, callback: Callable[[], None]) -> None:
    """It is too late to wrap this module's loader. But the last thing that an import does is to clear a flag."""
    kind = type(spec)

    def set_attribute(spec: Any, name: str, value: object) -> None:
        object.__setattr__(spec, name, value)
        if name == "_initializing" and not value:
            spec.__class__ = kind
            for each in vars(spec).pop("_gpuemu_callbacks"):
                each()

    if "_gpuemu_callbacks" not in vars(spec):
        spec._gpuemu_callbacks = []
        spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})
    spec._gpuemu_callbacks.append(callback)


class _Finder:
    """Hands a module to wrapt, which is not imported until then: it would double Python's start-up time."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _thread.finding or name in sys.modules or name.partition(".")[0] == "wrapt":
            return None
        if not any(_matches(name, pattern) for pattern, _, _ in _awaited):
            return None
        if any(spec.name == "wrapt" for spec in _loading()):  # one of its own imports
            return None
        _thread.finding.add(name)
        try:
            from wrapt import register_post_import_hook

            register_post_import_hook(lambda _: _arrived(name), name)
            return importlib.util.find_spec(name)
        finally:
            _thread.finding.discard(name)


_FINDER = _Finder()
