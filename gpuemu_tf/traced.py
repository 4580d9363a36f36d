"""Checking a kernel that is called inside a `tf.function`, where its arguments have no values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_core.sdk.live import LiveSite, ReferenceContract, staged, trees
from gpuemu_tf import calls, made_up_weights, operations
from gpuemu_tf.adapter import matmul_precision

_READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "Assert", "CheckNumerics", "DisableCopyOnRead")


def call_traced(site: LiveSite, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    precision = matmul_precision("cuda" if tf.config.get_visible_devices("GPU") else "cpu")
    call, arrays, before = staged.StagedCall(site, "tf", precision), None, None
    in_xla = bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))
    with call.counting_problems():
        arrays = call.add_arguments(args, kwargs)
        # XLA cannot compile a call to Python, and a SavedModel cannot store one.
        if site.mode_is_set and not in_xla and not save_context.in_save_context():
            before = list(map(tf.stop_gradient, arrays))  # Weights as they are before this step trains them.
    result = function(*args, **kwargs)
    if before is not None:
        with call.counting_problems():
            is_bare = site.request.is_bare and calls.is_compiled(function)
            if is_bare and calls.concrete_call(function, args, kwargs)[0].variables:
                raise Unchecked("variables inside a graph")
            _sample_in_graph(call, [*before, *map(tf.stop_gradient, call.add_result(result))])
    if arrays is not None and site.due(("traced", in_xla, *call.key)):
        with call.counting_problems(), tf.init_scope():
            _check_generated(
                call, function, list(map(tf.constant, call.generate(args, kwargs))), arrays, in_xla
            )
    return result


def _check_generated(
    call: staged.StagedCall, function: Any, made: Sequence[Any], given: Sequence[Any], in_xla: bool
) -> None:
    """Compile the kernel alone, as its caller is compiled, and run it on made-up values.

    Constants keep their values, and so do variables, unless they are still as an initialiser left them.
    """
    places = [place for place, array in enumerate(given) if tf.is_symbolic_tensor(array)]

    def calling(target: Function, *tensors: Any) -> Any:
        new = dict(zip(places, tensors, strict=True))
        return call.with_arguments(target, *(new.get(place, array) for place, array in enumerate(given)))

    def submit(*args: Any, **kwargs: Any) -> None:
        call.submit(
            args, kwargs, result, generated=True, is_private=len(places) < len(given), reference=reference
        )

    tensors = [made[place] for place in places]
    reference: Function | None
    alone = tf.function(lambda *values: calling(function, *values), jit_compile=in_xla)
    concrete = staged.run_alone(functools.partial(_harmless, alone, tensors))
    contract = call.site.contract
    weights = made_up_weights.for_variables(_variables_on_both_sides(contract, given, concrete))
    if call.site.request.is_bare and calls.is_compiled(function):
        reference = staged.unbound(function, function.python_function)
        vars(reference)["in_xla"] = in_xla
    else:
        reference = (
            weights.seen_by(contract.reference)
            if isinstance(contract, ReferenceContract) and weights
            else None
        )
    with weights.standing_in():
        captured = list(map(made_up_weights.handle_for, concrete.captured_inputs))
        result = staged.run_alone(functools.partial(concrete._call_flat, tensors, captured))
        calling(submit, *tensors)


def _variables_on_both_sides(contract: Any, given: Sequence[Any], concrete: Any) -> list[Any]:
    """Those that the reference will get from gpuemu. It may have its own copy of any other."""
    passed = [*given, *trees.arrays_in(contract.entry.receiver)]
    if not isinstance(contract, ReferenceContract):
        own = {id(array) for array in _reached_by(contract.op.reference)} if not contract.op.builtin else ()
        return [array for array in passed if id(array) not in own]
    if contract.passing is None:  # a twin
        return list(concrete.graph.variables)
    has_self = contract.entry.takes_receiver or contract.entry.receiver is not None
    return [*(passed if contract.passing.receiver or not has_self else ()), *_reached_by(contract.reference)]


def _reached_by(function: Any) -> list[Any]:
    tree = trees.Tree(functions=True)
    tree.adopt(function)
    tree.add(function, "")
    return [leaf.array for leaf in tree.leaves]


def _sample_in_graph(call: staged.StagedCall, tensors: Sequence[Any]) -> None:
    """The graph asks Python whether a check is due, and only then sends it the tensors."""
    call.refuse_beyond(staged.MOST_SENT_BYTES)
    settings = (*(form.dtype for form in call.forms), *call.settings)

    def is_due(sizes: np.ndarray) -> bool:
        return call.site.due(("compiled", tuple(sizes.tolist()), *settings))

    def send() -> Any:
        tf.numpy_function(lambda *values: call.receive(list(map(np.asarray, values))), tensors, [])
        return tf.constant(True)

    due = tf.numpy_function(is_due, [tf.concat([tf.shape(tensor) for tensor in tensors], 0)], tf.bool)
    tf.cond(tf.reshape(due, []), send, lambda: tf.constant(False))


def _harmless(function: Any, tensors: Sequence[Any]) -> Any:
    concrete = function.get_concrete_function(*tensors)
    for op in operations.operations_in(concrete.graph):
        bodies = operations.bodies_of(op)
        # Made-up values must not reach a moving average, a random generator or a log.
        if op.op_def.is_stateful and op.type not in _READS and not bodies:
            raise Unchecked("side effects")
        if "cond" in bodies and _compares_floats(bodies["cond"]):
            raise Unchecked("loop that depends on values")
    return concrete


def _compares_floats(graph: Any) -> bool:
    return any(tensor.dtype.is_floating for op in operations.operations_in(graph) for tensor in op.inputs)
