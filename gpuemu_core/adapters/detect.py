"""Working out a kernel's framework from what its code refers to, without calling it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from gpuemu_core.adapters import framework_names, framework_of_module
from gpuemu_core.base.errors import UsageError

_MAX_OBJECTS = 400
_NOT_IN_TORCH = frozenset({"astype", "copy", "ctypes", "fill", "flags", "flat", "strides", "tobytes"})


def detect_framework(kernel: object, reference: object = None) -> str:
    """The kernel's own code decides; if it is silent, the reference's; then what its module imports."""
    scope = getattr(inspect.unwrap(kernel), "__globals__", {})  # type: ignore[arg-type]
    imported = (_module_of(value) for value in list(scope.values()))
    for modules in (_modules_used(kernel), _modules_used(reference), imported):
        found = {name for module in modules if (name := framework_of_module(module))}
        # Code for any framework uses numpy on the side.
        candidates = sorted(found - {"numpy"} or found)
        if (
            modules is imported
            and candidates == ["torch"]
            and "numpy" in found
            and _uses_numpy_methods(kernel)
        ):
            return "numpy"
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            label = getattr(kernel, "__name__", type(kernel).__name__)
            raise UsageError(
                f"cannot tell whether {label} is written in {' or '.join(candidates)}; "
                f"pass framework= or --framework ({', '.join(framework_names())})"
            )
    return "numpy"


def _uses_numpy_methods(kernel: object) -> bool:
    code = getattr(inspect.unwrap(kernel), "__code__", None)  # type: ignore[arg-type]
    return code is not None and not _NOT_IN_TORCH.isdisjoint(_names(code))


def _modules_used(root: object) -> Iterator[str]:
    """Follows helper functions, closures and wrappers, and stops at anything that belongs to a framework."""
    pending = [root]
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        value = pending.pop(0)
        if value is None or id(value) in seen:
            continue
        seen.add(id(value))
        lineage = (value if isinstance(value, type) else type(value)).__mro__
        modules = [_module_of(value), *(kind.__module__ for kind in lineage)]
        if known := [module for module in modules if framework_of_module(module)]:
            yield from known
        elif not modules[0].startswith("gpuemu") or _wrapped(value) is not None:
            for child in _children(value):
                if isinstance(child, str):
                    yield child.partition(".")[0]
                else:
                    pending.append(child)


def _children(value: object) -> Iterator[object]:
    """Objects that it refers to, and as text the modules that it imports or names in annotations."""
    if isinstance(value, functools.partial):
        yield value.func
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif not isinstance(value, types.ModuleType) and (inner := _wrapped(value)) is not None:
        yield inner
    elif isinstance(value, types.FunctionType):
        names = list(_names(value.__code__))
        referred = [value.__globals__[name] for name in names if name in value.__globals__]
        referred += closure_of(value).values()
        yield from (child for child in referred if not isinstance(child, str))
        for module in referred:
            if isinstance(module, types.ModuleType) and not framework_of_module(module.__name__):
                members = (vars(module).get(name) for name in names)
                yield from (member for member in members if callable(member))
        yield from (name for name in names if name not in value.__globals__ and framework_of_module(name))
        yield from value.__annotations__.values()
    elif callable(value) and not isinstance(value, type):
        yield inspect.getattr_static(type(value), "__call__", None)


def _wrapped(value: object) -> object:
    try:
        return getattr(value, "__wrapped__", None)
    except Exception:  # noqa: BLE001 - a config whose attributes are its keys raises KeyError
        return None


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    contents = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            contents[name] = cell.cell_contents
    return contents


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _module_of(value: object) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return name if isinstance(name, str) else type(value).__module__
