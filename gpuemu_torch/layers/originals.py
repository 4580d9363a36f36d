"""A library's code as it was imported, before anybody patched it."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.metadata
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

_SOURCES: dict[str, Source] = {}
_MODULE_BASES = (torch.nn.Module, object)


class Source:
    """One file. `scope` stands in for its globals, and refers only to the original functions."""

    def __init__(self, module: types.ModuleType) -> None:
        self.name, self.variables = module.__name__, vars(module)
        self.at_import = {name: _without_hub(value) for name, value in self.variables.items()}
        classes = (each for each in self.at_import.values() if isinstance(each, type))
        self.members = {kind: dict(vars(kind)) for kind in classes if kind.__module__ == self.name}

    @functools.cached_property
    def scope(self) -> dict[str, Any]:
        scope = vars(self)["scope"] = {}  # Its functions are bound to it as it fills.
        for name, value in self.at_import.items():
            is_own = isinstance(value, types.FunctionType) and value.__module__ == self.name
            scope[name] = rebound(value) if is_own else _TORCH.get(id(value), value)
        return scope

    @functools.cached_property
    def is_as_installed(self) -> bool | None:
        """By the hash that the installer recorded. None where there is no record, as in a checkout."""
        recorded = _hashes(self.name.partition(".")[0]).get(self.name.replace(".", "/") + ".py")
        try:
            text = Path(self.variables["__file__"]).read_bytes()
        except (KeyError, OSError):
            return None
        digest = base64.urlsafe_b64encode(hashlib.sha256(text).digest()).rstrip(b"=").decode()
        return None if recorded is None else recorded == digest


def remember(module: types.ModuleType) -> Source:
    known = _SOURCES.get(module.__name__)
    if known is None or known.variables is not vars(module):
        known = _SOURCES[module.__name__] = Source(module)
    return known


def source_of(kind: type) -> Source:
    """A file that no preset named is taken as it is now."""
    return remember(sys.modules.get(kind.__module__) or types.ModuleType(kind.__module__))


@functools.cache
def methods_of(kind: type) -> Mapping[str, Any]:
    """Functions, and static and class methods, that the class defines or inherits from other than nn.Module."""
    members = {name: member for base in reversed(_bases(kind)) for name, member in _members(base).items()}
    return {
        name: rebound(member) if inspect.isfunction(member) else type(member)(rebound(member.__func__))
        for name, member in members.items()
        if inspect.isfunction(member)
        or (isinstance(member, staticmethod | classmethod) and inspect.isfunction(member.__func__))
    }


@functools.cache
def names_in(code_owner: Any) -> frozenset[str]:
    """The attributes and variables that a class or a function mentions."""
    members = methods_of(code_owner).values() if isinstance(code_owner, type) else [code_owner]
    functions = [each for member in members for each in _with_wrapped(getattr(member, "__func__", member))]
    return frozenset(name for function in functions for name in _names(function.__code__))


def rebound(function: Any, depth: int = 0) -> types.FunctionType:
    """With its file's original globals, and so for the functions that it decorates."""
    source = _SOURCES.get(function.__globals__.get("__name__", ""))
    is_known = source is not None and source.variables is function.__globals__
    cells = tuple(
        types.CellType(rebound(inner, depth + 1)) if depth < 4 and (inner := _function_in(cell)) else cell
        for cell in function.__closure__ or ()
    )
    scope = source.scope if source is not None and is_known else function.__globals__
    made = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    return made


def _bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base not in _MODULE_BASES]


def _members(kind: type) -> Mapping[str, Any]:
    members = source_of(kind).members.get(kind) or vars(kind)
    return {name: member for name, member in members.items() if name != "_compiled_call_impl"}


def _function_in(cell: types.CellType) -> types.FunctionType | None:
    try:
        return cell.cell_contents if inspect.isfunction(cell.cell_contents) else None
    except ValueError:
        return None


def _with_wrapped(function: Any, depth: int = 0) -> Iterator[types.FunctionType]:
    if inspect.isfunction(function) and depth < 5:
        yield function
        for cell in function.__closure__ or ():
            yield from _with_wrapped(_function_in(cell), depth + 1)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _without_hub(value: Any) -> Any:
    """The `kernels` package turns a function into a module, so that a hub kernel can take its place."""
    if isinstance(value, torch.nn.Module) and type(value).__name__ == "Func":
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
    return value


@functools.cache
def _hashes(package: str) -> Mapping[str, str]:
    try:
        record = importlib.metadata.distribution(package).read_text("RECORD") or ""
    except importlib.metadata.PackageNotFoundError:
        return {}
    rows = (line.partition(",sha256=") for line in record.splitlines())
    return {path: rest.partition(",")[0] for path, _, rest in rows if rest}


def _torch_as_it_is() -> dict[int, Any]:
    """People put kernels into torch.nn.functional too."""
    functional, nn = (types.ModuleType(each.__name__) for each in (torch.nn.functional, torch.nn))
    vars(functional).update(vars(torch.nn.functional))
    vars(nn).update(vars(torch.nn), functional=functional)
    return {id(torch.nn.functional): functional, id(torch.nn): nn}


_TORCH = _torch_as_it_is()
for _each in (torch.nn.modules.activation, torch.nn.modules.linear, torch.nn.modules.normalization):
    remember(_each)
