"""A function's parameters, as its caller sees them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

_Parameter = inspect.Parameter
POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None where Python cannot tell. A module or layer is described by the method that it dispatches to."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and getattr(function, "__name__", "") == "apply" and hasattr(owner, "forward"):
        # An autograd function takes what its `forward` does, less the context, and only by position.
        inner = parameters_of(owner.forward) or []
        has_context = not any("setup_context" in vars(kind) for kind in owner.__mro__ if _is_users(kind))
        inner = inner[1:] if has_context and inner and inner[0].kind in POSITIONAL else inner
        return [p.replace(kind=_Parameter.POSITIONAL_ONLY) if p.kind in POSITIONAL else p for p in inner]
    for method in ("forward", "call"):
        if not inspect.isroutine(function) and inspect.ismethod(getattr(function, method, None)):
            function = getattr(function, method)
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith("torch.autograd")


def has_fewer(parameters: Sequence[inspect.Parameter] | None, count: int) -> bool:
    return (
        parameters is not None and len(parameters) < count and all(p.kind not in VARIADIC for p in parameters)
    )
