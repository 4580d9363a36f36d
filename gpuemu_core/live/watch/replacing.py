"""Putting checked versions in the place of the kernels that an entry names."""

from __future__ import annotations

import contextlib
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from gpuemu_core.live import config, frameworks, wrapper
from gpuemu_core.live.contracts import Request, builtin_named_like, is_launched
from gpuemu_core.live.decorator import decorate, is_checked
from gpuemu_core.live.mapping import split_call
from gpuemu_core.live.proxy import native_like
from gpuemu_core.live.watch import members, ufuncs
from gpuemu_core.live.watch.arrivals import is_foundation
from gpuemu_core.live.watch.entries import Entry
from gpuemu_core.live.watch.log import complain, reason
from gpuemu_core.live.watch.members import Member
from gpuemu_core.live.watch.rebinding import Holders
from gpuemu_core.model.op import Op
from gpuemu_core.project.targets import portable


def replace_members(entry: Entry, module: ModuleType, source: ModuleType | None) -> bool:
    """Whether the entry matched anything. `source` is the module that holds its op."""
    if config.current().mode == "off":
        return True
    op, request = _op_of(entry, source)
    found = members.find(entry, module)
    if entry.has_wildcard:
        found = [each for each in found if each.value is not request.reference]
        found = [each for each in found if op or request.reference or _needs_no_op(each)]
    holders = Holders(tuple(each.value for each in found if _is_replaced(each)))
    changes: dict[int, tuple[Any, Any]] = {}
    for member in found:
        old = member.value
        if is_checked(old) and (entry.has_wildcard or entry.op is None):
            continue
        try:
            named = replace(request, name=member.path, target=_target(module, member))
            new = changes[id(old)][1] if id(old) in changes else _checked(member, named, op)
            if new is not old:
                _put(member, new)
                changes |= {id(old): (old, new)} if _is_replaced(member) else {}
        except Exception as error:  # noqa: BLE001 - the other members may well fit
            complain(f"{entry.module}:{member.path} is not checked: {reason(error)}")
    holders.rebind(changes)
    return bool(found)


def _op_of(entry: Entry, source: ModuleType | None) -> tuple[Op | str | None, Request]:
    if entry.source is None or entry.op is None:
        return entry.op, Request(op_target=entry.op)
    op, arguments = members.follow(source, entry.source[1]), split_call(entry.op)[1]
    if isinstance(op, Op):
        return op, Request(op_target="" if arguments else entry.op, arguments=arguments)
    return None, Request(reference=op, op_target="", arguments=arguments)


def _needs_no_op(member: Member) -> bool:
    kernel = member.value
    return bool(is_launched(kernel) or frameworks.eager_twin(kernel) or builtin_named_like(member.path))


def _is_replaced(member: Member) -> bool:
    """Everywhere. A class is changed in place, and an inherited method only in the class that was named."""
    return not (isinstance(member.value, type) or member.is_inherited)


def _checked(member: Member, request: Request, op: Op | str | None) -> Any:
    """The entry's op takes the place of a decorator's or a preset's."""
    kernel = wrapper.original(member.value)
    checked = decorate(kernel, request, op)
    return native_like(kernel, checked) if type(kernel) is BuiltinFunctionType else checked


def _put(member: Member, new: Any) -> None:
    if member.is_key:  # `rebind` reaches the table
        return
    if type(member.value) is np.ufunc and is_foundation(getattr(member.holder, "__name__", "")):
        return ufuncs.offer(member.holder, member.name, new)
    setattr(member.holder, member.name, new)
    # Where pickle looks for a function, even inside a framework.
    home = sys.modules.get(str(getattr(new, "__module__", "")))
    with contextlib.suppress(AttributeError):
        if inspect.isfunction(member.value) and getattr(home, new.__name__) is member.value:
            setattr(home, new.__name__, new)


def _target(module: ModuleType, member: Member) -> str | None:
    """How another process loads the kernel. A method needs an instance, and a table a look-up."""
    if member.holder is not module:
        return None
    file = getattr(module, "__file__", None) if module.__name__ in ("__main__", "__mp_main__") else None
    return f"{portable(Path(file)) if file else module.__name__}:{member.path}"
