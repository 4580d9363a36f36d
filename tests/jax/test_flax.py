"""A decorated module of Flax is checked with other weights than the ones that it starts from."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

from tests.adapters.counting import validated
from tests.live.support import normal

X = jnp.asarray(normal(4, 16))


def normed(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("is_right", [True, False])
def test_linen(is_right):
    class Norm(linen.Module):
        epsilon: float = 1e-5

        @linen.compact
        def __call__(self, x):
            scale = self.param("scale", linen.initializers.ones, x.shape[-1:])
            return normed(x) * (scale if is_right else 1)

    checked, stats = validated(Norm, "rmsnorm")
    jax.jit(checked().apply)(checked().init(jax.random.key(0), X), X)
    assert (stats().passed, stats().failed) == (is_right, not is_right)


@pytest.mark.parametrize("is_right", [True, False])
def test_nnx(is_right):
    class Norm(nnx.Module):
        def __init__(self):
            self.scale, self.epsilon = nnx.Param(jnp.ones(16)), 1e-5

        def __call__(self, x):
            return normed(x) * (self.scale[...] if is_right else 1)

    checked, stats = validated(Norm, "rmsnorm")
    nnx.jit(lambda model, x: model(x))(checked(), X)
    assert (stats().passed, stats().failed) == (is_right, not is_right)
