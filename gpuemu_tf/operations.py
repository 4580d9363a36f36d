"""A graph's operations: their attributes in float64, the functions that they call, and copies of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import execute, record
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from gpuemu_core.sdk.basics import Undefined

WIDER = {tf.float16: tf.float64, tf.bfloat16: tf.float64, tf.float32: tf.float64, tf.complex64: tf.complex128}


@dataclass
class Cell:
    """A private stand-in for a variable, so that a reference never changes the user's."""

    value: Any


def variable_spec(handle: Any) -> Any:
    """The shape and dtype of the variable behind a resource, or None if it is something else."""
    described = handle_data_util.get_handle_data(handle) if handle.dtype == tf.resource else None
    if not described or len(described.shape_and_type) != 1:
        return None
    return tf.TensorSpec(tf.TensorShape(described.shape_and_type[0].shape), described.shape_and_type[0].dtype)


def private_variable(value: Any) -> Any:
    """One that no `tf.function` or distribution strategy hears of."""
    return resource_variable_ops.ResourceVariable(value, trainable=False)


def read(handle: Any, dtype: Any) -> Any:
    """This copies nothing: the variable takes new memory when it is next assigned to."""
    with record.stop_recording():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def as_real(tensor: Any) -> Any:
    """Complex numbers as pairs."""
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1) if tensor.dtype.is_complex else tensor


def as_complex(pairs: Any) -> Any:
    return tf.complex(pairs[..., 0], pairs[..., 1])


def widen(value: Any) -> Any:
    return cast(value, WIDER.get(value.dtype, value.dtype))


def form_of(op: Any, *, widened: bool) -> tuple[tuple[Any, ...], list[Any]]:
    """An op's attributes as the executor takes them, and the dtypes that its inputs must then have."""
    attributes, types = {}, {}
    for definition in op.op_def.attr:
        value = op.get_attr(definition.name)
        allowed = definition.allowed_values.list.type
        if definition.type in ("type", "list(type)"):
            listed = [_widest(t, allowed) if widened else t for t in tf.nest.flatten(value)]
            types[definition.name] = listed
            enums = [dtype.as_datatype_enum for dtype in listed]
            value = enums[0] if definition.type == "type" else enums
        elif definition.type == "shape":
            value = execute.make_shape(tf.TensorShape(value), definition.name)
        elif definition.type == "list(shape)":
            value = [execute.make_shape(tf.TensorShape(shape), definition.name) for shape in value]
        attributes[definition.name] = value
    wanted = []
    for argument in op.op_def.input_arg:
        named = argument.type_attr or argument.type_list_attr
        listed = types[named] if named else [tf.as_dtype(argument.type)]
        wanted += listed * (attributes[argument.number_attr] if argument.number_attr else 1)
    return tuple(part for pair in attributes.items() for part in pair), wanted


def _widest(dtype: Any, allowed: Sequence[int]) -> Any:
    choices = (
        (WIDER[dtype], tf.float32) if dtype in WIDER and dtype.is_floating else (WIDER.get(dtype, dtype),)
    )
    return next((wide for wide in choices if not allowed or wide.as_datatype_enum in allowed), dtype)


def cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, Cell):
        raise Undefined("an op on a variable has no float64 twin")
    return value if value.dtype == dtype else tf.raw_ops.Cast(x=value, DstT=dtype)


def in_order(graph: Any) -> list[Any]:
    """As they were made, except that a loop's gradient gives the loop inputs that are newer than it is."""
    ordered: dict[Any, None] = {}
    waiting = graph.get_operations()[::-1]
    while waiting:
        if missing := [tensor.op for tensor in waiting[-1].inputs if tensor.op not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def operations_in(graph: Any) -> Iterator[Any]:
    for op in graph.get_operations():
        yield op
        for body in bodies_of(op).values():
            yield from operations_in(body)


def bodies_of(op: Any) -> dict[Any, Any]:
    """The graphs of the functions that an op calls, by attribute, or by number where it has a list."""
    return {key: function.graph for key, function in _functions_of(op).items()}


def functions_in(op: Any) -> Iterator[Any]:
    """All that it calls, however deep."""
    for function in _functions_of(op).values():
        for inner in function.graph.get_operations():
            yield from functions_in(inner)
        yield function


def _functions_of(op: Any) -> dict[Any, Any]:
    named = {}
    for definition in op.op_def.attr:
        if definition.type == "func":
            named[definition.name] = op.get_attr(definition.name)
        elif definition.type == "list(func)":
            named.update(enumerate(op.get_attr(definition.name)))
    return {key: _function(each.name, op.graph) for key, each in named.items() if each.name}


def _function(name: str, graph: Any) -> Any:
    while (found := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return found


def is_for_xla(op: Any) -> bool:
    """A call of a function that has `jit_compile=True`."""
    return bool(op.type.endswith("PartitionedCall") and op.node_def.attr["_XlaMustCompile"].b)


def copy_of(op: Any, inputs: Sequence[Any], *, widened: bool = False) -> list[Any]:
    """The same op on other tensors, in the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    for definition in op.op_def.attr if widened else ():
        if definition.type == "type":
            wide = _widest(op.get_attr(definition.name), definition.allowed_values.list.type)
            attributes[definition.name] = tf.compat.v1.AttrValue(type=wide.as_datatype_enum)
    for function in _functions_of(op).values():
        graph._add_function_recursive(function)
    made = graph.create_op(op.type, list(inputs), attrs=attributes).outputs
    for copy, original in zip(made, op.outputs, strict=True):
        handle_data_util.copy_handle_data(original, copy)
    return list(made)
