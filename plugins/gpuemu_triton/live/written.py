"""Judging the arguments that a launch wrote, against an op or a reference.

A kernel's signature does not say which pointer is which, so they are matched by name and then by order.
Where that would be a guess, the launch is not judged and the log says what to rename.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.kernels import (
    VARIADIC,
    Adapter,
    Function,
    Observation,
    Op,
    Param,
    Verdict,
    adapter_for,
    bind_sizes,
    detect_framework,
    flatten,
    is_of_type,
    parameters_of,
)
from gpuemu_core.sdk.live import (
    Misfit,
    Reference,
    Request,
    example,
    expected,
    forward_problem,
    frameworks,
    guessed_rows,
    judge,
    op_for,
    rows_of,
    select,
    with_replays,
)
from gpuemu_triton.live.capture import Launched, Place
from gpuemu_triton.live.replay import exact_replay
from gpuemu_triton.live.roles import Analysis

_POINTER = re.compile(r"^(ptr|p)_|_(ptr|pointer|desc)$")
_USUAL_NAMES = {
    "x": ("input", "inp", "in"),
    "w": ("weight", "gamma"),
    "b": ("bias", "beta"),
    "output": ("out", "y", "o"),
}
Shape = tuple[int, ...]


def judge_written(
    launched: Launched, analysis: Analysis, seen: Observation, request: Request, dependent: set[str]
) -> Verdict:
    """`dependent` names the axes along which this kernel's rows were found not to stand alone."""
    if request.op is not None:
        op, adapter = request.op, _adapter(None if request.op.builtin else request.op.reference)
        inputs, targets = _bind_op(op, launched, analysis, adapter)
        shapes = {name: x.shape for name, x in inputs.items() if isinstance(x, np.ndarray)}
        rows = rows_of(op, bind_sizes(op, inputs), inputs.get("axis", -1), shapes, dependent)
        names = [param.name for param in op.outputs]
    else:
        assert request.reference is not None
        adapter = _adapter(request.reference)
        reference, inputs, targets = _bind_reference(request.reference, launched, analysis, adapter)
        rows = guessed_rows({name: x.shape for name, x in inputs.items()}, dependent)
        names = [place.name for place, _ in targets]
    inputs = {n: select(x, rows.of_input(n)) if isinstance(x, np.ndarray) else x for n, x in inputs.items()}

    def sampled(written: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            select(written[analysis.written.index(place)].reshape(shape), rows.of_output(name, shape))
            for name, (place, shape) in zip(names, targets if written else (), strict=False)
        ]

    def replay(rounds_loop_sums: bool) -> Observation:
        again = exact_replay(launched, analysis, rounds_loop_sums)
        return replace(again, outputs=sampled(again.outputs))

    seen = replace(seen, outputs=sampled(seen.outputs))
    if request.op is None:
        call = example(inputs, dict(zip(names, seen.outputs, strict=True)))
        op = request.adjust(op_for(call, reference, analysis.program.name))
    seen = with_replays(op, seen, replay) if launched.is_emulated else seen
    # The caller chose the outputs' dtypes, not the kernel.
    judging = functools.partial(judge, op, inputs, seen, adapter, check_dtypes=False)
    return rows.judged(judging, functools.partial(expected, op, adapter), inputs)


def _adapter(reference: Function | None) -> Adapter:
    """Torch, unless the reference is plainly written in numpy."""
    if reference is None:
        return adapter_for("numpy")
    code = getattr(reference, "__code__", None)
    scope = getattr(reference, "__globals__", {})
    uses_numpy = code is not None and any(scope.get(name) is np for name in code.co_names)
    return adapter_for(detect_framework(reference) if uses_numpy else "torch")


