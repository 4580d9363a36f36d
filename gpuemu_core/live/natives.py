"""The parameters of a native function such as `torch.softmax`, which only its docstring gives."""

from __future__ import annotations

import ast
import inspect
import re
from typing import Any

from gpuemu_core.model.parameters import parameters_of

_Parameter = inspect.Parameter


def documented_signature(function: Any) -> inspect.Signature | None:
    """None if Python can tell the parameters itself, or the docstring does not begin with them."""
    if not inspect.isroutine(function) or parameters_of(function) is not None:
        return None
    name = re.escape(getattr(function, "__name__", ""))
    match = re.match(rf"\s*{name}(\(.*?\))\s*(?:->|$)", function.__doc__ or "", re.DOTALL | re.MULTILINE)
    try:
        definition: Any = ast.parse(f"def f{match[1] if match else ''}: ...").body[0]
        given = definition.args
        if given.vararg or given.kwarg:
            return None
        positional = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        parameters = [
            _Parameter(each.arg, kind, default=ast.literal_eval(default) if default else _Parameter.empty)
            for kind, names, values in [
                (_Parameter.POSITIONAL_OR_KEYWORD, positional, defaults),
                (_Parameter.KEYWORD_ONLY, given.kwonlyargs, given.kw_defaults),
            ]
            for each, default in zip(names, values, strict=True)
        ]
        # A method's docstring leaves out the tensor that it is called on.
        own = [_Parameter("input", _Parameter.POSITIONAL_ONLY)] * inspect.ismethoddescriptor(function)
        return inspect.Signature([*own, *parameters])
    except (SyntaxError, ValueError):
        return None
