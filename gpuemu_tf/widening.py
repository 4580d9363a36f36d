"""Running a TensorFlow reference in float64, whatever dtypes its code names.

This rests on TensorFlow's tracing and op callbacks, which are private: tests/tf is the canary.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, record
from tensorflow.python.framework import func_graph, op_callbacks

from gpuemu_core.sdk.basics import Undefined
from gpuemu_core.sdk.kernels import Arithmetic, FlatFunction, Spec, Traces, narrowed
from gpuemu_tf import graphs, made_up_weights, operations
from gpuemu_tf.arrays import from_numpy

Program = Callable[[Sequence[np.ndarray], Arithmetic], Sequence[Any]]

_traces: Traces[Program | None] = Traces()
_interception = threading.RLock()
_machine: contextvars.ContextVar[graphs.Machine | None] = contextvars.ContextVar("machine", default=None)
_ON_VARIABLES = re.compile("Resource|Variable|VarHandle")


def evaluate(function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Sequence[Any]:
    with context.eager_mode(), tf.device("CPU:0"):
        if program := _traces.get(function, arrays, arithmetic.widened, _trace):
            return program(arrays, arithmetic)
        with _intercepting(graphs.Machine(arithmetic)):
            return function(*map(from_numpy, arrays))


def _trace(function: FlatFunction, specs: Sequence[Spec], widened: bool) -> Program | None:
    """None for a reference that needs values, as one with Python branches or calls to numpy does."""
    attempts = [(specs, True), (specs, False), *((narrow, False) for narrow in narrowed(specs))]
    for signature, drop_casts in attempts if widened else [(specs, False)]:
        graph = func_graph.FuncGraph("reference")
        try:
            with graph.as_default(), _dropping_casts(graph) if drop_casts else contextlib.nullcontext():
                arguments = [tf.raw_ops.Placeholder(dtype=spec.dtype, shape=spec.shape) for spec in signature]
                results = [None if y is None else tf.convert_to_tensor(y) for y in function(*arguments)]
        except (tf.errors.OperatorNotAllowedInGraphError, NotImplementedError, AttributeError):
            return None
        except (TypeError, ValueError, AssertionError):
            continue
        if drop_casts and any(op.type == "Bitcast" for op in graph.get_operations()):
            continue  # It would read the bits of the wrong format.
        graph.inputs = [*arguments, *graph.internal_captures]
        graph.outputs = [result for result in results if result is not None]
        with made_up_weights.as_when_traced(graph):
            held = [_captured(tensor) for tensor in graph.external_captures]
        return functools.partial(_run, graphs.plan_of(graph), held, [y is not None for y in results])
    return None


def _run(
    plan: graphs.Plan,
    held: Sequence[Any],
    present: Sequence[bool],
    arrays: Sequence[np.ndarray],
    arithmetic: Arithmetic,
) -> Sequence[Any]:
    arguments = [operations.widen(from_numpy(values)) for values in arrays]
    machine = graphs.Machine(arithmetic)
    results = map(machine.whole, machine.run(plan, [*arguments, *map(_private, held)]))
    return [next(results) if given else None for given in present]


def _captured(tensor: Any) -> Any:
    """A tensor that a graph closes over; for a variable, the value that it has now."""
    if tensor.dtype != tf.resource:
        return tensor
    if (spec := operations.variable_spec(tensor)) is None:
        raise Undefined("a resource that is not a variable has no float64 twin")
    return operations.Cell(operations.read(made_up_weights.handle_for(tensor), spec.dtype))


def _private(held: Any) -> Any:
    """What `_captured` gave, in float64 and for one run."""
    return (
        operations.Cell(_private(held.value)) if isinstance(held, operations.Cell) else operations.widen(held)
    )


@contextlib.contextmanager
def _dropping_casts(graph: Any) -> Iterator[None]:
    """A Python number takes the type of the tensor that it meets, and is rounded while tracing.

    So a cast down from float64 is followed by one back. Not in a nested `tf.function`, which keeps its traces.
    """

    def cast_back(kind: Any, inputs: Any, attributes: Any, outputs: Any, **where: Any) -> Any:
        ours = kind in ("Cast", b"Cast") and where.get("graph") is graph
        if not ours or inputs[0].dtype != tf.float64 or outputs[0].dtype not in operations.WIDER:
            return None
        with record.stop_recording():  # A tape is about to record the pair as one cast.
            return [operations.widen(outputs[0])]

    op_callbacks.add_op_callback(cast_back)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(cast_back)


@contextlib.contextmanager
def _using(machine: graphs.Machine | None) -> Iterator[None]:
    token = _machine.set(machine)
    try:
        yield
    finally:
        _machine.reset(token)


@contextlib.contextmanager
def _intercepting(machine: graphs.Machine) -> Iterator[None]:
    """Widens each eager op of this thread as it is called. Other threads' ops pass straight through."""

    def execute(runtime: Any, kind: str, name: Any, *rest: Any) -> Any:
        if _machine.get() is not None and _ON_VARIABLES.search(kind):
            return original(runtime, kind, name, *map(made_up_weights.handle_for, rest))
        if _machine.get() is None or not machine.widened:
            return original(runtime, kind, name, *rest)
        if kind == "Bitcast":
            raise NotImplementedError("reinterpreting bits has no float64 equivalent")
        with _using(None):
            results = original(runtime, kind, name, *_widened(rest))
            if results is None or graphs.is_exact(kind):
                return results
            return tf.nest.map_structure(machine.rounded, results)

    with _interception, _using(machine):
        original, pywrap_tfe.TFE_Py_FastPathExecute = pywrap_tfe.TFE_Py_FastPathExecute, execute
        try:
            yield
        finally:
            pywrap_tfe.TFE_Py_FastPathExecute = original


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    if isinstance(value, tf.DType):
        return operations.WIDER.get(value, value)
    return operations.widen(value) if isinstance(value, tf.Tensor | tf.Variable) else value
