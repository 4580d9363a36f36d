"""`@gpuemu.validate` on TensorFlow and Keras code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework.ops import SymbolicTensor

from gpuemu_core.sdk.basics import ValidationError, dtypes
from gpuemu_core.sdk.kernels import Fetch, Form, Function, LiveAdapter, NotNow, Selection, Unchecked
from gpuemu_core.sdk.live import Attempt, Check, LiveSite, checks, save_program, staged
from gpuemu_tf import arrays, calls, layers, made_up_weights, traced
from gpuemu_tf.adapter import matmul_precision
from gpuemu_tf.twin import GraphProgram

_VARIABLES = (tf.Variable, keras.Variable) if keras.backend.backend() == "tensorflow" else (tf.Variable,)
# For an axis whose length a graph leaves open. Odd, since kernels go wrong in their tails.
_OPEN_LENGTH = 5
_MODULES = (tf.Module, keras.Layer)


class TensorFlowLive(LiveAdapter):
    framework = "tf"

    def eager_twin(self, kernel: Any) -> Function | None:
        return staged.unbound(kernel, kernel.python_function) if calls.is_compiled(kernel) else None

    def twin_check(
        self, twin: Any, args: Sequence[Any], kwargs: Mapping[str, Any], attempt: Attempt
    ) -> Check:
        concrete, flat = calls.concrete_call(vars(twin)["compiled_as"], args, kwargs)
        program = GraphProgram.of(concrete, in_xla=vars(twin).get("in_xla", False))
        named = checks.Entry.of(twin).bind(args, kwargs)[1].arguments
        flat = list(map(made_up_weights.handle_for, flat))
        check = calls.check_of(program, flat, attempt.observer, attempt.site.request, named)
        signature = concrete.structured_input_signature
        check.as_called = functools.partial(calls.as_called, attempt.site.public, signature, program)
        return check

    def wrap(self, kernel: Any, site: LiveSite) -> Any:
        if calls.is_compiled(kernel):
            site.saving = save_program if site.request.is_bare else None
            calls.NAMED.update(
                filter(None, [getattr(inspect.unwrap(kernel.python_function), "__code__", None)])
            )
        return layers.checked(kernel, site)

    def owns(self, kind: type) -> bool:
        return issubclass(kind, (tf.Tensor, *_VARIABLES))

    def is_tracer(self, kind: type) -> bool:
        return issubclass(kind, SymbolicTensor)

    def key_function(self, kind: type) -> Callable[[Any], Hashable]:
        if issubclass(kind, tf.Tensor):
            # `.shape` and `.dtype` build Python objects, which takes several times as long.
            return lambda tensor: (tensor._shape_tuple(), _name_of(tensor._datatype_enum()))
        return lambda variable: (tuple(variable.shape), variable.dtype)

    def form(self, array: Any) -> Form:
        name = getattr(array.dtype, "name", array.dtype)
        if name not in dtypes.NAMES:
            raise Unchecked("unsupported dtype")
        if getattr(array.shape, "rank", 0) is None:
            raise Unchecked("unknown rank")
        shape = tuple(_OPEN_LENGTH if size is None else size for size in array.shape)
        return Form(shape, name, None, _device(array))

    def prepare(self, arrays: Sequence[Any]) -> str | None:
        if not tf.executing_eagerly():
            raise NotNow("traced")  # Its arguments are constants, but its result will have no values.
        return matmul_precision(next(map(_device, arrays), "cpu"))

    def snapshot(self, array: Any, selection: Selection) -> Fetch:
        if tf.is_symbolic_tensor(array):
            raise Unchecked("traced")
        # A tensor never changes, and a variable that is assigned to leaves what was read from it alone.
        with record.stop_recording():
            tensor = tf.convert_to_tensor(made_up_weights.stand_in_for(array))
            for axis, kept in selection.items():
                tensor = tf.gather(tensor, list(kept), axis=axis)
        return functools.partial(arrays.to_numpy, tensor)

    def revision(self, array: Any) -> Hashable | None:
        return 0 if isinstance(array, _VARIABLES) else None

    def expand(self, value: Any) -> tuple[Mapping[str, Any], Callable[[Mapping[str, Any]], Any]] | None:
        """A layer's stand-in holds the weights of the moment of the call, which training soon changes."""
        if not isinstance(value, _MODULES):
            return None
        attributes = {name: part for name, part in vars(value).items() if not _is_bookkeeping(name)}
        parts = {name: _plain(part) for name, part in attributes.items() if _holds_weights(part)}

        def rebuild(made: Mapping[str, Any]) -> Any:
            copy = object.__new__(type(value))
            vars(copy).update({**vars(value), **made})
            vars(copy).pop("call", None)  # It would be bound to the real layer.
            return copy

        return parts, rebuild

    def call_traced(
        self, site: LiveSite, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        try:
            return traced.call_traced(site, function, args, kwargs)
        except ValidationError as error:
            vars(error)["ag_pass_through"] = True  # Or AutoGraph would raise its own StagingError instead.
            raise


@functools.cache
def _name_of(enum: int) -> str:
    return str(tf.as_dtype(enum).name)


def _device(array: Any) -> str:
    return "cuda" if "GPU" in str(getattr(array, "device", "")) else "cpu"


def _is_bookkeeping(name: str) -> bool:
    """Lists in which Keras and checkpoints track the same weights again."""
    return name.startswith(("_self_", "_tracke", "_parent")) or name.endswith(
        ("trainable_variables", "optimizer")
    )


def _plain(part: Any) -> Any:
    """Tracked containers as ordinary ones."""
    if isinstance(part, Mapping):
        return {key: _plain(item) for key, item in part.items()}
    return [_plain(item) for item in part] if isinstance(part, list | tuple) else part


def _holds_weights(part: Any) -> bool:
    if isinstance(part, Mapping | list | tuple):
        return any(map(_holds_weights, part.values() if isinstance(part, Mapping) else part))
    return isinstance(part, (*_VARIABLES, *_MODULES, np.ndarray))
