"""References in float64, whatever TensorFlow code they are made of."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.base.errors import UsageError
from gpuemu_core.plugin.adapter import Arithmetic

X = np.random.default_rng(0).normal(size=(4, 6))
DENSE = keras.layers.Dense(3, bias_initializer="ones")
DENSE.build(X.shape)
HELD = tf.Variable(X, dtype=tf.float32)
WIDE = HELD.numpy().astype(np.float64)


@tf.custom_gradient
def in_half(x):
    return tf.cast(tf.cast(x, tf.float16) * 0.3, x.dtype), lambda upstream: upstream * 0.3


def evaluate(reference):
    return adapter_for("tf").evaluate(lambda x: [reference(x)], [X], Arithmetic())[0]


REFERENCES = {
    "function": (tf.function(lambda x: tf.exp(tf.cast(x, tf.float16))), np.exp(X)),
    "xla": (tf.function(lambda x: tf.cast(x, tf.float32) * HELD, jit_compile=True), X * WIDE),
    "custom gradient": (in_half, X * 0.3),
    "scan": (lambda x: tf.scan(tf.add, x, tf.zeros(6)), X.cumsum(0)),
    "while": (
        lambda x: tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y + x), (0, HELD * 0))[1],
        X * 3,
    ),
    "cond": (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.cast(x, tf.float32) * HELD, lambda: -HELD), X * WIDE),
    "switch": (lambda x: tf.switch_case(tf.size(x), [lambda: x, lambda: x * x]), X * X),
    "embedding": (lambda x: tf.gather(HELD, tf.argmax(x)) * x[0], WIDE[X.argmax(0)] * X[0]),
    "keras": (DENSE, X @ DENSE.kernel.numpy() + 1),
    "numpy inside": (lambda x: np.exp(x.numpy()), np.exp(X)),
    "values and weights": (lambda x: x * HELD * len(x.numpy()), X * WIDE * 4),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_references_are_computed_in_float64(name):
    reference, expected = REFERENCES[name]
    np.testing.assert_allclose(evaluate(reference), expected, rtol=1e-13, strict=True)


def test_a_reference_changes_no_variable():
    np.testing.assert_allclose(evaluate(HELD.assign_add), X + WIDE, rtol=1e-13)
    np.testing.assert_array_equal(HELD, WIDE)


def test_bits_are_read_in_the_format_that_was_asked_for():
    found = evaluate(lambda x: tf.bitcast(tf.cast(x, tf.float32), tf.int32))
    np.testing.assert_array_equal(found, X.astype(np.float32).view(np.int32))


def test_the_sparse_gradient_of_a_gather_is_judged():
    op = gpuemu.Op(
        "x[3, H], rows[B]: int64 -> [B, H]",
        reference=lambda x, rows: tf.gather(x, rows),
        domains={"rows": range(3)},
        dtypes=["float32"],
    )
    result = gpuemu.fuzz(lambda x, rows: tf.gather(x, rows), op, iterations=6, seed=0, grad=True)
    assert result.ok, result


def test_a_reference_without_a_gradient_is_blamed_and_not_the_kernel():
    op = gpuemu.Op("x[N] -> [N]", reference=lambda x: np.tanh(x.numpy()))
    with pytest.raises(UsageError, match="cannot differentiate"):
        gpuemu.fuzz(lambda x: tf.tanh(x), op, iterations=3, seed=0, grad=True)
