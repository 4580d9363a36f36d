"""The reference of a bare `tf.function`: the graph that it was compiled from, run op by op."""

from __future__ import annotations

import copy
import inspect
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpuemu_core.sdk.basics import Undefined, dtypes
from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_tf import graphs, widening
from gpuemu_tf.adapter import matmul_precision

_NOT_UNIQUE = frozenset(["ApproxTopK", "Eig", "Empty", "Qr", "SelfAdjointEigV2", "Svd"])
_PRODUCTS = re.compile("MatMul|Einsum|Conv")
_plans: weakref.WeakKeyDictionary[Any, tuple[graphs.Plan, str | None]] = weakref.WeakKeyDictionary()


def is_compiled(kernel: Any) -> bool:
    return isinstance(kernel, tf.types.experimental.PolymorphicFunction)


def concrete_function(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if _is_method(kernel, args):
        kernel, args = kernel.__get__(args[0], type(args[0])), args[1:]
    return kernel.get_concrete_function(*args, **kwargs)


def bind(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    """Shares the kernel's own trace, and reads its variables before it can change them."""
    try:
        concrete, skipped = concrete_function(kernel, args, kwargs), _is_method(kernel, args)
    except Exception as error:  # The caller is about to get it from the kernel itself.
        raise Unchecked("the kernel raised") from error
    graph = concrete.graph
    if graph not in _plans:
        if loose := _NOT_UNIQUE.intersection(op.type for op in graphs.operations_in(graph)):
            raise Unchecked(f"{min(loose)} has more than one right answer")
        try:
            _plans[graph] = graphs.plan_of(graph), _precision(graph)
        except Undefined as reason:
            raise Unchecked(str(reason)) from None
    plan, precision = _plans[graph]
    held = [widening.captured(tensor) for tensor in concrete.captured_inputs]
    template = tf.nest.flatten(concrete.structured_outputs)

    def twin(*args: Any, **kwargs: Any) -> Any:
        with widening.taking_over() as evaluating:
            machine = copy.copy(evaluating)
            machine.is_twin = True
            given = list(_graph_inputs(concrete.function_type, args[skipped:], kwargs))
            # A kernel's sums of products are as wrong as if its weights had been rounded.
            weights = [widening.private(value, machine.rounded) for value in held]
            results = iter(machine.run(plan, [*given, *weights]))
        flat = [None if part is None else next(results) for part in template]
        return tf.nest.pack_sequence_as(concrete.structured_outputs, flat)

    if not all(part is None or isinstance(part, tf.Tensor) for part in template):
        raise Unchecked("unsupported tensor type")
    vars(twin)["precision"] = precision
    return twin


def _is_method(kernel: Any, args: Sequence[Any]) -> bool:
    """A method is traced for each instance by itself, and its graph does not take the instance."""
    member = inspect.getattr_static(type(args[0]), getattr(kernel, "__name__", ""), None) if args else None
    return member is not None and getattr(member, "__wrapped__", None) is kernel


def _graph_inputs(signature: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    given = signature.bind_partial(*args, **kwargs).arguments
    for name, parameter in signature.parameters.items():
        specs = parameter.type_constraint.flatten()
        if not specs:
            continue  # A Python value: it is part of the graph.
        if isinstance(parameter.type_constraint, tf.TensorSpec) and name in given:
            values = [given[name]]  # An input signature takes numbers and lists too.
        else:
            values = [x for x in tf.nest.flatten(given.get(name)) if isinstance(x, tf.Tensor | np.ndarray)]
        if len(values) != len(specs):
            raise Undefined(f"the argument {name} has no float64 twin")
        for value, spec in zip(values, specs, strict=True):
            if spec.dtype == tf.resource:
                yield graphs.Cell(graphs.widen(value))
            else:
                yield tf.cast(tf.convert_to_tensor(value), graphs.WIDER.get(spec.dtype, spec.dtype))


def _precision(graph: Any) -> str | None:
    """The narrowest format that the graph computes in."""
    used = {tensor.dtype.name for op in graphs.operations_in(graph) for tensor in op.outputs}
    formats = used.intersection(dtypes.DEFAULTS)
    if tf.config.get_visible_devices("GPU") and any(
        _PRODUCTS.search(op.type) for op in graphs.operations_in(graph)
    ):
        formats.add(matmul_precision("cuda") or "float32")
    return max(formats, key=dtypes.unit, default=None)
