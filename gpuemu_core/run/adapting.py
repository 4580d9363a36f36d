"""Kernels whose usual signatures an op cannot call as they are."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from gpuemu_core.model.op import Op
from gpuemu_core.model.parameters import parameters_of

_Parameter = inspect.Parameter
_SHAPE = "normalized_shape"


def adapted(kernel: Callable[..., Any], op: Op, name: str) -> Callable[..., Any]:
    """Takes conventions by name for an autograd function, and supplies a norm's `normalized_shape`."""
    parameters = parameters_of(kernel) or []
    supplies_shape = op.builtin is not None and _SHAPE in [p.name for p in parameters[1:]]
    by_position = isinstance(getattr(kernel, "__self__", None), type) and any(
        p.kind is _Parameter.POSITIONAL_ONLY for p in parameters
    )
    if not (supplies_shape or by_position) or any(p.kind is _Parameter.VAR_POSITIONAL for p in parameters):
        return kernel
    named = [p.replace(kind=max(p.kind, _Parameter.POSITIONAL_OR_KEYWORD)) for p in parameters]
    shown = inspect.Signature([p for p in named if not (supplies_shape and p.name == _SHAPE)])
    whole = inspect.Signature(named)

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = whole.bind_partial()
        bound.arguments.update(shown.bind(*args, **kwargs).arguments)
        if supplies_shape:
            bound.arguments[_SHAPE] = tuple(bound.arguments[named[0].name].shape[-1:])
        bound.apply_defaults()
        return kernel(*bound.args, **bound.kwargs)

    vars(call)["__signature__"], call.__name__ = shown, name
    return call
