"""Matching an op's inputs to a function's parameters, and its results to the op's outputs."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.op import Op
from gpuemu_core.model.parameters import POSITIONAL, VARIADIC, has_fewer, parameters_of
from gpuemu_core.model.signature import Param, is_of_type

_Parameter = inspect.Parameter
_BUFFERS = ("out", "output", "dst", "result")
_BIAS = re.compile(r"b(_.*)?|.*bias.*|beta|shift", re.IGNORECASE)
_USUAL_NAMES = {
    "w": re.compile(r"[wg](_.*)?|.*weight.*|gamma|gain|scale", re.IGNORECASE),
    "b": _BIAS,
    "bias": _BIAS,
}


def fit(op: Op, kernel: Callable[..., Any]) -> Op:
    """The op as this kernel takes it.

    Optional inputs that the kernel lacks are left out. A convention that it has a parameter for is passed
    by that name, and the kernel's own default becomes the op's.
    """
    parameters = parameters_of(kernel)
    named = {p.name: p for p in parameters or () if p.kind not in VARIADIC}
    takes_any = parameters is None or any(p.kind is _Parameter.VAR_POSITIONAL for p in parameters)
    takes_keywords = parameters is None or any(p.kind is _Parameter.VAR_KEYWORD for p in parameters)
    matched = {p.name: found for p in op.inputs if (found := _by_name(op, p, named)) is not None}
    claimed = {parameter.name for parameter in matched.values()}
    slots = [p for p in named.values() if p.kind in POSITIONAL and p.name not in claimed]
    order = [p.name for p in named.values() if p.kind in POSITIONAL]

    inputs, omitted, keywords, position = [], set(), {}, 0
    for param in op.inputs:
        if param.name in matched:
            keywords[param.name] = matched[param.name].name
            param = _with_kernel_default(op, param, matched[param.name])
        elif (
            param.keyword_only
            and takes_keywords
            and (not param.optional or (parameters and _is_varied(op, param)))
        ):
            keywords[param.name] = param.name
        elif not param.keyword_only and (slot := _slot_for(op, param, slots)) is not None:
            slots.remove(slot)
            claimed.add(slot.name)
            if order[position] == slot.name:
                position += 1
            else:
                keywords[param.name] = slot.name
        elif param.keyword_only or not takes_any:
            if not param.optional:
                raise _misfit(op, kernel, named, f"it has no parameter for {param.name!r}")
            omitted.add(param.name)
        inputs.append(param)
    for parameter in named.values():
        if parameter.name not in claimed and parameter.default is _Parameter.empty:
            raise _misfit(op, kernel, named, _unsupplied(op, named, parameter.name))
    return op.changed(inputs=tuple(inputs), omitted=frozenset(omitted), keywords=keywords)


def kernel_arguments(op: Op, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    passed = [param.name for param in op.inputs if param.name not in op.omitted]
    positional = [values[name] for name in passed if name not in op.keywords]
    return positional, {op.keywords[name]: values[name] for name in passed if name in op.keywords}


def reference_arguments(op: Op, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every input in the signature's order, but `out` buffers only if the reference names them."""
    parameters = _own_parameters(op)
    named = {p.name: p for p in parameters or ()}
    passed = [param for param in op.arguments if param.name not in op.out or param.name in named]
    if has_fewer(parameters, len(passed)):
        # A reference has no use for a length that only the kernel needs, nor for what the kernel lacks too.
        passed = [p for p in passed if p.name in named or not (p.name in op.omitted or op.is_size(p))]
    keywords = {
        param.name: values[param.name]
        for param in passed
        if param.keyword_only or (param.name in named and named[param.name].kind is _Parameter.KEYWORD_ONLY)
    }
    positional = [values[param.name] for param in passed if param.name not in keywords]
    return positional, keywords | {name: values[name] for name in op.state}


def _own_parameters(op: Op) -> list[inspect.Parameter] | None:
    return None if op.reference is None or op.builtin else parameters_of(op.reference)


def flatten(result: Any) -> list[Any]:
    """The leaves of nested tuples, lists, dicts and dataclasses, in order and without None."""
    if isinstance(result, Mapping):
        result = list(result.values())
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flatten(part)]
    return [] if result is None else [result]