def _bind_op(
    op: Op, launched: Launched, analysis: Analysis, adapter: Adapter
) -> tuple[dict[str, Any], list[tuple[Place, Shape]]]:
    params = [param for param in op.inputs if param.is_array and param.name not in op.out]
    chosen = _match_inputs({p.name: not p.optional for p in params}, analysis, op.name)
    inputs = {name: place.over(launched.before) for name, place in chosen.items()} | _scalars(op, launched)
    named = {param.name: _named(param.name, analysis.written) for param in op.outputs}
    named |= {name: place for name, place in chosen.items() if name in op.written}
    for name in op.out:
        if (place := named[name] or _only(p for p in analysis.written if p not in chosen.values())) is None:
            raise Misfit(f"call the argument that holds {op.name}'s {name} {name!r}")
        named[name], inputs[name] = place, place.over(launched.before)
    inputs = {param.name: inputs.get(param.name, param.default) for param in op.inputs}
    try:
        sizes = bind_sizes(op, inputs)
    except UsageError as error:
        raise Misfit(f"with {', '.join(f'{n}={p.name}' for n, p in chosen.items())}, {error}") from None
    # Only a convention about axes, or a size that the result fixes, needs the reference to give a shape.
    is_declared = all(axis.names <= sizes.keys() for param in op.outputs for axis in param.dims or ())
    if op.reference is None or (is_declared and inputs.get("axis", -1) == -1 and not inputs.get("keepdims")):
        shapes = [param.shape(sizes) for param in op.outputs]
    else:
        shapes = [result.shape for result in forward_problem(op, inputs, adapter).results]
    return inputs, _match_outputs(named, shapes, analysis)


def _bind_reference(
    reference: Function, launched: Launched, analysis: Analysis, adapter: Adapter
) -> tuple[Function, dict[str, Any], list[tuple[Place, Shape]]]:
    """The reference as a function of arrays alone. It may name any of the kernel's arguments."""
    parameters = [p for p in parameters_of(reference) or () if p.kind not in VARIADIC]
    values = _plain_arguments(launched)
    # By a single letter in another case, `b` would be the batch size as often as not.
    found = {p.name: _spelled(p.name, values) if len(p.name) > 1 else p.name for p in parameters}
    scalars = {name: values[argument] for name, argument in found.items() if argument in values}
    wanted = {p.name: p.default is p.empty for p in parameters if p.name not in scalars}
    wanted = {name: needed for name, needed in wanted.items() if needed or _named(name, analysis.read)}
    if not parameters:  # such as torch.add
        wanted = {f"input{at}": True for at, _ in enumerate(analysis.loaded)}
    chosen = _match_inputs(wanted, analysis, "the reference", everything=launched.places.values())
    in_order = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY] if parameters else list(chosen)
    guarded = frameworks.adapter_named(adapter.name).guarded(reference)
    keys: list[str] = []

    def call(*arrays: Any) -> list[Any]:
        given = scalars | dict(zip(chosen, arrays, strict=True))
        result = guarded(*[given.pop(name) for name in in_order if name in given], **given)
        keys[:] = result if isinstance(result, Mapping) else ()
        return flatten(result)

    inputs = {f"argument_{at}": place.over(launched.before) for at, place in enumerate(chosen.values())}
    whole = Reference(
        lambda arrays: {f"result {at}": y for at, y in enumerate(call(*arrays.values()))},
        adapter,
        analysis.program.name,
    )
    shapes = [result.shape for result in whole.run(inputs)[0].values()]
    if not shapes or not chosen:
        raise Misfit(
            "the reference must take a tensor, and return the values of the arguments that are written"
        )
    named = {key: _named(key, analysis.written) for key in keys}
    for key, place in named.items():
        if place is None:
            raise Misfit(f"the reference returns {key!r}, but the kernel writes {_listed(analysis.written)}")
    targets = _match_outputs(named or dict.fromkeys(map(str, range(len(shapes)))), shapes, analysis)
    return call, inputs, targets


