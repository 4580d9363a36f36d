"""A graph's steps as JSON, and a `tf.function` from that. It holds no weight, and can name only what computes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from google.protobuf import json_format  # type: ignore[import-untyped]
from tensorflow.core.framework import function_pb2
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import function_deserialization

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.kernels import Form
from gpuemu_core.sdk.saving import Unsaved
from gpuemu_tf import as_is, graphs
from gpuemu_tf.operations import as_complex, as_real, functions_in

Document = dict[str, Any]

_STATEFUL = re.compile(
    r"Assert|Assign\w*VariableOp|Case|CheckNumerics|DisableCopyOnRead|If|ReadVariableOp|Resource(Apply|Gather|Scatter"
    r"|Sparse|Strided)\w*|Rng\w*Skip|StatefulPartitionedCall|VariableShape|While"
)
# A longer constant of integers is a table, where a shorter one is a shape or some axes.
_MOST_SIZES = 16


def document_of(
    plan: graphs.Plan, names: Sequence[str], is_complex: Sequence[bool]
) -> tuple[Document, list[Form]]:
    """Constants that may be weights become further inputs, whose forms come with it."""
    lifted = [step for step in plan.steps if _holds_data(step.op.node_def)]
    steps = [step for step in plan.steps if step not in set(lifted)]
    order = [*plan.inputs, *(value for step in (*lifted, *steps) for value in step.outputs)]
    numbers, library = {value: at for at, value in enumerate(order)}, function_pb2.FunctionDefLibrary()
    functions = {each.name: each for step in steps for each in functions_in(step.op)}
    library.function.extend(each.definition for each in functions.values())
    inner = [node for function in library.function for node in function.node_def]
    if any(map(_holds_data, inner)) or any(step.op.outputs[0].dtype.is_complex for step in lifted):
        raise Unsaved("it holds an array of its own that cannot be left out")
    for kind in (*(step.op.type for step in steps), *(node.op for node in inner)):
        if not _is_admitted(kind):
            raise Unsaved(f"it has a {kind}, which cannot be stored")
    document = {
        "names": [*names, *(f"lifted_{at}" for at in range(len(lifted)))],
        "complex": [at for at, is_so in enumerate(is_complex) if is_so],
        "in_xla": any(step.in_xla for step in steps),
        "steps": [
            {"node": json_format.MessageToDict(_bare(step)), "of": [numbers[value] for value in step.inputs]}
            for step in steps
        ],
        "library": json_format.MessageToDict(library),
        "outputs": [numbers[value] for value in plan.outputs],
    }
    return document, [Form(tuple(step.op.outputs[0].shape), step.op.outputs[0].dtype.name) for step in lifted]


def restored(document: Document) -> Any:
    """It takes a variable for each that the graph had, and complex numbers as pairs."""
    library = json_format.ParseDict(document["library"], function_pb2.FunctionDefLibrary())
    nodes = [json_format.ParseDict(step["node"], tf.compat.v1.NodeDef()) for step in document["steps"]]
    for node in (*nodes, *(node for function in library.function for node in function.node_def)):
        if not _is_admitted(node.op):
            raise UsageError(f"{node.op} is not a step that a record may have")
    functions = function_deserialization.load_function_def_library(library)
    for node in nodes:
        function_deserialization.fix_node_def(node, functions, "")

    def saved_steps(*given: Any) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        for function in functions.values():
            function.add_to_graph(graph)
        values = [graph.capture(x.handle) if isinstance(x, tf.Variable) else x for x in given]
        values = [as_complex(x) if at in document["complex"] else x for at, x in enumerate(values)]
        for node, step in zip(nodes, document["steps"], strict=True):
            inputs = [values[at] for at in step["of"]]
            values += graph.create_op(node.op, inputs, name=node.name, attrs=dict(node.attr)).outputs
        return [as_real(values[at]) for at in document["outputs"]]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(saved_steps)["__signature__"] = inspect.Signature(
        [inspect.Parameter(n, kind) for n in document["names"]]
    )
    return tf.function(saved_steps, jit_compile=bool(document["in_xla"]), autograph=False)


def _bare(step: graphs.Step) -> Any:
    node = tf.compat.v1.NodeDef(op=step.op.type, name=f"{step.scope}/{step.op.type}".lstrip("/"))
    for name, value in step.op.node_def.attr.items():
        if not name.startswith("_"):
            node.attr[name].CopyFrom(value)
    return node


def _holds_data(node: Any) -> bool:
    if node.op != "Const" or (tensor := node.attr["value"].tensor).dtype == tf.string:
        return False
    # One that is filled with a single value has no content.
    dtype = tf.as_dtype(tensor.dtype)
    count = len(tensor.tensor_content) // dtype.size or max(map(len, (tensor.half_val, tensor.bool_val)))
    return count > (_MOST_SIZES if dtype.is_integer else 1)


def _is_admitted(kind: str) -> bool:
    """Nothing that could open a file, which is named by a string, or run other code."""
    if (definition := op_def_registry.get(kind)) is None or as_is.is_custom(kind):
        return False
    has_text = any(each.type == tf.string for each in (*definition.input_arg, *definition.output_arg))
    is_harmless = not definition.is_stateful or _STATEFUL.fullmatch(kind)
    return bool(is_harmless) and not has_text and not re.search("Dataset|Immutable|Debug|Remote|Host", kind)