def collect_outputs(op: Op, result: Any, values: Mapping[str, Any], *, in_place: bool) -> list[Any]:
    """One value per output, or fewer if the function returned too few.

    An output that names an input may be returned or not. With `in_place`, the argument itself is what counts.
    """
    if op.updated:
        result, buffers = result
        own = op.changed(outputs=op.outputs[: -op.updated], updated=0)
        found_first = collect_outputs(own, result, values, in_place=in_place)
        return [*found_first, *buffers] if len(found_first) == len(own.outputs) else found_first
    names = [param.name for param in op.outputs]
    if isinstance(result, Mapping) and set(names) <= set(result):
        result = [result[name] for name in names]
    returned = flatten(result)
    if (
        len(names) == 1
        and op.outputs[0].dims
        and isinstance(result, list)
        and all(type(x) in (float, int, bool) for x in returned)
    ):
        returned = [result]  # an array as nested lists
    sources = names if len(returned) >= len(names) else [name for name in names if name not in op.written]
    found = dict(zip(sources, returned, strict=False))
    found.update({name: values[name] for name in op.written if in_place or name not in found})
    return [found[name] for name in names if name in found]


def name_inputs(op: Op, inputs: Any) -> dict[str, Any]:
    """Inputs given in call order, by name or as one array, as a complete mapping."""
    names = [param.name for param in op.inputs]
    if not isinstance(inputs, Mapping):
        listed: Sequence[Any] = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(listed) > len(names):
            raise UsageError(f"{op.name} takes {len(names)} inputs ({', '.join(names)}), not {len(listed)}")
        if len(listed) == len(names) - len(op.out):
            names = [name for name in names if name not in op.out]
        inputs = dict(zip(names, listed, strict=False))
    aliases = op.builtin.aliases if op.builtin else {}
    usual = {alias: name for name in names for alias in aliases.get(name, ()) if alias not in names}
    inputs = {usual.get(name, name): value for name, value in inputs.items()}
    for name in inputs.keys() - {param.name for param in op.inputs}:
        raise UsageError(f"{op.name} has no input {name!r}; it takes {', '.join(names)}")
    for param in op.inputs:
        if param.name not in inputs and not param.optional and param.name not in op.out:
            raise UsageError(f"{op.name} needs its input {param.name!r}; it takes {', '.join(names)}")
    return {param.name: inputs.get(param.name, param.default) for param in op.inputs}


def _by_name(op: Op, param: Param, named: Mapping[str, inspect.Parameter]) -> inspect.Parameter | None:
    """Required positional inputs go by position, whatever the kernel calls them, unless it needs a keyword."""
    for spelling in op.names_for(param):
        found = named.get(spelling)
        if found is None or found.kind is _Parameter.POSITIONAL_ONLY:
            continue
        by_keyword = param.keyword_only or found.kind is _Parameter.KEYWORD_ONLY
        if (by_keyword or (param.optional and not param.is_array)) and _could_fill(param, found):
            return found
    return None


def _is_varied(op: Op, param: Param) -> bool:
    """A user who gives an optional argument a domain means it to reach the kernel."""
    return op.builtin is None and param.name in op.domains


def _slot_for(op: Op, param: Param, slots: Sequence[inspect.Parameter]) -> inspect.Parameter | None:
    """The next one, except that a built-in's weight must not land in a kernel's `residual=None` or `out=None`."""
    usual = _USUAL_NAMES.get(param.name) if op.builtin and param.optional and param.is_array else None
    if usual is None:
        return slots[0] if slots and _could_fill(param, slots[0]) else None
    found = next((slot for slot in slots if usual.fullmatch(slot.name) and _could_fill(param, slot)), None)
    if found is None and slots and slots[0].default is _Parameter.empty:
        is_other = slots[0].name in _BUFFERS or any(n.fullmatch(slots[0].name) for n in _USUAL_NAMES.values())
        return None if is_other else slots[0]
    return found


def _could_fill(param: Param, parameter: inspect.Parameter) -> bool:
    """An optional input is not pushed into a parameter whose default shows that it means something else."""
    if not param.optional or parameter.default is _Parameter.empty or parameter.default is None:
        return True
    return not param.is_array and is_of_type(parameter.default, param.scalar_type)


def _with_kernel_default(op: Op, param: Param, parameter: inspect.Parameter) -> Param:
    if param.is_array or not param.optional or param.name in op.pinned:
        return param
    if is_of_type(parameter.default, param.scalar_type):
        return replace(param, default=parameter.default)
    if param.default is None and parameter.default is _Parameter.empty and param.name in op.domains:
        return replace(param, optional=False)  # The kernel wants a number, so one is always drawn.
    return param


def _unsupplied(op: Op, named: Mapping[str, inspect.Parameter], name: str) -> str:
    buffer = next((each for each in named if each in _BUFFERS and each not in op.written), None)
    if buffer is not None:
        return f"nothing supplies its buffer {buffer!r}; test a function that allocates and returns it"
    return f"nothing supplies its parameter {name!r}; test a function or a functools.partial that does"


def _misfit(op: Op, kernel: object, named: Mapping[str, inspect.Parameter], reason: str) -> UsageError:
    name = getattr(kernel, "__name__", type(kernel).__name__)
    return UsageError(f"{name}({', '.join(named)}) does not fit {op.name} ({op.signature}): {reason}")
