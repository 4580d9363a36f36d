"""Checking a Keras layer's `call`, and checking it again once its weights are no longer those that it began with."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from gpuemu_core.sdk.live import LiveSite, key_of, original
from gpuemu_tf.made_up_weights import is_untouched

# A checkpoint is loaded after a warm-up, if at all. Later, a weight is looked at once in so many calls.
_WARM_UP, _SELDOM = 16, 64
_GLANCE = 16  # elements


@dataclass
class _Fresh:
    weights: list[Any]
    calls: int = 0


_layers: weakref.WeakKeyDictionary[Any, _Fresh] = weakref.WeakKeyDictionary()


def checked(kernel: Any, site: LiveSite) -> Any:
    """The layer or its class, changed in place so that a model that holds it calls the check. Otherwise None."""
    if isinstance(kernel, keras.Layer):
        vars(kernel)["call"] = site.checked(kernel.call, functools.partial(_key, kernel))
    elif keras.Layer in getattr(kernel, "__mro__", ()) and inspect.isfunction(kernel.call):
        kernel.call = site.checked(original(kernel.call), _key_of_a_method)
    else:
        return None
    return kernel


def _key_of_a_method(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    return _key(args[0], args, kwargs)


def _key(layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    key = key_of(args, kwargs)
    if not tf.executing_eagerly() or keras.backend.backend() != "tensorflow":
        return key
    if (fresh := _layers.get(layer)) is None:
        fresh = _layers[layer] = _Fresh([weight for weight in layer.weights if "float" in weight.dtype])
    if fresh.weights and (fresh.calls < _WARM_UP or fresh.calls % _SELDOM == 0):
        with record.stop_recording():
            fresh.weights = [w for w in fresh.weights if is_untouched(tf.reshape(w, [-1])[:_GLANCE].numpy())]
    fresh.calls += 1
    return key, f"{len(fresh.weights)} untouched"
