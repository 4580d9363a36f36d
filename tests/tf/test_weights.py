"""A check that is made while tracing does not rely on weights that are still all ones or all zeros."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from gpuemu_tf import made_up_weights
from tests.adapters.counting import tally, validated
from tests.live.support import normal

X = tf.constant(normal(6, 8))


def make_norm(is_right):
    class Norm(keras.layers.Layer):
        epsilon = 1e-5

        def build(self, shape):
            self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

        def call(self, x):
            normed = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + self.epsilon)
            return normed * self.scale if is_right else normed

    return Norm


class Adapted(keras.layers.Layer):
    """LoRA: its second matrix and its bias start at zero."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.base = fault, keras.layers.Dense(8)
        self.base.build((8,))
        self.down, self.up = self.add_weight((8, 2), "random_normal"), self.add_weight((2, 8), "zeros")
        self.built = True

    def call(self, x):
        base = x @ self.base.kernel if self.fault == "no bias" else self.base(x)
        return base + x @ self.down @ self.up * (1 if self.fault == "no scale" else 2)


def adapted(self, x):
    return x @ self.base.kernel + self.base.bias + 2 * (x @ self.down @ self.up)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_norm_that_ignores_its_scale_fails_before_a_checkpoint_is_loaded(is_right):
    checked, stats = validated(make_norm(is_right), "rmsnorm")
    model = keras.Sequential([keras.Input((8,)), checked()])
    model.compile(jit_compile=True)
    model.predict(X, verbose=0)
    passed, failed = tally(stats)
    assert (bool(passed), bool(failed)) == (is_right, not is_right)
    np.testing.assert_array_equal(model.get_weights()[0], 1)


@pytest.mark.parametrize("whole_class", [True, False], ids=["class", "instance"])
def test_an_eager_layer_is_checked_again_once_a_checkpoint_is_loaded(whole_class):
    checked, stats = validated(make_norm(False) if whole_class else make_norm(False)(), "rmsnorm")
    layer = checked() if whole_class else checked
    layer(X), layer(X)
    assert tally(stats) == (1, 0)
    layer.set_weights([normal(8)])
    layer(X), layer(X)
    assert tally(stats) == (1, 1)


@pytest.mark.parametrize("fault", [None, "no bias", "no scale"])
@pytest.mark.parametrize("way", ["self", "closure", "closure that needs values"])
def test_zeros_hide_nothing(fault, way):
    layer = Adapted(fault)
    references = {
        "self": adapted,
        "closure": lambda x: adapted(layer, x),
        "closure that needs values": lambda x: adapted(layer, tf.constant(x.numpy())),
    }
    checked, stats = validated(layer, reference=references[way])
    tf.function(checked)(X)
    assert tally(stats) == (fault is None, fault is not None)
    assert not layer.up.numpy().any() and not layer.base.bias.numpy().any()


def test_a_reference_with_its_own_copy_of_a_weight_raises_no_alarm():
    layer = make_norm(True)()
    layer.build(X.shape)
    scale = layer.scale.numpy()
    checked, stats = validated(
        layer, reference=lambda x: x * (tf.reduce_mean(x * x, -1, True) + 1e-5) ** -0.5 * scale
    )
    tf.function(checked)(X)
    assert tally(stats) == (1, 0)


def test_a_graph_does_not_depend_on_the_weights_that_stood_in(monkeypatch):
    made, make = [], made_up_weights.private_variable
    monkeypatch.setattr(made_up_weights, "private_variable", lambda x: made.append(make(x)) or made[-1])
    checked, stats = validated(make_norm(True), "rmsnorm")
    model = keras.Sequential([keras.Input((8,)), checked()])
    step = tf.function(lambda x: model(x), jit_compile=True, autograph=False)
    first = step(X)
    assert made and tally(stats)[0]
    made.clear()  # They had outlived the tracing, as they may while a check waits.
    gc.collect()
    np.testing.assert_array_equal(tf.function(lambda x: step(x), autograph=False)(X), first)
