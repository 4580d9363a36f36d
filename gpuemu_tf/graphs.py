"""Running a TensorFlow graph op by op in float64, whatever dtypes it was traced in.

This rests on TensorFlow's eager executor and function graphs, which are private: tests/tf is the canary.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute, record
from tensorflow.python.framework import ops

from gpuemu_core.sdk.basics import Undefined, dtypes
from gpuemu_core.sdk.kernels import Arithmetic, backward_sum_error
from gpuemu_core.sdk.live import Deferred, steps
from gpuemu_tf import as_is, unspecified
from gpuemu_tf.operations import WIDER, bodies_of, cast, form_of, in_order, is_for_xla, widen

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
        *("XlaDynamicSlice", "XlaDynamicUpdateSlice", "XlaGather", "XlaPad", "XlaSharding", "XlaSort"),
    ]
)
_EXACT_FAMILIES = ("MatrixBandPart", "MatrixDiag", "MatrixSetDiag", "TensorList")
_SILENT = ("Assert", "NoOp", "PrintV2", "DisableCopyOnRead")
# In a half format, kernels round these after every term.
_TERM_BY_TERM = re.compile("AvgPool.*|Cumprod|Cumsum|Range|.*Scatter(Add|Nd|Sub)|.*Segment(Mean|Prod|Sum)")
_MAX_TRIPS = 100_000
# They hand a large input on as it is.
_PASSING = re.compile("Identity|IdentityN|StopGradient|(Stateless)?(Case|If|While)")
_WRITING = re.compile("Assign.*VariableOp|Resource(Apply|Scatter|Sparse|Strided).*|Rng.*Skip")
_BLOCK = 2**20  # elements


@dataclass(frozen=True)
class Origin:
    """Where a graph's steps ran, which only a twin knows."""

    is_twin: bool = False
    in_xla: bool = False
    custom_ops: list[str] = field(default_factory=list)  # filled in as they are met


@dataclass(frozen=True, eq=False)
class Step:
    op: Any
    inputs: Sequence[int]
    outputs: Sequence[int]
    run: Callable[[Machine, list[Any]], Sequence[Any]]
    scope: str
    in_xla: bool

    @functools.cached_property
    def dtypes(self) -> list[Any]:
        return [tensor.dtype for tensor in self.op.outputs]

    @functools.cached_property
    def passes_on(self) -> bool:
        return bool(_PASSING.fullmatch(self.op.type))


@dataclass(frozen=True)
class Plan:
    """A graph made ready to run, with the functions that it calls spelt out. Tensors are known by number."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    steps: Sequence[Step]

    @functools.cached_property
    def last_uses(self) -> list[set[int]]:
        return [set(dead).difference(self.outputs) for dead in steps.last_uses(self.steps)]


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
            operands = [values[name] for name in step.inputs]
            results = step.run(self, operands if step.passes_on else list(map(self.whole, operands)))
            for name, dtype, result in zip(step.outputs, step.dtypes, results, strict=False):
                is_held = self.widened or dtype not in WIDER or isinstance(result, Deferred)
                values[name] = result if is_held else widen(cast(result, dtype))
            for name in dead:
                values.pop(name, None)
        return [values[name] for name in plan.outputs]

    def whole(self, value: Any) -> Any:
        """A kernel's sums of products are as wrong as if its weights had been rounded."""
        if not isinstance(value, Deferred):
            return value
        wide = np.array(
            dtypes.widen(value.load({})), copy=True if value.dtype == np.float64 else None, order="C"
        )
        for start in range(0, wide.size, _BLOCK) if self.jitter and wide.dtype == np.float64 else ():
            block = wide.reshape(-1)[start : start + _BLOCK]
            block *= self.jitter(block.shape)  # type: ignore[misc]
        return tf.constant(wide)

    def rounded(self, value: Any) -> Any:
        """The result of a step that a kernel would round."""
        if self.jitter is None or value.dtype != tf.float64:
            return value
        if record.could_possibly_record():  # A tape must see the product.
            return tf.raw_ops.Mul(x=value, y=tf.constant(self.jitter(tuple(value.shape)), tf.float64))
        values = np.asarray(value._numpy())  # Several times faster than an op.
        return ops.EagerTensor(np.asarray(values * self.jitter(values.shape)), context.context().device_name)


def is_exact(kind: str) -> bool:
    return kind in _EXACT or kind.startswith(_EXACT_FAMILIES) or (kind in _SPECIAL and kind != "Cast")


