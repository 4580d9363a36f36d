"""Turning an op and its arguments into the problems that the oracle solves."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined, one_line
from gpuemu_core.model.calling import collect_outputs, reference_arguments
from gpuemu_core.model.op import Lineage, Op
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.plugin.adapter import Adapter, Arithmetic, FlatFunction

_MAX_CACHED_KINDS = 256
_TELLING = 64  # elements, on which no built-in looks affine by chance
_AFFINE: WeakKeyDictionary[Lineage, dict[object, dict[int, bool]]] = WeakKeyDictionary()


def forward_problem(op: Op, values: Mapping[str, Any], adapter: Adapter, *, is_live: bool = False) -> Problem:
    names = _array_names(op, values)

    def function(*arrays: Any) -> Sequence[Any]:
        return _call_reference(op, {**values, **dict(zip(names, arrays, strict=True))})

    inputs = [values[name] for name in names]
    return _problem(op, values, adapter, function, inputs, [param.name for param in op.outputs], is_live)


def gradient_problem(
    op: Op,
    values: Mapping[str, Any],
    adapter: Adapter,
    upstream: Sequence[np.ndarray | None],
    wrt: Sequence[str],
    tied: Mapping[str, Sequence[str]] | None = None,
    *,
    is_live: bool = False,
) -> Problem:
    """The gradients as one more function, of the inputs and the upstream gradients together."""
    names = _array_names(op, values)
    groups = [[name, *(tied or {}).get(name, ())] for name in wrt]
    each = [name for group in groups for name in group]

    def totals(found: Mapping[str, Any]) -> list[Any]:
        return [functools.reduce(operator.add, map(found.__getitem__, group)) for group in groups]

    def function(*arrays: Any) -> Sequence[Any]:
        named = {**values, **dict(zip(names, arrays, strict=False))}
        flowing = iter(arrays[len(names) :])
        cotangents = [None if given is None else next(flowing) for given in upstream]
        if op.builtin and op.builtin.vjp:
            positional, keywords = reference_arguments(op, named)
            found = op.builtin.vjp(tuple(g for g in cotangents if g is not None), *positional, **keywords)
            return totals(found)

        def forward(*primals: Any) -> Sequence[Any]:
            # A reference may work in place, which autograd allows on a copy only.
            copies = [primal.clone() if hasattr(primal, "is_leaf") else primal for primal in primals]
            return _call_reference(op, {**named, **dict(zip(each, copies, strict=True))})

        gradients = _runner(op, adapter).vjp(forward, [named[name] for name in each])[1](cotangents)
        pairs = zip(each, gradients, strict=True)
        return totals({name: named[name] * 0 if found is None else found for name, found in pairs})

    inputs = [*(values[name] for name in names), *(given for given in upstream if given is not None)]
    labels = [f"grad of {name}" for name in wrt]
    problem = _problem(op, values, adapter, function, inputs, labels, is_live, list(map(names.index, wrt)))
    return replace(
        problem, forward=functools.cache(lambda: forward_problem(op, values, adapter, is_live=is_live))
    )


def differentiable_inputs(op: Op, values: Mapping[str, Any]) -> list[str]:
    fixed = op.no_grad | op.written
    return [
        n for n in _array_names(op, values) if dtypes.is_differentiable(values[n].dtype) and n not in fixed
    ]


def _runner(op: Op, adapter: Adapter) -> Adapter:
    return adapter_for(op.reference_framework) if op.reference_framework else adapter


def _array_names(op: Op, values: Mapping[str, Any]) -> list[str]:
    return [param.name for param in op.inputs if param.is_array and values[param.name] is not None]


def _call_reference(op: Op, values: Mapping[str, Any]) -> list[Any]:
    positional, keywords = reference_arguments(op, values)
    assert op.reference is not None
    outputs = collect_outputs(op, op.reference(*positional, **keywords), values, in_place=False)
    if len(outputs) < len(op.outputs):
        raise ValueError(f"it returned {len(outputs)} outputs, but {op.signature} has {len(op.outputs)}")
    return outputs


def _problem(
    op: Op,
    values: Mapping[str, Any],
    adapter: Adapter,
    function: FlatFunction,
    inputs: list[np.ndarray],
    names: list[str],
    is_live: bool,
    gradient_of: Sequence[int] = (),
) -> Problem:
    # An `out` buffer holds poison, which is no input to the answer.
    buffers = {id(values[name]) for name in op.out}
    inputs = [np.zeros_like(array) if id(array) in buffers else array for array in inputs]

    def evaluate(arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> list[np.ndarray]:
        try:
            if op.builtin and arithmetic.jitter is None:
                with np.errstate(all="ignore"):  # Ours neither narrow nor write, so they need no guarding.
                    return [np.asarray(result) for result in function(*arrays)]
            formats = tuple(array.dtype.name for array in inputs)
            results = _runner(op, adapter).evaluate(function, arrays, replace(arithmetic, formats=formats))
            return [_numeric(result) for result in results]
        except (Undefined, MemoryError):
            raise
        except Exception as error:
            shapes = ", ".join(f"{n}={list(values[n].shape)}" for n in _array_names(op, values))
            raise BrokenReference(
                f"the reference of {op.name} failed, not the kernel: {one_line(error)} (on {shapes})"
            ) from error

    given = _array_names(op, values)
    return Problem(
        evaluate,
        inputs,
        names,
        _known_affine(op, values, inputs, names, is_live),
        gradient_of,
        native_dtype="float32" if op.builtin else None,
        is_smooth=bool(op.builtin and op.builtin.is_smooth),
        held=[at for at, name in enumerate(given) if name in op.state],
        is_deep=bool(op.state),
        input_names=given,
        is_builtin=bool(op.builtin),
        is_costly=bool(op.builtin and op.builtin.is_smooth and op.cost is not None),
    )


def _known_affine(
    op: Op, values: Mapping[str, Any], inputs: Sequence[np.ndarray], names: Sequence[str], is_live: bool
) -> dict[int, bool]:
    """What earlier cases found. A campaign's verdict must not depend on them, so it takes only what is certain."""
    if is_live:
        flags = tuple(v if isinstance(v, bool | str | None) else v in (0, 1) for v in _scalars(op, values))
    elif op.builtin and all(dtypes.is_float(x.dtype) and x.size >= _TELLING for x in inputs):
        flags = tuple(map(repr, _scalars(op, values)))
    else:
        return {}
    known = _AFFINE.setdefault(op.lineage, {})
    if len(known) > _MAX_CACHED_KINDS:
        known.clear()
    # An axis of length 1, or a flag, can make any function affine.
    return known.setdefault((tuple(names), flags, tuple(tuple(n > 1 for n in x.shape) for x in inputs)), {})


def _scalars(op: Op, values: Mapping[str, Any]) -> list[Any]:
    return [values[param.name] for param in op.inputs if not param.is_array]


def _numeric(result: np.ndarray | None) -> np.ndarray:
    if result is None or result.dtype.name not in dtypes.NAMES:
        raise TypeError(
            f"it returned {'None' if result is None else result.dtype}, not an array of real numbers"
        )
    return result
