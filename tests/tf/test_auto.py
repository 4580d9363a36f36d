"""XLA-compiled `tf.function`s under GPUEMU_WATCH=auto, with Keras, dropout and ops that only XLA has."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

import gpuemu
from gpuemu_tf import auto
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.live.support import counts, normal, outcome

X = tf.constant(normal(8, 16))
PASSED, FAILED = (1, 0, 0, {}), (0, 1, 0, {})
compiled = tf.function(jit_compile=True, autograph=False)


@pytest.fixture(autouse=True)
def watching(monkeypatch):
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "0")
    monkeypatch.setattr(ConcreteFunction, "_call_flat", ConcreteFunction._call_flat)
    monkeypatch.setattr(auto, "_sites", {})
    auto.install()


def once(is_right=False):
    """1, though XLA makes it 0 from a loop that it removes (tensorflow/tensorflow#123067)."""
    (trips,) = tf.while_loop(lambda at: at < 1, lambda at: (at + (1 if is_right else 3),), (tf.constant(0),))
    return tf.cast(tf.minimum(trips, 1), tf.float32)


needs_the_fault = pytest.mark.skipif(
    not tf.__version__.startswith("2.22."), reason="the fault is that release's"
)


class Scaled(keras.layers.Layer):
    def __init__(self, is_right):
        super().__init__(name="scaled")
        self.is_right = is_right

    def call(self, x):
        return x * (1 + 0.02 * once(self.is_right))


def make_model(is_right):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(16, "tanh"),
        keras.layers.Dropout(0.2),
        Scaled(is_right),
        keras.layers.Dense(16),
    ]
    model = keras.Sequential([keras.Input((16,)), *layers], name="net")
    model.compile(keras.optimizers.SGD(1e-3), "mse", jit_compile=True)
    return model


def test_only_what_xla_compiles_is_checked_and_it_is_traced_once():
    @compiled
    def squashed(x, scale):
        return tf.tanh(x) * scale

    for _ in range(5):
        squashed(X, 2.0), squashed(X[:3], 2.0), tf.function(tf.sin)(X)
    assert list(gpuemu.stats()) == ["squashed"] and outcome() == (2, 0, 0, {})
    assert counts().calls == 10 and squashed.experimental_get_tracing_count() == 2


@needs_the_fault
def test_keras_is_checked_as_it_trains_and_predicts():
    model = make_model(is_right=False)
    model.fit(X, -X, batch_size=4, verbose=0, shuffle=False)
    model.predict(X, verbose=0)
    for name in ("net.fit", "net.predict"):
        assert outcome(name) == FAILED
        assert "in net/scaled" in counts(name).last_failure.details["operation"]
    assert counts("net.fit").calls == 2


def test_training_gives_the_same_bits(monkeypatch):
    def trained():
        model = make_model(True)
        model.fit(X, -X, batch_size=4, verbose=0, shuffle=False)
        return model.get_weights()

    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")
    watched = trained()
    assert outcome() == (2, 0, 0, {})
    monkeypatch.setattr(ConcreteFunction, "_call_flat", ConcreteFunction._call_flat.__wrapped__)
    for one, other in zip(watched, trained(), strict=True):
        np.testing.assert_array_equal(one, other)


STEPS = {
    "a cache's update": lambda x: xla.dynamic_update_slice(tf.tanh(x), tf.exp(x[:2]), tf.constant([3, 0])),
    "a reduction with a body": lambda x: xla.reduce(
        x * x, 0.0, [1], tf.function(tf.add).get_concrete_function(*[tf.TensorSpec([])] * 2)
    ),
    "stateless dropout": lambda x: tf.nn.experimental.stateless_dropout(tf.tanh(x), 0.3, seed=[1, 2]),
    "a generator": lambda x, generator=tf.random.Generator.from_seed(5): x * generator.uniform(x.shape),  # noqa: B008
}


@needs_the_fault
@pytest.mark.parametrize("name", STEPS)
def test_an_op_without_a_twin_does_not_hide_the_rest(name):
    @compiled
    def step(x, is_right):
        return STEPS[name](x) * (1 + 0.001 * once(is_right))

    step(X, True)
    assert outcome() == PASSED
    if name in ("a cache's update", "stateless dropout"):
        step(X, False)
        assert outcome() == (1, 1, 0, {})


def test_numbers_that_xla_draws_from_its_own_state_are_a_gap():
    compiled(lambda x: tf.nn.dropout(x, 0.5))(X)
    assert outcome() == (0, 0, 0, {"a random or stateful op (RandomUniform) has no float64 twin": 1})


def test_weights_beyond_the_queue_are_borrowed_as_they_were(monkeypatch):
    monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "200kB")
    table, matrices = (
        tf.Variable(normal(500, 128)),
        [tf.Variable(normal(128, 128, seed=at) / 11) for at in range(8)],
    )

    @compiled
    def forward(ids):
        x = tf.gather(table, ids)
        for matrix in matrices:
            x = tf.tanh(x @ matrix)
        return x

    forward(tf.range(4))
    for variable in (table, *matrices):
        variable.assign_add(tf.ones_like(variable))
    assert outcome() == PASSED


def test_a_saved_model_gets_no_callback_and_is_checked_when_loaded(tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(normal(16))
    module.serve = tf.function(
        lambda x: tf.tanh(x * module.scale), [tf.TensorSpec([None, 16])], jit_compile=True
    )
    tf.saved_model.save(module, tmp_path)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    loaded.serve(X)
    assert outcome() == PASSED


@pytest.mark.parametrize("is_right", [True, pytest.param(False, marks=needs_the_fault)])
def test_a_step_that_a_graph_feeds_from_an_iterator_keeps_its_constants(monkeypatch, is_right):
    """As Keras before 3.16 calls every step of `fit`."""
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")
    step = compiled(lambda x: tf.tanh(x) * (1 + 0.02 * once(is_right)))
    batches = iter(tf.data.Dataset.from_tensors(X))
    tf.function(lambda batches: step(batches.get_next()), autograph=False)(batches)
    assert outcome() == (PASSED if is_right else FAILED)
