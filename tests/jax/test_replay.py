"""A failure of a jitted function is stored without values, and runs again."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gpuemu_core.base.errors import UsageError
from gpuemu_jax.twin import documents
from gpuemu_jax.twin.program import JaxProgram
from tests.adapters.counting import tally, validated
from tests.adapters.replaying import replayed
from tests.jax.faults import two_per_cent_off
from tests.live.support import normal

X, IDS = jnp.asarray(normal(6, 8)), jnp.array([3, 0, 5])


def test_a_function_with_a_name_is_run_by_it():
    with two_per_cent_off():
        checked, stats = validated(jax.jit(looked_up, static_argnames="power"))
        checked({"table": X, "w": X.T}, IDS, 0.5, power=3)
        assert tally(stats) == (0, 1)
        status, said, _ = replayed()
    assert status == "fail" and "today's" in said and "looked_up" in said


def looked_up(params, ids, scale, power):
    return jnp.arctan(params["table"][ids] @ params["w"]) ** power * scale


def test_a_closure_is_run_from_its_steps_and_its_weights_are_not_stored():
    weights = jnp.full((8, 8), 0.123456, jnp.float32) * X[:1]

    def model(x):
        return jax.lax.scan(lambda carry, row: (jnp.arctan(carry @ weights + row),) * 2, x[0], x)

    with two_per_cent_off():
        checked, stats = validated(jax.jit(model))
        checked(X)
        assert tally(stats) == (0, 1)
        status, said, stored = replayed()
    assert status == "fail" and "its steps, compiled afresh" in said
    assert not any(str(value)[:7] in stored for value in np.abs(np.asarray([weights[0], X[0]])).ravel())


PROGRAMS = {
    "control flow": lambda x: jax.lax.fori_loop(
        0, (x[0, 0] > -9) + 2, lambda at, y: jax.lax.cond(at > 0, jnp.sin, jnp.negative, y), x
    ),
    "indexing": lambda x: (
        x.at[IDS].add(x[:3]),
        jnp.take_along_axis(x, jnp.argsort(x), 1),
        jax.lax.top_k(x, 2),
    ),
    "gradient of a convolution and a pool": jax.grad(
        lambda x: jax.lax.reduce_window(
            jax.lax.conv(x[None, None], x[None, None, :2, :2], (1, 1), "SAME"),
            -jnp.inf,
            jax.lax.max,
            (1, 1, 2, 2),
            (1, 1, 2, 2),
            "VALID",
        ).sum()
    ),
    "formats": lambda x: (
        jnp.fft.rfft(x).real,
        jnp.dot(x.astype("bfloat16"), x.T.astype("bfloat16"), precision="highest"),
    ),
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(1), 0.8, x.shape),
    "a raw key": lambda x: x * jax.random.key_data(jax.random.split(jax.random.PRNGKey(1)))[0, 0],
    "a mask": lambda x: jax.nn.softmax(jnp.where(jnp.tri(6, 8, dtype=bool), x, -jnp.inf)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_stored_steps_compute_the_same(name):
    program = JaxProgram.of(jax.make_jaxpr(PROGRAMS[name])(X))
    document = json.loads(json.dumps(program.document(())[0], allow_nan=False))
    found = documents.restored(document)(*program.arrays([X]))
    jax.tree.map(np.testing.assert_array_equal, found, jax.tree.leaves(jax.jit(PROGRAMS[name])(X)))


@pytest.mark.parametrize("step", ["io_callback", "debug_print", "ffi_call", "pallas_call"])
def test_a_record_can_name_only_what_computes(step):
    document = JaxProgram.of(jax.make_jaxpr(jnp.sin)(X)).document(())[0]
    document["steps"][0]["op"] = step
    with pytest.raises(UsageError, match="not a step that a record may have"):
        documents.restored(document)(X)
