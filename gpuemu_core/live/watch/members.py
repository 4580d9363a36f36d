"""Finding what an entry's path names in a module."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.live.watch.entries import Entry, has_wildcard


@dataclass(frozen=True, eq=False)
class Member:
    path: str  # without wildcards
    holder: Any
    name: Any  # an attribute of the holder, or a key
    is_key: bool
    value: Any

    @property
    def is_inherited(self) -> bool:
        return isinstance(self.holder, type) and self.name not in vars(self.holder)


def find(entry: Entry, module: ModuleType) -> list[Member]:
    """Raises UsageError for a name that is missing, unless the entry has a wildcard."""
    found = [Member("", None, "", False, module)]
    package = module.__name__.partition(".")[0]
    for is_key, pattern in entry.steps:
        step = functools.partial(_items if is_key else _attributes, is_search=entry.has_wildcard)
        found = [member for parent in found for member in step(parent, pattern)]
        if has_wildcard(pattern) and not is_key:
            found = [member for member in found if _is_from(package, member)]
    return [member for member in found if not entry.has_wildcard or _could_be_kernel(member.value)]


def follow(value: Any, path: str) -> Any:
    for name in path.split("."):
        if not hasattr(value, name):
            raise unknown("name", name, [other for other in dir(value) if not other.startswith("__")])
        value = getattr(value, name)
    return value


def _attributes(parent: Member, pattern: str, *, is_search: bool) -> Iterator[Member]:
    holder = parent.value
    names: Sequence[str] = [pattern]
    if is_search:  # It reads only what is there: asking a lazy module for more would import it.
        names = [name for name in getattr(holder, "__dict__", ()) if fnmatchcase(name, pattern)]
        names = [name for name in names if name == pattern or not name.startswith("__")]
    for name in names:
        value = vars(holder)[name] if is_search else follow(holder, name)
        value = inspect.getattr_static(holder, name) if isinstance(holder, type) else value
        yield Member(f"{parent.path}.{name}".removeprefix("."), holder, name, False, value)


def _items(parent: Member, pattern: str, *, is_search: bool) -> Iterator[Member]:
    table = parent.value
    if not isinstance(table, Mapping | list | tuple):
        if is_search:
            return
        raise UsageError(f"{parent.path} is not a table")
    keys = list(table if isinstance(table, Mapping) else range(len(table)))
    chosen = [key for key in keys if fnmatchcase(str(key), pattern)]
    if not chosen and not is_search:
        raise unknown("key", pattern, map(str, keys))
    for key in chosen:
        # transformers' ACT2FN holds classes, some with their arguments, and makes an instance for each look-up.
        value = dict.__getitem__(table, key) if isinstance(table, dict) else table[key]
        if isinstance(value, tuple) and value and isinstance(value[0], type):
            value = value[0]
        yield Member(f"{parent.path}[{key}]", table, key, True, value)


def _is_from(package: str, member: Member) -> bool:
    """A wildcard does not reach what a module merely imported from another package."""
    if isinstance(member.value, ModuleType):
        return False
    with contextlib.suppress(Exception):  # any object at all may be asked
        home = member.value.__module__
        is_code = callable(member.value) and hasattr(member.value, "__name__")
        return not (is_code and isinstance(home, str)) or home.partition(".")[0] == package
    return True


def _could_be_kernel(value: Any) -> bool:
    if isinstance(value, type):
        return any(name in vars(kind) for kind in value.__mro__ for name in ("forward", "call", "__call__"))
    return callable(value) or isinstance(value, classmethod)