def plan_of(graph: Any, origin: Origin | None = None, outputs: Sequence[Any] | None = None) -> Plan:
    """Raises Undefined for a graph that has no float64 equivalent."""
    count, made = itertools.count(), []

    def spell_out(
        graph: Any, arguments: Sequence[int], wanted: Sequence[Any], origin: Origin, outer: str
    ) -> list[int]:
        numbers = {tensor._id: number for tensor, number in zip(graph.inputs, arguments, strict=True)}
        for op in _needed(graph, wanted, origin):
            given, scope = [numbers[tensor._id] for tensor in op.inputs], outer + op.name
            if op.type.endswith("PartitionedCall"):
                body, inner = bodies_of(op)["f"], replace(origin, in_xla=origin.in_xla or is_for_xla(op))
                results = spell_out(
                    body, given, body.outputs[: len(op.outputs)], inner, scope[: scope.rfind("/") + 1]
                )
            else:
                results = [next(count) for _ in op.outputs]
                made.append(Step(op, given, results, _runner(op, origin), _layer(scope), origin.in_xla))
            numbers.update(zip((tensor._id for tensor in op.outputs), results, strict=True))
        return [numbers[tensor._id] for tensor in wanted]

    inputs = [next(count) for _ in graph.inputs]
    found = spell_out(graph, inputs, graph.outputs if outputs is None else outputs, origin or Origin(), "")
    return Plan(inputs, found, made)


def _needed(graph: Any, outputs: Sequence[Any], origin: Origin) -> list[Any]:
    """A twin leaves out what only logs, so a summary or a callback costs no check."""
    given = {tensor._id for tensor in graph.inputs}
    wanted, kept = {tensor._id for tensor in outputs} - given, []
    for op in reversed(in_order(graph)):
        if op.type in _SILENT or (op.outputs and op.outputs[0]._id in given):
            continue
        if not origin.is_twin or writes(op) or any(tensor._id in wanted for tensor in op.outputs):
            kept.append(op)
            wanted.update(tensor._id for tensor in op.inputs)
    return kept[::-1]


def writes(op: Any) -> bool:
    """To a variable."""
    inner = (each for body in bodies_of(op).values() for each in body.get_operations())
    return bool(_WRITING.fullmatch(op.type)) or any(map(writes, inner))


def _layer(name: str) -> str:
    """An op's scope. A variable's read and a constant are named as if they were inside the op that takes them."""
    return re.sub(r"(/[A-Z]\w*)*/\w+$|^\w+$", "", name)


Runner = Callable[[Machine, list[Any]], Sequence[Any]]


def _runner(op: Any, origin: Origin) -> Runner:
    kind, is_stateful = op.type, op.op_def.is_stateful and op.type != "CheckNumerics"
    if control := _CONTROL.get(kind.removeprefix("Stateless")):
        return control({key: plan_of(body, origin) for key, body in bodies_of(op).items()})
    if special := _SPECIAL.get(kind):
        return special(op)
    if as_is.is_custom(kind):
        if is_stateful or "PyFunc" in kind or not origin.is_twin:
            raise Undefined(f"a custom op ({kind}) has no float64 twin")
        origin.custom_ops.append(f"the custom op {kind}")
        return as_is.alone(op, in_xla=origin.in_xla, widened=False, is_exact=False)
    if _WRITING.fullmatch(kind) or kind == "ResourceGatherNd":
        return as_is.on_variables(op, in_xla=origin.in_xla)
    # XLA draws other numbers from a seed than TensorFlow's kernels do, so one must know which of them ran.
    if is_stateful or (kind.startswith("Stateless") and not origin.is_twin):
        raise Undefined(f"a random or stateful op ({kind}) has no float64 twin")
    if kind.startswith("Stateless"):
        return as_is.alone(op, in_xla=origin.in_xla, widened=False, is_exact="Uniform" in kind)
    if kind.startswith("Xla"):
        return as_is.alone(op, in_xla=True, widened=True, is_exact=kind in _EXACT)
    return _kernel(op, widened=kind != "Bitcast")


def _kernel(op: Any, *, widened: bool) -> Runner:
    kind, count = op.type, len(op.outputs)
    forms = [form_of(op, widened=True)] * widened + [form_of(op, widened=False)]
    is_centre = kind == "Sum" and op.name.startswith("gradient_tape/") and _sums_last_axis(op)
    exact, drifts = is_exact(kind) or not widened or _changes_nothing(op), _TERM_BY_TERM.fullmatch(kind)
    divides_in_half = kind == "RealDiv" and op.outputs[0].dtype in (tf.bfloat16, tf.float16)
    ranks = unspecified.ranking_check(op)
    only_in_xla = as_is.alone(op, in_xla=True, widened=widened, is_exact=exact)

    def run(machine: Machine, operands: list[Any]) -> Sequence[Any]:
        if machine.is_twin:
            ranks(operands)
        if machine.is_compiled and divides_in_half and operands[1].shape.num_elements() == 1:
            # XLA may multiply by the rounded reciprocal. In a model's every layer, those errors lean one way.
            return [operands[0] * widen(cast(1 / operands[1], op.outputs[0].dtype))]
        tried = forms[::-1] if machine.is_compiled and drifts else forms
        # A float64 kernel is not registered for every op that allows one; float32 is the next best.
        for attributes, types in tried:
            try:
                inputs = [cast(x, dtype) for x, dtype in zip(operands, types, strict=True)]
                results = execute.quick_execute(kind.encode(), count, inputs, attributes, context.context())
                break
            except tf.errors.NotFoundError:
                if attributes is tried[-1][0]:
                    return only_in_xla(machine, operands)
        if machine.jitter and is_centre and results[0].dtype == tf.float64:
            sizes = np.abs(inputs[0].numpy()).sum(-1).reshape(results[0].shape)
            results = [tf.constant(results[0].numpy() + backward_sum_error(machine.jitter, sizes))]
        if machine.is_compiled and kind in ("LeftShift", "RightShift"):
            return [unspecified.shifted_out(kind, operands, results[0])]
        return [widen(x) if exact else machine.rounded(widen(x)) for x in results or ()]

    return run