def _match_inputs(
    wanted: Mapping[str, bool], analysis: Analysis, owner: str, everything: Iterable[Place] = ()
) -> dict[str, Place]:
    """`wanted` says of each name whether it is required."""
    sources = analysis.loaded
    # An output's old contents count only beside all the inputs: `y` may be either a second input or a result.
    candidates = list(everything) if everything and len(wanted) > len(sources) else sources
    chosen = {name: place for name in wanted if (place := _named(name, candidates))}
    free = [place for place in sources if place not in chosen.values()]
    open_names = [name for name in wanted if name not in chosen]
    required = [name for name in open_names if wanted[name]]
    if len(untouched := [place for place in free if place not in analysis.written]) >= len(required):
        free = untouched  # The rest are outputs that the kernel reads back.
    # A reference that names all it needs may leave the rest out. An op that lacks one is another op.
    ignores_the_rest = bool(everything) and not open_names
    if not ignores_the_rest and len(free) not in (len(required), len(open_names)):
        raise Misfit(
            f"{owner} takes {', '.join(wanted)}, and the kernel reads {_listed(sources)}; give them the same names"
        )
    chosen |= zip(required if len(free) == len(required) else open_names, free, strict=False)
    return {name: chosen[name] for name in wanted if name in chosen}


def _match_outputs(
    named: Mapping[str, Place | None], shapes: Sequence[Shape], analysis: Analysis
) -> list[tuple[Place, Shape]]:
    free = [place for place in analysis.written if place not in named.values()]
    in_order = len(free) == sum(place is None for place in named.values())
    targets = []
    for place, shape in zip(named.values(), shapes, strict=False):
        if place is None:
            place = free[0] if in_order else _only(each for each in free if _holds(each, shape))
            free = [each for each in free if each is not place]
        if place is None or not _holds(place, shape):
            raise Misfit(
                f"a result has shape {list(shape)}, and the kernel writes {_listed(analysis.written)}; "
                "name the one that holds it"
            )
        targets.append((place, shape))
    return targets


def _holds(place: Place, shape: Shape) -> bool:
    """Wrappers flatten and unflatten freely, but another shape of the same rank is another layout."""
    return place.shape == shape or (
        len(place.shape) != len(shape) and math.prod(place.shape) == math.prod(shape)
    )


def _scalars(op: Op, launched: Launched) -> dict[str, Any]:
    values, found = _plain_arguments(launched), {}
    params = [param for param in op.inputs if not param.is_array and param.name not in op.pinned]
    for param in params:
        if name := next(filter(None, (_spelled(each, values) for each in op.names_for(param))), None):
            found[param.name] = _typed(param, name, values.pop(name))
    # A float that the op knows nothing of may be its eps or scale, in any form: guessing would raise alarms.
    strangers = [name for name, value in values.items() if isinstance(value, float)]
    for param in params:
        if param.name not in found and not param.optional:
            raise Misfit(f"no argument of the kernel is called {param.name!r}, which {op.name} needs")
        if param.name not in found and param.scalar_type == "float" and strangers and not op.pinned:
            raise Misfit(
                f"{strangers[0]} may or may not be {op.name}'s {param.name}; rename it, "
                f"or fix the value, as in '{op.name}({param.name}=...)'"
            )
    return found


def _typed(param: Param, name: str, value: Any) -> Any:
    value = bool(value) if param.scalar_type == "bool" and value in (0, 1) else value
    if not (is_of_type(value, param.scalar_type) or (value is None and param.optional)):
        raise Misfit(f"{name} is not of type {param.scalar_type}, as {param.name} is")
    return param.default if value is None else value


def _plain_arguments(launched: Launched) -> dict[str, Any]:
    return {
        name: getattr(value, "value", value)  # a constexpr
        for index, (name, value) in enumerate(launched.arguments.items())
        if not any(path[0] == index for path in launched.places)
    }


def _spelled(name: str, among: Iterable[str]) -> str | None:
    """The one name that is this one, exactly or apart from its case and a `_ptr`."""
    names = list(among)
    return name if name in names else _only(other for other in names if _stem(other) == _stem(name))


def _named(name: str, places: Sequence[Place]) -> Place | None:
    by_name = {place.name: place for place in places}
    found = (_spelled(each, by_name) for each in (name, *_USUAL_NAMES.get(name, ())))
    return next((by_name[each] for each in found if each), None)


def _stem(name: str) -> str:
    return _POINTER.sub("", name.lower())


def _only(items: Iterable[Any]) -> Any:
    listed = list(items)
    return listed[0] if len(listed) == 1 else None


def _listed(places: Iterable[Place]) -> str:
    return ", ".join(f"{place.name}{list(place.shape)}" for place in places) or "nothing"
