"""Ops that have no float64 kernel to stand for them. Each runs by itself, where the program ran it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gpuemu_core.sdk.kernels import suspended
from gpuemu_tf.operations import Cell, bodies_of, cast, copy_of, form_of, private_variable, widen

Runner = Callable[[Any, list[Any]], Sequence[Any]]
# What they compute is up to the code that they are given.
_OPAQUE = ("XlaCallModule", "XlaCustomCall", "XlaCustomCallV2")


def is_custom(kind: str) -> bool:
    return not (hasattr(tf.raw_ops, kind) or kind.startswith("Xla")) or "PyFunc" in kind or kind in _OPAQUE


def alone(op: Any, *, in_xla: bool, widened: bool, is_exact: bool) -> Runner:
    """In float64 if it is asked for and allowed. Otherwise the budget allows for rounding on either side of it."""
    tried = [True, False] if widened and not bodies_of(op) else [False]
    function = functools.cache(functools.partial(_function, op, in_xla))

    def run(machine: Any, operands: list[Any]) -> Sequence[Any]:
        while True:
            rounds = not tried[0] and not is_exact
            given = [machine.rounded(x) if rounds else x for x in operands]
            try:
                results = _run(op, function(tried[0]), given, widened=tried[0])
                break
            except (tf.errors.OpError, ValueError):
                if len(tried) == 1:
                    raise
                tried.pop(0)
        return [widen(x) if is_exact else machine.rounded(widen(x)) for x in results]

    return run


def on_variables(op: Any, *, in_xla: bool) -> Runner:
    """A sparse update, an optimiser's fused step or a generator's skip, on variables made for the purpose."""
    function = _function(op, in_xla and op.type.startswith("Rng"), True)

    def run(machine: Any, operands: list[Any]) -> Sequence[Any]:
        cells = {at: machine.whole(x.value) for at, x in enumerate(operands) if isinstance(x, Cell)}
        made = {at: private_variable(value) for at, value in cells.items()}
        results = _run(op, function, [made.get(at, x) for at, x in enumerate(operands)], widened=True)
        for at, before in cells.items() if op.type != "ResourceGatherNd" else ():
            after = made[at].read_value()
            if machine.jitter and after.dtype == tf.float64:
                change = after - before
                after = tf.where(tf.math.is_finite(change), before + machine.rounded(change), after)
            operands[at].value = after
        return results

    return run


def _function(op: Any, in_xla: bool, widened: bool) -> Any:
    def only_this(*inputs: Any) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        tensors = [graph.capture(x.handle) if isinstance(x, tf.Variable) else x for x in inputs]
        return copy_of(op, tensors, widened=widened)

    return tf.function(only_this, jit_compile=in_xla, autograph=False)


def _run(op: Any, function: Any, operands: Sequence[Any], *, widened: bool) -> list[Any]:
    types = form_of(op, widened=widened)[1]
    inputs = [
        x if isinstance(x, tf.Variable) else cast(x, dtype) for x, dtype in zip(operands, types, strict=True)
    ]
    # Random numbers, and kernels of a user's own, belong to the device that the program runs on.
    is_placed = op.type.startswith("Stateless") or is_custom(op.type)
    with suspended(), tf.device(None if is_placed else "CPU:0"):
        return list(function.get_concrete_function(*inputs)(*inputs))