def _changes_nothing(op: Any) -> bool:
    """As when random numbers are scaled to lie between 0 and 1. Rounding must not move a dropout's mask."""

    def number(tensor: Any) -> Any:
        if tensor.op.type == "Sub" and None not in (parts := list(map(number, tensor.op.inputs))):
            return parts[0] - parts[1]
        return tf.get_static_value(tensor) if tensor.op.type == "Const" and tensor.shape.rank == 0 else None

    neutral = {"Mul": 1, "AddV2": 0}.get(op.type)
    return neutral is not None and neutral in map(number, op.inputs)


def _sums_last_axis(op: Any) -> bool:
    axes, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
    return bool(rank and axes is not None and np.ravel(axes).tolist() in ([-1], [rank - 1]))


def _constant(op: Any) -> Runner:
    array, dtype = tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype
    is_weight = dtype.is_floating and array.size > _BLOCK
    with context.eager_mode():  # A plan may be made while another graph is being traced.
        value = [Deferred.of(array) if is_weight else widen(tf.constant(array, dtype))]
    return lambda machine, operands: value


def _conversion(op: Any) -> Runner:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    rounds = target in WIDER and source != tf.bool and source.size >= target.size and source != target

    def run(machine: Machine, operands: list[Any]) -> Sequence[Any]:
        converted = cast(operands[0], WIDER.get(target, target))
        if machine.is_twin and machine.jitter and source.is_floating and target.is_integer:
            return [unspecified.anywhere_if_outside(operands[0], converted, machine.jitter)]
        return [machine.rounded(converted) if rounds else converted]

    return run


def _if(bodies: Mapping[Any, Plan]) -> Runner:
    branches = [bodies["else_branch"], bodies["then_branch"]]
    return lambda machine, operands: machine.run(branches[bool(operands[0])], operands[1:])


def _case(branches: Mapping[Any, Plan]) -> Runner:
    last = branches[len(branches) - 1]
    return lambda machine, operands: machine.run(branches.get(int(operands[0]), last), operands[1:])


def _while(bodies: Mapping[Any, Plan]) -> Runner:
    condition, body = bodies["cond"], bodies["body"]

    def run(machine: Machine, carry: list[Any]) -> Sequence[Any]:
        for _ in range(_MAX_TRIPS):
            if not machine.run(condition, carry)[0]:
                return carry
            carry = machine.run(body, carry)
        raise Undefined(f"a loop of the reference ran more than {_MAX_TRIPS:,} times")

    return run


def _assignment(combine: Callable[[Any, Any], Any], op: Any) -> Runner:
    def run(machine: Machine, operands: list[Any]) -> Sequence[Any]:
        operands[0].value = combine(machine.whole(operands[0].value), operands[1])
        return []

    return run


def _lookup(op: Any) -> Runner:
    rank = op.get_attr("batch_dims")

    def run(machine: Machine, operands: list[Any]) -> Sequence[Any]:
        table = operands[0].value
        if not isinstance(table, Deferred):
            return [tf.gather(table, operands[1], axis=rank, batch_dims=rank)]
        return [Deferred.of(tf.gather(table.load({}), operands[1], axis=rank, batch_dims=rank).numpy())]

    return run


_CONTROL = {"Case": _case, "If": _if, "While": _while}
_SPECIAL: Mapping[str, Callable[[Any], Runner]] = {
    **dict.fromkeys(("Identity", "IdentityN", "StopGradient"), lambda op: lambda machine, operands: operands),
    "AssignAddVariableOp": functools.partial(_assignment, tf.add),
    "AssignSubVariableOp": functools.partial(_assignment, tf.subtract),
    "AssignVariableOp": functools.partial(_assignment, lambda old, new: new),
    "Cast": _conversion,
    "Const": _constant,
    "ReadVariableOp": lambda op: lambda machine, operands: [operands[0].value],
    "ResourceGather": _lookup,
    "VariableShape": lambda op: (
        lambda machine, operands: [tf.constant(list(operands[0].value.shape), op.outputs[0].dtype)]
    ),
}
