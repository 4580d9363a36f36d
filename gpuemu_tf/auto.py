"""Under `GPUEMU_WATCH=auto`: every graph that XLA compiles is checked against the same graph run op by op."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function

from gpuemu_core.sdk.kernels import SUSPENDED
from gpuemu_core.sdk.live import LOG, Attempt, LiveSite, described, found_site
from gpuemu_tf import calls, in_graph, twin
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
            watch = _watch_of(self) if twin.is_for_xla(self) and in_graph.reads_a_dataset() else None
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
            attempt.is_twin, program = True, twin.GraphProgram.of(concrete)
            made = calls.check_of(program, [*tensors, *captured], attempt.observer, attempt.site.request)
            signature = concrete.structured_input_signature
            made.as_called = functools.partial(calls.as_called, _caller(), signature, program)
            return made

        shapes = [tensor._shape_tuple() for tensor in tensors]
        if (attempt := self.site.sample((*self._key, *shapes), check)) is None:
            return run()
        with attempt.running():
            result = run()
        attempt.finish(result)
        return result

    def in_graph(self, concrete: Any, flat: Sequence[Any], run: Callable[[], Any]) -> Any:
        """The caller's graph takes its data from an iterator, as in Keras' `fit`, so only it ever sees them."""
        _sampling_graphs.update(in_graph.enclosing())
        try:
            sampler = in_graph.InGraph(self.site, self._key, twin.GraphProgram.of(concrete), flat)
        except Exception as error:  # noqa: BLE001 - counted and logged
            next(self.site.sampler.counter)
            self.site.error(error)
            return run()
        return sampler.around(run)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while (frame := frame and frame.f_back) is not None:
        yield frame


def _caller() -> Any:
    """The `tf.function` that is being called, which its graph knows nothing of."""
    for frame in _frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
            polymorphic_function.__name__,
            "__call__",
        ):
            return frame.f_locals["self"]
    return None


def _identity(graph_name: str) -> tuple[str, str, Any]:
    """Keras gives the steps of all models the same names, so they are named after the model and its method."""
    function = inspect.unwrap(getattr(_caller(), "python_function", None))  # type: ignore[arg-type]
    module, code = str(getattr(function, "__module__", "")), getattr(function, "__code__", None)
    for frame in _frames() if module.startswith("keras") else ():
        if str(frame.f_globals.get("__name__")).startswith("keras") and _KERAS.fullmatch(
            frame.f_code.co_name
        ):
            return f"{frame.f_locals['self'].name}.{frame.f_code.co_name}", module, code
    return re.sub(r"^__backward_(.*?)(_\d+)*$", r"\1 (backward)", graph_name), module, code
