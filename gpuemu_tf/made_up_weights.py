"""Stand-ins for weights that are still all ones or all zeros, on which a layer that ignores them would pass.

The program's variables are never written to: the kernel's graph and the reference are given other handles.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gpuemu_core.sdk.basics import Rng, dtypes
from gpuemu_core.sdk.kernels import Function
from gpuemu_tf.operations import private_variable

# Other state may be tied to its neighbours, as a scale is to its inverse, or be a mask.
_LEARNED = re.compile("weight|kernel|bias|gamma|beta|lora|mean|varian|moving|running|^(scale|offset|shift)$")
_of_graphs: weakref.WeakKeyDictionary[Any, Weights] = weakref.WeakKeyDictionary()
_current: contextvars.ContextVar[Weights] = contextvars.ContextVar("gpuemu_weights")


class Weights(dict[int, tuple[Any, Any]]):
    """By the id of a variable's handle: that handle, and the variable that stands in."""

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._hide_from_graphs()

    def _hide_from_graphs(self) -> None:
        """A graph that is being traced notes each variable that is read, and fails to run once that is freed."""
        graph = tf.compat.v1.get_default_graph() if self and tf.executing_eagerly() else None
        while isinstance(graph, tf.__internal__.FuncGraph):
            for _, variable in self.values():
                graph._watched_variables.discard(variable)
            graph = graph.outer_graph

    def seen_by(self, reference: Function) -> Function:
        """The reference, reading the stand-ins of whatever variables it closes over."""

        @functools.wraps(reference, updated=())
        def with_stand_ins(*args: Any, **kwargs: Any) -> Any:
            if not tf.executing_eagerly():
                _of_graphs[tf.compat.v1.get_default_graph()] = self
            with self.standing_in():
                return reference(*args, **kwargs)

        return with_stand_ins


def for_variables(arrays: Iterable[Any]) -> Weights:
    weights = Weights()
    for array in arrays:
        variable = _variable(array)
        if variable is None or not variable.dtype.is_floating or id(variable.handle) in weights:
            continue
        name = variable.name.rpartition("/")[2].removesuffix(":0")
        is_learned = array.trainable or variable.trainable or (_LEARNED.search(name) and "inv" not in name)
        if is_learned and is_untouched(values := dtypes.widen(variable.numpy())):
            made = dtypes.round_to(_like(values, Rng(0, "weights", len(weights))), variable.dtype.name)
            with tf.device(variable.device):
                weights[id(variable.handle)] = variable.handle, private_variable(made)
    return weights


def as_when_traced(graph: Any) -> contextlib.AbstractContextManager[None]:
    return _of_graphs.get(graph, Weights()).standing_in()


def handle_for(value: Any) -> Any:
    found = _current.get({}).get(id(value))  # type: ignore[call-overload]
    return value if found is None else found[1].handle


def stand_in_for(array: Any) -> Any:
    if not (weights := _current.get(None)) or (variable := _variable(array)) is None:
        return array
    return weights.get(id(variable.handle), (None, array))[1]


def _variable(array: Any) -> Any:
    """Keras wraps TensorFlow's."""
    variable = getattr(array, "_value", array)
    return (
        variable if isinstance(variable, tf.Variable) and not tf.is_symbolic_tensor(variable.handle) else None
    )


def is_untouched(values: np.ndarray) -> bool:
    """One value, or two as in an identity matrix or a forget gate's bias. Random ones need no stand-in."""
    values = np.asarray(values)
    return bool(values.size) and bool(((values == values.min()) | (values == values.max())).all())


def _like(values: np.ndarray, rng: Rng) -> np.ndarray:
    """What is positive stays so: it may be a variance."""
    noise = rng.gaussian(values.shape)
    if (values > 0).all():
        return np.asarray(np.maximum(values, 1) * np.exp(noise / 2))
    return np.asarray(values + noise / math.sqrt(math.prod(values.shape[:-1])))
