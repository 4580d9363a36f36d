"""A decorated kernel in a program that trains: its backward pass, and its random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpuemu
from tests.adapters.counting import tally, validated
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.live.support import normal, outcome

X, W = jnp.asarray(normal(4, 3, 10)), jnp.asarray(normal(10, seed=1))


def scaled(x, w):
    return jnp.tanh(x) * w


def with_rule(fault):
    """`fault` gives, from x, the factor by which x's gradient is wrong."""
    kernel = jax.custom_vjp(scaled)

    def backward(saved, upstream):
        of_x, of_w = jax.vjp(scaled, *saved)[1](upstream)
        return of_x * fault(saved[0]), of_w

    kernel.defvjp(lambda x, w: (scaled(x, w), (x, w)), backward)
    return kernel


def loss(forward):
    return lambda x, w: jnp.square(forward(x, w)).sum()


def gradient(function):
    return jax.grad(function, (0, 1))


STEPS = {
    "jit of grad": lambda f: jax.jit(gradient(loss(f))),
    "grad of jit": lambda f: gradient(jax.jit(loss(f))),
    "grad of vmap": lambda f: jax.jit(gradient(loss(jax.vmap(f, (1, None))))),
    "vmap of grad": lambda f: jax.jit(jax.vmap(gradient(loss(f)), (0, None))),
    "grad of scan of remat": lambda f: jax.jit(
        gradient(loss(lambda x, w: jax.lax.scan(lambda c, row: (c, jax.checkpoint(f)(row, w)), 0, x)[1]))
    ),
}


@pytest.mark.parametrize("name", ["jit of grad", "grad of jit"])
def test_a_wrong_rule_is_found_while_tracing_and_the_program_is_unchanged(name):
    kernel = with_rule(lambda x: 1.02)
    checked = gpuemu.validate(reference=scaled, name="scaled")(kernel)
    found, plain = (STEPS[name](each)(X, W) for each in (checked, kernel))
    jax.tree.map(np.testing.assert_array_equal, found, plain)
    assert outcome("scaled")[:2] == (1, 0) and outcome("scaled (backward)") == (0, 1, 0, {})


@pytest.mark.parametrize("name", list(STEPS)[1:])
def test_with_a_mode_set_real_gradients_are_sampled(name, monkeypatch):
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")
    kernel = with_rule(lambda x: jnp.where(jnp.abs(x).max() > 30, 2, 1))
    step = STEPS[name](gpuemu.validate(reference=scaled, name="scaled")(kernel))
    step(X, W)
    passed, *others = outcome("scaled (backward)")
    assert passed >= 2 and others == [0, 0, {}]
    step(X.at[..., 0].set(60), W)
    assert outcome("scaled (backward)")[1] >= 1 and outcome("scaled")[1] == 0


def test_only_the_gradients_that_the_program_takes_are_judged():
    """The rule has none for the table, and takes none from the second result."""

    def both(x, table):
        return x * table, x.sum(-1)

    kernel = jax.custom_vjp(both)
    kernel.defvjp(lambda x, table: (both(x, table), table), lambda table, given: (given[0] * table, None))
    checked = gpuemu.validate(reference=both, name="both")(kernel)
    jax.jit(jax.grad(lambda x, table: checked(x, table)[0].sum()))(X, W)
    assert outcome("both (backward)") == (1, 0, 0, {})


def test_forward_mode_and_second_derivatives_still_work(monkeypatch):
    monkeypatch.setenv("GPUEMU_MODE", "warn")
    checked = gpuemu.validate(reference=scaled, name="scaled")(lambda x, w: scaled(x, w))
    for transform in (jax.jacfwd, jax.hessian):
        found, plain = (jax.jit(transform(loss(each)))(X[0, 0], W) for each in (checked, scaled))
        np.testing.assert_allclose(found, plain, rtol=1e-5)


def dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x / 0.75, 0)


def noisy(key, x):
    return x + jax.random.uniform(key, x.shape, x.dtype)


def test_a_reference_draws_the_kernels_own_numbers():
    key = jax.random.key(3)
    for kernel, expected in ((dropout, (1, 0)), (lambda key, x: dropout(key, x) * 0.75, (0, 1))):
        checked, stats = validated(kernel, reference=dropout)
        checked(key, X)
        assert tally(stats) == expected


def test_so_does_one_that_draws_in_its_inputs_dtype_while_it_is_traced():
    checked, stats = validated(noisy, reference=noisy)
    jax.make_jaxpr(checked)(jax.random.key(3), X.astype("bfloat16"))
    assert tally(stats) == (1, 0)
