"""Sampling the calls that a graph makes of XLA, where only the graph sees the data: it reads them from an iterator."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from gpuemu_core.sdk.kernels import Unchecked
from gpuemu_core.sdk.live import OVERWRITTEN, Attempt, LiveSite, ProgramCheck
from gpuemu_tf import twin

# Beyond so many calls that have begun and not ended, the oldest is taken to have raised.
_MOST_BEGUN = 4


class InGraph:
    """The graph asks Python whether a check is due, and only then sends it the tensors. XLA's part is unchanged."""

    def __init__(
        self, site: LiveSite, key: tuple[Hashable, ...], program: twin.GraphProgram, flat: Sequence[Any]
    ) -> None:
        self._site, self._key, self._program = site, key, program
        self._sent = [at for at in program.sources if tf.is_symbolic_tensor(flat[at])]
        if any(flat[at].dtype == tf.resource for at in self._sent):
            raise Unchecked("its variables are arguments of the graph that calls it")
        if tf.distribute.has_strategy():
            raise Unchecked("it runs under a distribution strategy")
        self._given = [flat[at] for at in self._sent]
        self._flat = [None if tf.is_symbolic_tensor(tensor) else tensor for tensor in flat]
        self._begun: dict[int, Attempt] = {}
        self._tickets = itertools.count(1)

    def around(self, run: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        handles = [self._flat[self._program.sources[at]] for at in self._program.variables]
        given, self._given = self._given, []
        # TensorFlow orders an op that takes a variable after all earlier uses of it, and before all later ones.
        with _beside_xla(graph, [tf.identity_n(handles)[0].op] if handles else []):
            sizes = tf.concat([[0], *map(tf.shape, given)], 0)
            ticket = tf.reshape(tf.numpy_function(self._begin, [sizes], tf.int64), [])
        start = len(graph.get_operations())
        with tf.control_dependencies([ticket]):
            result = run()
        called = [op for op in graph.get_operations()[start:] if op.type.endswith("PartitionedCall")]
        returned = twin.tensors_in(result)
        sent = [ticket, *given, *(returned[at] for at in self._program.kept)]

        def send() -> Any:
            tf.py_function(self._receive, list(map(tf.stop_gradient, sent)), [])
            return tf.constant(True)

        with _beside_xla(graph, called):
            done = tf.cond(ticket > 0, send, lambda: tf.constant(False))
        with tf.control_dependencies([done]):
            tf.identity_n(handles or [done])
        return result

    def _begin(self, sizes: np.ndarray) -> np.int64:
        """0 if the call is not due."""
        with context.eager_mode():
            check = functools.partial(_InTwoSteps, self._program, self._flat)
            attempt = self._site.sample((*self._key, tuple(sizes.tolist())), check)
        if attempt is None:
            return np.int64(0)
        self._begun[ticket := next(self._tickets)] = attempt
        if (lost := self._begun.pop(ticket - _MOST_BEGUN, None)) is not None:
            lost.abandon()
        return np.int64(ticket)

    def _receive(self, ticket: Any, *tensors: Any) -> None:
        if (attempt := self._begun.pop(int(ticket), None)) is None:
            return
        given, returned = tensors[: len(self._sent)], tensors[len(self._sent) :]
        attempt.finish(
            (dict(zip(self._sent, given, strict=True)), dict(zip(self._program.kept, returned, strict=True)))
        )


class _InTwoSteps:
    """A check that reads the variables before the call, and gets the call's tensors only with its results."""

    def __init__(self, program: twin.GraphProgram, flat: Sequence[Any], attempt: Attempt) -> None:
        specs = (program.variables[at] for at in program.written)
        if sum((spec.shape.num_elements() or 0) * spec.dtype.size for spec in specs) > attempt.copier.limit:
            raise Unchecked(OVERWRITTEN)
        attempt.is_twin = True
        self._begun: Any = program, flat, attempt, program.variables_now(flat)

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        (program, flat, attempt, before), self._begun = self._begun, None
        flat = [result[0].get(at, tensor) for at, tensor in enumerate(flat)]
        results = functools.partial(program.made_by, flat)
        check = ProgramCheck(
            program,
            program.arrays(flat, before),
            results,
            attempt.observer,
            attempt.site.request,
            overwritten=program.written,
        )
        check.finish(result[1], current)
        self._check = check

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_check"), name)


def enclosing() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while isinstance(graph, tf.__internal__.FuncGraph):
        yield graph
        graph = graph.outer_graph


def reads_a_dataset() -> bool:
    """XLA cannot compile a call to Python, and a SavedModel cannot store one."""
    for graph in () if save_context.in_save_context() else enclosing():
        if control_flow_util.GraphOrParentsInXlaContext(graph.outer_graph):
            break
        if any(op.type.startswith("Iterator") for op in graph.get_operations()):
            return True
        if not graph.is_control_flow_graph:
            break
    return False


@contextlib.contextmanager
def _beside_xla(graph: Any, after: Sequence[Any]) -> Iterator[None]:
    """While a compiled function is called, TensorFlow takes all that is traced for part of it."""
    inside = graph._get_control_flow_context()
    graph._set_control_flow_context(None)
    try:
        with tf.control_dependencies(list(after)):
            yield
    finally:
        graph._set_control_flow_context(inside)
