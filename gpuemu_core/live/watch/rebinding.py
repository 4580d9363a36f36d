"""Pointing the references that a program has already taken to a function at its checked version.

Python's garbage collector knows who holds an object: a module that imported it by name, a table, a closure, a
default argument, a partial, an instance. What native code or a running function's local variable holds stays.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpuemu_core.live.watch.arrivals import is_foundation

# By the id of what is replaced: that, which must stay alive, and what replaces it.
Changes = Mapping[int, tuple[Any, Any]]
_MOST_NESTING = 4  # of holders that cannot be changed, such as a tuple in a tuple


class Holders:
    """Listed before the functions are decorated, so that their own wrappers are not among them."""

    def __init__(self, functions: tuple[Any, ...]) -> None:
        self._found = gc.get_referrers(*functions) if functions else []

    def rebind(self, changes: Changes) -> None:
        holders, spared = self._found, _spared() if changes else set()
        for _ in range(_MOST_NESTING):
            if not changes:
                break
            holders = [each for each in holders if id(each) not in spared and not _is_ours(each)]
            classes = _classes_of(tuple(each for each in holders if type(each) is dict))
            rebuilt = {}
            for holder in holders:
                with contextlib.suppress(AttributeError, TypeError):  # it is read-only
                    if (other := _rebind(classes.get(id(holder), holder), _swapper(changes))) is not None:
                        rebuilt[id(holder)] = holder, other
            changes = rebuilt
            spared |= {id(rebuilt), id(holders), *map(id, rebuilt.values())}
            holders = gc.get_referrers(*(old for old, _ in rebuilt.values())) if rebuilt else []


def _swapper(changes: Changes) -> Callable[[Any], Any]:
    return lambda value: changes[id(value)][1] if id(value) in changes else value


def _rebind(holder: Any, swap: Callable[[Any], Any]) -> Any:
    """Changes the holder, or else returns what must take its place."""
    kind = type(holder)  # `isinstance` would believe a proxy
    if issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            if swap(value) is not value:
                dict.__setitem__(holder, key, swap(value))
    elif issubclass(kind, list):
        for at, value in enumerate(holder):
            if swap(value) is not value:
                list.__setitem__(holder, at, swap(value))
    elif kind is types.CellType:
        holder.cell_contents = swap(holder.cell_contents)
    elif kind is types.FunctionType:
        holder.__defaults__ = swap(holder.__defaults__)
    elif issubclass(kind, functools.partial):
        holder.__setstate__((swap(holder.func), swap(holder.args), holder.keywords, vars(holder)))
    elif kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return tuple.__new__(kind, map(swap, holder))
    elif kind is staticmethod or kind is classmethod:
        return kind(swap(holder.__func__))
    elif kind is types.MethodType:
        return types.MethodType(swap(holder.__func__), holder.__self__)
    elif issubclass(kind, type):
        for name, value in list(vars(holder).items()):
            if swap(value) is not value:
                type.__setattr__(holder, name, swap(value))
    else:
        _rebind_attributes(holder, swap)
    return None


def _rebind_attributes(instance: Any, swap: Callable[[Any], Any]) -> None:
    for slot in _slots(type(instance)):
        with contextlib.suppress(AttributeError):  # it is empty
            if swap(value := slot.__get__(instance)) is not value:
                slot.__set__(instance, swap(value))
    _rebind(object.__getattribute__(instance, "__dict__"), swap)


def _slots(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from (each for each in vars(base).values() if type(each) is types.MemberDescriptorType)


def _classes_of(namespaces: tuple[Any, ...]) -> dict[int, type]:
    """A class's dict must be changed through the class, which caches its look-ups."""
    likely = tuple(each for each in namespaces if "__module__" in each or "__doc__" in each)
    likely = tuple(each for each in likely if "__spec__" not in each)
    owners = [each for each in gc.get_referrers(*likely) if issubclass(type(each), type)] if likely else []
    return {id(part): owner for owner in owners for part in gc.get_referents(owner) if type(part) is dict}


def _is_ours(holder: Any) -> bool:
    home = holder.__module__ if type(holder) is types.FunctionType else type(holder).__module__
    return str(home).startswith("gpuemu_")


def _spared() -> set[int]:
    """Frameworks' own names and tables: they tell functions apart by them, and gpuemu computes with them."""
    spared = set()
    for name, module in list(sys.modules.items()):
        if is_foundation(name) and type(module) is types.ModuleType:
            values: Sequence[Any] = list(vars(module).values())
            spared |= {id(vars(module)), *(id(v) for v in values if issubclass(type(v), dict | list | tuple))}
    return spared
