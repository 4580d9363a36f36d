"""Giving a kernel's arguments to a reference that may name them differently, or take fewer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.infer.calls import BUFFERS
from gpuemu_core.live.checks import RECEIVERS, Entry, is_incidental
from gpuemu_core.model.parameters import VARIADIC, parameters_of
from gpuemu_core.plugin.live import Function

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Passing:
    """Which of the kernel's parameters the reference gets."""

    receiver: bool = False
    # The kernel's name to the reference's. None where either side's parameters are unknown: all go as given.
    names: Mapping[str, str] | None = None
    positional: Sequence[str] = ()  # those of the kernel's names that go first, by position

    def arguments(self, bound: inspect.BoundArguments) -> tuple[list[Any], dict[str, Any]]:
        given = bound.arguments
        if self.names is not None:
            by_name = {
                theirs: given[ours] for ours, theirs in self.names.items() if ours not in self.positional
            }
            return [given[name] for name in self.positional], by_name
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        has_rest = any(p.kind is p.VAR_POSITIONAL for p in bound.signature.parameters.values())
        for name, p in bound.signature.parameters.items():
            if p.kind is p.VAR_POSITIONAL:
                args += given[name]
            elif p.kind is p.VAR_KEYWORD:
                kwargs |= given[name]
            elif p.default is not p.empty and is_incidental(name) and not has_rest:
                continue
            elif p.kind is not p.KEYWORD_ONLY and (
                has_rest or p.default is p.empty or p.kind is p.POSITIONAL_ONLY
            ):
                args.append(given[name])
            else:
                kwargs[name] = given[name]
        return args, kwargs

    def dropped(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        return {} if self.names is None else {n: v for n, v in bound.arguments.items() if n not in self.names}


def match_parameters(entry: Entry, reference: Function, kernel_name: str) -> Passing:
    """By name first, then in order. Raises UsageError if the reference needs more than the kernel has."""
    ours = list(entry.signature.parameters.values())
    theirs = parameters_of(reference)
    if theirs is None or getattr(reference, "nin", None):  # A ufunc's signature lists its options too.
        required = [p.name for p in ours if p.default is p.empty and p.name not in BUFFERS]
        if theirs is None or any(p.kind in VARIADIC for p in ours):
            return Passing()
        return Passing(False, {name: name for name in required}, required)
    has_receiver = entry.takes_receiver or entry.receiver is not None
    receiver = has_receiver and _wants_receiver(ours, theirs)
    theirs = theirs[receiver:]
    if any(p.kind in VARIADIC for p in ours) or any(p.kind is p.VAR_POSITIONAL for p in theirs):
        return Passing(receiver)
    named = {p.name: p for p in theirs if p.kind not in VARIADIC}
    names = {p.name: p.name for p in ours if p.name in named}
    slots = [p for p in named.values() if p.name not in names and p.kind is not p.KEYWORD_ONLY]
    for mine in (p for p in ours if p.name not in names):
        is_required = mine.default is mine.empty and mine.name not in BUFFERS
        if slots and (slots[0].default is _Parameter.empty or is_required or _same_number(mine, slots[0])):
            names[mine.name] = slots.pop(0).name
        elif len(named) < len(theirs):
            names[mine.name] = mine.name
    sources = {target: source for source, target in names.items()}
    for p in named.values():
        if p.default is p.empty and p.name not in sources:
            takes = ", ".join(entry.signature.parameters)
            raise UsageError(f"the reference needs {p.name!r}, which {kernel_name}({takes}) does not supply")
    positional = [
        sources[p.name] for p in named.values() if p.kind is p.POSITIONAL_ONLY and p.name in sources
    ]
    return Passing(receiver, names, positional)


def _same_number(mine: inspect.Parameter, theirs: inspect.Parameter) -> bool:
    """`eps=1e-5` and `epsilon=1e-5`, or `dim=-1` and `axis=-1`, are one parameter."""
    kinds = {type(mine.default), type(theirs.default)}
    return kinds in ({int}, {float}) and mine.default == theirs.default and not is_incidental(mine.name)


def _wants_receiver(ours: Sequence[inspect.Parameter], theirs: Sequence[inspect.Parameter]) -> bool:
    if not theirs or theirs[0].kind in VARIADIC or theirs[0].name in {p.name for p in ours}:
        return False
    required = [p for p in theirs if p.default is p.empty and p.kind not in VARIADIC]
    named_alike = len(theirs) > 1 and bool(ours) and theirs[1].name == ours[0].name
    return theirs[0].name in (*RECEIVERS, "module", "layer") or named_alike or len(required) > len(ours)
