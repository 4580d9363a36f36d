"""JAX's own kernels (`own`), and jitted code with and without a fault."""

import functools

import jax
import jax.numpy as jnp

_jit = functools.partial(jax.jit, static_argnames="variant")


def _not_float16(x):
    """There the sum of a long row overflows: see docs/evidence.md."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


@_jit
def gelu(x, *, variant):
    return jax.nn.gelu(x, approximate=variant == "tanh_for_erf")


@_jit
def softmax(x, *, variant):
    return jax.nn.softmax(_not_float16(x)).astype(x.dtype)


@_jit
def logsumexp(x, *, variant):
    return jax.nn.logsumexp(_not_float16(x), axis=-1).astype(x.dtype)


@_jit
def matmul(a, b, *, variant):
    return a @ b


@_jit
def attention(q, k, v, *, variant):
    assert q.ndim == 3
    heads_last = (jnp.swapaxes(each, 0, 1) for each in (q, k, v))
    out = jax.nn.dot_product_attention(*heads_last, scale=1.0 if variant == "no_scale" else None)
    return jnp.swapaxes(out, 0, 1)


@_jit
def rmsnorm(x, w, *, variant):
    wide = x.astype(jnp.float32)
    power = jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6
    return (wide / (power if variant == "no_root" else jnp.sqrt(power)) * w).astype(x.dtype)
