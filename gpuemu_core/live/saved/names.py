"""The name under which another process finds a user's function or class."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.live import trees
from gpuemu_core.live.saved.savers import savers
from gpuemu_core.live.wrapper import original
from gpuemu_core.project import targets

_SCRIPTS = ("__main__", "__mp_main__")


def target_of(value: Any) -> str | None:
    """A patch is named where it is defined, since the place that it was put in will not have it again."""
    if not _may_be_named(value):
        return None
    for module, path in _places(value):
        source = source_of(module)
        if source and _unwrapped(_follow(module, path)) is value and is_defined_on_import(module, path):
            return f"{source}:{path}"
    return None


def load(target: str) -> Any:
    source, _, path = target.rpartition(":")
    module = import_source(source)
    if (found := _unwrapped(_follow(module, path))) is None:
        raise UsageError(f"{source} has no {path}")
    if not _may_be_named(found):
        raise UsageError(f"a record may not name {target}")
    return found


def import_source(source: str) -> types.ModuleType:
    is_standard = not targets.is_file_target(source) and source.partition(".")[0] in sys.stdlib_module_names
    if not source or is_standard or source.endswith("__main__"):
        raise UsageError(f"a record may not name the module {source!r}")
    return targets.load_module(source)


def source_of(module: types.ModuleType | None) -> str | None:
    file = targets.file_of(module)
    if module is None or not file or not file.endswith(".py") or not Path(file).is_file():
        return None
    is_installed = "-packages" in file and module.__name__ not in _SCRIPTS
    return module.__name__ if is_installed else targets.portable(Path(file))


def is_defined_on_import(module: types.ModuleType, path: str) -> bool:
    """What a script makes under its `__main__` guard is not."""
    return module.__name__ not in _SCRIPTS or path.partition(".")[0] in _unguarded_names(
        str(targets.file_of(module))
    )


def _may_be_named(value: Any) -> bool:
    home = getattr(value, "__module__", None) or type(value).__module__
    if trees.is_library(home):
        return any(saver.admits(value) for saver in savers())
    return callable(value) or isinstance(value, enum.Enum) or hasattr(type(value), "run")


def _places(value: Any) -> Iterator[tuple[Any, str]]:
    if isinstance(value, enum.Enum):
        yield sys.modules.get(type(value).__module__), f"{type(value).__qualname__}.{value.name}"
        return
    homes = [sys.modules.get(str(getattr(value, "__module__", None))), sys.modules.get("__main__")]
    if isinstance(value, types.FunctionType):
        homes.insert(0, sys.modules.get(str(value.__globals__.get("__name__"))))
        yield homes[0], value.__code__.co_qualname
    yield homes[-2], str(getattr(value, "__qualname__", ""))
    for home in filter(None, homes):
        yield from ((home, name) for name, member in list(vars(home).items()) if _unwrapped(member) is value)


def _follow(holder: Any, path: str) -> Any:
    for name in path.split("."):
        found = inspect.getattr_static(holder, name, None)
        holder = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    return holder


def _unwrapped(value: Any) -> Any:
    """Without gpuemu's own function or proxy round it."""
    is_proxy = type(value).__module__.startswith("gpuemu_core.live") and "__wrapped__" in vars(value)
    return original(value.__wrapped__ if is_proxy else value)


@functools.cache
def _unguarded_names(file: str) -> frozenset[str]:
    def bound(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif not (isinstance(node, ast.If) and "__main__" in ast.dump(node.test)):
            for child in ast.iter_child_nodes(node):
                yield from bound(child)

    try:
        return frozenset(bound(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # It is being edited.
        return frozenset()
