"""Under `GPUEMU_WATCH=auto`: every graph that XLA compiles is checked against the same graph run op by op."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from gpuemu_core.sdk.kernels import SUSPENDED, Unchecked
from gpuemu_core.sdk.live import LOG, OVERWRITTEN, Attempt, LiveSite, ProgramCheck, described, found_site
from gpuemu_tf import calls, twin
from gpuemu_tf.operations import is_for_xla, operations_in

_WATCH = "_gpuemu_watch"
_KERAS = re.compile("fit|evaluate|predict|(train|test|predict)_on_batch")
_sites: dict[Hashable, LiveSite] = {}
_sampling_graphs: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    """Every call of a graph comes through this method: a `tf.function`'s, a SavedModel's and a tape's."""
    plain = concrete_function.ConcreteFunction._call_flat

    @functools.wraps(plain)
    def call_flat(self: Any, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        watch = vars(self).get(_WATCH, _WATCH)
        if watch is None or SUSPENDED.get():
            return plain(self, tensor_inputs, captured_inputs)
        run = functools.partial(plain, self, tensor_inputs, captured_inputs)
        if not context.executing_eagerly():
            watch = _watch_of(self) if twin.is_for_xla(self) and _reads_a_dataset() else None
            return watch.in_graph(self, [*tensor_inputs, *captured_inputs], run) if watch else run()
        if watch is _WATCH and (watch := _watch_of(self)) is None:
            return run()
        return watch.eagerly(self, tensor_inputs, captured_inputs, run)

    concrete_function.ConcreteFunction._call_flat = call_flat


def _watch_of(concrete: Any) -> _Watch | None:
    """A plain graph that calls XLA is checked as a whole, so that nothing need be added to it."""
    if _WATCH not in vars(concrete):
        watch = None
        try:
            has_xla = twin.is_for_xla(concrete) or any(map(is_for_xla, operations_in(concrete.graph)))
            if has_xla and concrete.graph not in _sampling_graphs:
                identity = _identity(concrete.graph.name)
                watch = None if identity[2] in calls.NAMED else _Watch(concrete, identity)
        except Exception as error:  # noqa: BLE001 - it must not reach the program
            LOG.warning("gpuemu: %s cannot be watched: %s", concrete.graph.name, described(error))
        vars(concrete)[_WATCH] = watch
    return vars(concrete)[_WATCH]  # type: ignore[no-any-return]


class _Watch:
    def __init__(self, concrete: Any, identity: tuple[str, str, Any]) -> None:
        self.site = _sites.get(identity) or _sites.setdefault(identity, found_site(*identity))
        settings = (
            x
            for x in tf.nest.flatten(concrete.structured_input_signature)
            if isinstance(x, int | float | str)
        )
        steps = tuple(op.type for op in operations_in(concrete.graph))
        self._key = (
            f"{hash(steps):x}",
            *settings,
            *dict.fromkeys(x.dtype.name for x in concrete.graph.inputs),
        )

    def eagerly(self, concrete: Any, tensors: list[Any], captured: list[Any], run: Callable[[], Any]) -> Any:
        def check(attempt: Attempt) -> Any:
            return calls.check_of(twin.GraphProgram.of(concrete), [*tensors, *captured], attempt)

        shapes = [tensor._shape_tuple() for tensor in tensors]
        if (attempt := self.site.sample((*self._key, *shapes), check)) is None:
            return run()
        with attempt.running():
            result = run()
        attempt.finish(result)
        return result

    def in_graph(self, concrete: Any, flat: Sequence[Any], run: Callable[[], Any]) -> Any:
        """The caller's graph takes its data from an iterator, as in Keras' `fit`, so only it ever sees them."""
        _sampling_graphs.update(_enclosing())
        try:
            sampler = _InGraph(self.site, self._key, twin.GraphProgram.of(concrete), flat)
        except Exception as error:  # noqa: BLE001 - counted and logged
            next(self.site.sampler.counter)
            self.site.error(error)
            return run()
        return sampler.around(run)


class _InGraph:
    """The graph asks Python whether a check is due, and only then sends it the tensors. XLA's part is unchanged."""

    def __init__(
        self, site: LiveSite, key: tuple[Hashable, ...], program: twin.GraphProgram, flat: Sequence[Any]
    ) -> None:
        self._site, self._key, self._program = site, key, program
        self._sent = [at for at in program.sources if tf.is_symbolic_tensor(flat[at])]
        if any(flat[at].dtype == tf.resource for at in self._sent):
            raise Unchecked("its variables are arguments of the graph that calls it")
        self._given = [flat[at] for at in self._sent]
        self._flat = [None if tf.is_symbolic_tensor(tensor) else tensor for tensor in flat]
        self._begun: list[Attempt] = []

    def around(self, run: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        handles = [self._flat[self._program.sources[at]] for at in self._program.variables]
        given, self._given = self._given, []
        # TensorFlow orders an op that takes a variable after all earlier uses of it, and before all later ones.
        with _beside_xla(graph, [tf.identity_n(handles)[0].op] if handles else []):
            sizes = tf.concat([[0], *map(tf.shape, given)], 0)
            due = tf.reshape(tf.numpy_function(self._is_due, [sizes], tf.bool), [])
        start = len(graph.get_operations())
        with tf.control_dependencies([due]):
            result = run()
        called = [op for op in graph.get_operations()[start:] if op.type.endswith("PartitionedCall")]
        returned = twin.tensors_in(result)
        sent = [*given, *(returned[at] for at in self._program.kept)]

        def send() -> Any:
            tf.py_function(self._receive, list(map(tf.stop_gradient, sent)), [])
            return tf.constant(True)

        with _beside_xla(graph, called):
            done = tf.cond(tf.identity(due), send, lambda: tf.constant(False))
        with tf.control_dependencies([done]):
            tf.identity_n(handles or [done])
        return result

    def _is_due(self, sizes: np.ndarray) -> bool:
        with context.eager_mode():
            check = functools.partial(_InTwoSteps, self._program, self._flat)
            attempt = self._site.sample((*self._key, tuple(sizes.tolist())), check)
        self._begun += filter(None, [attempt])
        return attempt is not None

    def _receive(self, *tensors: Any) -> None:
        attempt = self._begun.pop()
        while self._begun:
            self._begun.pop().abandon()  # Its step raised.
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
        self._begun: Any = program, flat, attempt, program.variables_now(flat)

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        (program, flat, attempt, before), self._begun = self._begun, None
        flat = [result[0].get(at, tensor) for at, tensor in enumerate(flat)]
        results = functools.partial(program.made_by, flat)
        check = ProgramCheck(
            program, program.arrays(flat, before), results, attempt, overwritten=program.written
        )
        check.finish(result[1], current)
        self._check = check

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_check"), name)


def _enclosing() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while isinstance(graph, tf.__internal__.FuncGraph):
        yield graph
        graph = graph.outer_graph


def _reads_a_dataset() -> bool:
    """XLA cannot compile a call to Python, and a SavedModel cannot store one."""
    for graph in () if save_context.in_save_context() else _enclosing():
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


def _identity(graph_name: str) -> tuple[str, str, Any]:
    """Keras gives the steps of all models the same names, so they are named after the model and its method."""
    name, module, code = re.sub(r"^__backward_(.*?)(_\d+)*$", r"\1 (backward)", graph_name), "", None
    frame: FrameType | None = sys._getframe()
    while (frame := frame and frame.f_back) is not None:
        home, method = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if code is None and home == polymorphic_function.__name__ and method == "__call__":
            function = inspect.unwrap(frame.f_locals["self"].python_function)
            module, code = str(getattr(function, "__module__", "")), getattr(function, "__code__", None)
        if module.startswith("keras") and home.startswith("keras") and _KERAS.fullmatch(method):
            return f"{frame.f_locals['self'].name}.{method}", module, code
    return name, module, code
