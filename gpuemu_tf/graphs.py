"""Running a TensorFlow graph op by op in float64, whatever dtypes it was traced in.

This rests on TensorFlow's eager executor and function graphs, which are private: tests/tf is the canary.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from gpuemu_core.sdk.basics import Undefined
from gpuemu_core.sdk.kernels import Arithmetic, backward_sum_error
from gpuemu_tf import unspecified

WIDER = {tf.float16: tf.float64, tf.bfloat16: tf.float64, tf.float32: tf.float64, tf.complex64: tf.complex128}
# They select, move or negate, so rounding never changes their results.
_EXACT = frozenset(
    [
        *("Abs", "BatchToSpaceND", "BroadcastTo", "Ceil", "CheckNumerics", "ClipByValue", "ConcatV2"),
        *("ConjugateTranspose", "DepthToSpace", "Diag", "DiagPart", "DynamicPartition", "DynamicStitch"),
        *(
            "EnsureShape",
            "ExpandDims",
            "ExtractImagePatches",
            "Fill",
            "Floor",
            "Gather",
            "GatherNd",
            "GatherV2",
        ),
        *(
            "Imag",
            "Max",
            "MaxPool",
            "MaxPool3D",
            "MaxPoolV2",
            "Maximum",
            "Min",
            "Minimum",
            "MirrorPad",
            "Neg",
        ),
        *("OneHot", "OnesLike", "OptionalGetValue", "Pack", "Pad", "PadV2", "Real", "Relu", "Relu6"),
        *("Relu6Grad", "ReluGrad", "Reshape", "ReverseSequence", "ReverseV2", "Rint", "Roll", "Round"),
        *("SegmentMax", "SegmentMin", "Select", "SelectV2", "Sign", "Slice", "Snapshot", "SpaceToBatchND"),
        *("SpaceToDepth", "Split", "SplitV", "Squeeze", "StridedSlice", "StridedSliceGrad", "Tile", "TopKV2"),
        *("TensorScatterMax", "TensorScatterMin", "TensorScatterUpdate", "TensorStridedSliceUpdate"),
        *("Transpose", "Unique", "Unpack", "UnsortedSegmentMax", "UnsortedSegmentMin", "ZerosLike"),
    ]
)
_EXACT_FAMILIES = ("MatrixBandPart", "MatrixDiag", "MatrixSetDiag", "TensorList")
_SILENT = ("Assert", "NoOp", "PrintV2", "DisableCopyOnRead")
# In a half format, kernels round these after every term.
_TERM_BY_TERM = re.compile("AvgPool.*|Cumprod|Cumsum|Range|.*Scatter(Add|Nd|Sub)|.*Segment(Mean|Prod|Sum)")
_MAX_TRIPS = 100_000


@dataclass
class Cell:
    """A private stand-in for a variable, so that a reference never changes the user's."""

    value: Any


@dataclass(frozen=True)
class Step:
    inputs: Sequence[int]
    outputs: Sequence[int]
    dtypes: Sequence[Any]
    run: Callable[[Machine, list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Plan:
    """A graph made ready to run. Tensors are known by the ids that they had in it."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    steps: Sequence[Step]
    last_uses: Sequence[Sequence[int]]


class Machine:
    """Holds every float in float64. Unless widened, each is first rounded to its type in the graph."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.jitter, self.widened = arithmetic.jitter, arithmetic.widened
        # A twin stands for compiled code. At its own precision it errs as that code may.
        self.is_twin = False

    @property
    def is_compiled(self) -> bool:
        return self.is_twin and not self.widened

    def run(self, plan: Plan, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(plan.inputs, arguments, strict=True))
        for step, dead in zip(plan.steps, plan.last_uses, strict=True):
            results = step.run(self, [values[name] for name in step.inputs])
            for name, dtype, result in zip(step.outputs, step.dtypes, results, strict=False):
                values[name] = result if self.widened or dtype not in WIDER else widen(_cast(result, dtype))
            for name in dead:
                values.pop(name, None)
        return [values[name] for name in plan.outputs]

    def rounded(self, value: Any) -> Any:
        """The result of a step that a kernel would round."""
        if self.jitter is None or value.dtype != tf.float64:
            return value
        return tf.raw_ops.Mul(x=value, y=tf.constant(self.jitter(tuple(value.shape)), tf.float64))


def widen(value: Any) -> Any:
    return _cast(value, WIDER.get(value.dtype, value.dtype))


def is_exact(kind: str) -> bool:
    return kind in _EXACT or kind.startswith(_EXACT_FAMILIES) or (kind in _SPECIAL and kind != "Cast")


def plan_of(graph: Any) -> Plan:
    """Raises Undefined for a graph that has no float64 equivalent."""
    given = {tensor._id for tensor in graph.inputs}
    steps = [
        Step(
            [t._id for t in op.inputs],
            [t._id for t in op.outputs],
            [t.dtype for t in op.outputs],
            _runner(op),
        )
        for op in graph.get_operations()
        if op.type not in _SILENT and not (op.outputs and op.outputs[0]._id in given)
    ]
    outputs = [tensor._id for tensor in graph.outputs]
    last = {name: number for number, step in enumerate(steps) for name in step.inputs}
    last_uses: list[list[int]] = [[] for _ in steps]
    for name in last.keys() - set(outputs):
        last_uses[last[name]].append(name)
    return Plan([tensor._id for tensor in graph.inputs], outputs, steps, last_uses)


Runner = Callable[[Machine, list[Any]], Sequence[Any]]


def _runner(op: Any) -> Runner:
    if special := _SPECIAL.get(op.type.removeprefix("Stateless").removeprefix("Stateful")):
        return special(op)
    if "PyFunc" in op.type or op.type.startswith("Xla") or not hasattr(tf.raw_ops, op.type):
        raise Undefined(f"a custom op ({op.type}) has no float64 twin")
    # XLA may draw other numbers from the same seed, so a stateless random op is no better.
    if (op.op_def.is_stateful and op.type != "CheckNumerics") or op.type.startswith("Stateless"):
        raise Undefined(f"a random or stateful op ({op.type}) has no float64 twin")
    return _kernel(op, widened=op.type != "Bitcast")


def _kernel(op: Any, *, widened: bool) -> Runner:
    kind, count = op.type, len(op.outputs)
    forms = [_form(op, widened=True)] * widened + [_form(op, widened=False)]
    is_centre = kind == "Sum" and op.name.startswith("gradient_tape/") and _sums_last_axis(op)
    exact, drifts = is_exact(kind) or not widened, _TERM_BY_TERM.fullmatch(kind)
    ranks = unspecified.ranking_check(op)

    def run(machine: Machine, operands: list[Any]) -> Sequence[Any]:
        if machine.is_twin:
            ranks(operands)
        tried = forms[::-1] if machine.is_compiled and drifts else forms
        # A float64 kernel is not registered for every op that allows one; float32 is the next best.
        for attributes, types in tried:
            try:
                inputs = [_cast(x, dtype) for x, dtype in zip(operands, types, strict=True)]
                results = execute.quick_execute(kind.encode(), count, inputs, attributes, context.context())
                break
            except tf.errors.NotFoundError:
                if attributes is tried[-1][0]:
                    raise
        if machine.jitter and is_centre and results[0].dtype == tf.float64:
            sizes = np.abs(inputs[0].numpy()).sum(-1).reshape(results[0].shape)
            results = [tf.constant(results[0].numpy() + backward_sum_error(machine.jitter, sizes))]
        if machine.is_compiled and kind in ("LeftShift", "RightShift"):
            return [unspecified.shifted_out(kind, operands, results[0])]
        return [widen(x) if exact else machine.rounded(widen(x)) for x in results or ()]

    return run


def _sums_last_axis(op: Any) -> bool:
    axes, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
    return bool(rank and axes is not None and np.ravel(axes).tolist() in ([-1], [rank - 1]))


def _form(op: Any, *, widened: bool) -> tuple[tuple[Any, ...], list[Any]]:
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


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, Cell):
        raise Undefined("an op on a variable has no float64 twin")
    return value if value.dtype == dtype else tf.raw_ops.Cast(x=value, DstT=dtype)


def _constant(op: Any) -> Runner:
    value = [widen(tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype))]
    return lambda machine, operands: value


def _conversion(op: Any) -> Runner:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    rounds = target in WIDER and source != tf.bool and source.size >= target.size and source != target

    def run(machine: Machine, operands: list[Any]) -> Sequence[Any]:
        converted = _cast(operands[0], WIDER.get(target, target))
        if machine.is_twin and machine.jitter and source.is_floating and target.is_integer:
            return [unspecified.anywhere_if_outside(operands[0], converted, machine.jitter)]
        return [machine.rounded(converted) if rounds else converted]

    return run


def operations_in(graph: Any) -> Iterator[Any]:
    for op in graph.get_operations():
        yield op
        for body in bodies_of(op).values():
            yield from operations_in(body)


def bodies_of(op: Any) -> dict[Any, Any]:
    """The graphs of the functions that an op calls, by attribute, or by number where it has a list."""
    named = {}
    for definition in op.op_def.attr:
        if definition.type == "func":
            named[definition.name] = op.get_attr(definition.name)
        elif definition.type == "list(func)":
            named.update(enumerate(op.get_attr(definition.name)))
    return {key: _graph_of(function.name, op.graph) for key, function in named.items()}


def _graph_of(name: str, graph: Any) -> Any:
    while (found := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return found.graph


def _call(op: Any) -> Runner:
    body = plan_of(bodies_of(op)["f"])
    return lambda machine, operands: machine.run(body, operands)


def _if(op: Any) -> Runner:
    branches = [plan_of(bodies_of(op)[name]) for name in ("else_branch", "then_branch")]
    return lambda machine, operands: machine.run(branches[bool(operands[0])], operands[1:])


def _case(op: Any) -> Runner:
    branches = {number: plan_of(body) for number, body in bodies_of(op).items()}
    last = branches[len(branches) - 1]
    return lambda machine, operands: machine.run(branches.get(int(operands[0]), last), operands[1:])


def _while(op: Any) -> Runner:
    condition, body = (plan_of(bodies_of(op)[name]) for name in ("cond", "body"))

    def run(machine: Machine, carry: list[Any]) -> Sequence[Any]:
        for _ in range(_MAX_TRIPS):
            if not machine.run(condition, carry)[0]:
                return carry
            carry = machine.run(body, carry)
        raise Undefined(f"a loop of the reference ran more than {_MAX_TRIPS:,} times")

    return run


def _assignment(combine: Callable[[Any, Any], Any], op: Any) -> Runner:
    def run(machine: Machine, operands: list[Any]) -> Sequence[Any]:
        operands[0].value = combine(operands[0].value, operands[1])
        return []

    return run


def _lookup(op: Any) -> Runner:
    rank = op.get_attr("batch_dims")
    return lambda machine, operands: [tf.gather(operands[0].value, operands[1], axis=rank, batch_dims=rank)]


_SPECIAL: Mapping[str, Callable[[Any], Runner]] = {
    **dict.fromkeys(("Identity", "IdentityN", "StopGradient"), lambda op: lambda machine, operands: operands),
    "AssignAddVariableOp": functools.partial(_assignment, tf.add),
    "AssignSubVariableOp": functools.partial(_assignment, tf.subtract),
    "AssignVariableOp": functools.partial(_assignment, lambda old, new: new),
    "Case": _case,
    "Cast": _conversion,
    "Const": _constant,
    "If": _if,
    "PartitionedCall": _call,
    "ReadVariableOp": lambda op: lambda machine, operands: [operands[0].value],
    "ResourceGather": _lookup,
    "VariableShape": lambda op: lambda machine, operands: [tf.shape(operands[0].value, op.outputs[0].dtype)],
    "While": _while,
}
