"""The few operations that the contract suite needs, spelled in each framework."""

import functools
from types import SimpleNamespace

import numpy as np

from gpuemu_core.base import dtypes


def _numpy():
    return SimpleNamespace(
        array=np.array,
        cast=lambda x, name: x.astype(dtypes.to_numpy(name)),
        like=lambda y, x: y.astype(x.dtype),
        exp=np.exp,
        relu=lambda x: np.maximum(x, 0),
        where=np.where,
        total=lambda x: x.sum(-1, keepdims=True),
        top=lambda x: x.max(-1, keepdims=True),
        take=lambda x, rows: x[rows],
        detach=None,
    )


def _torch():
    import torch

    from gpuemu_torch.arrays import from_numpy

    return SimpleNamespace(
        array=lambda values: from_numpy(np.array(values)),
        cast=lambda x, name: x.to(getattr(torch, name)),
        like=lambda y, x: y.to(x.dtype),
        exp=torch.exp,
        relu=torch.relu,
        softmax=lambda x: x.softmax(-1),
        where=torch.where,
        total=lambda x: x.sum(-1, keepdim=True),
        top=lambda x: x.amax(-1, keepdim=True),
        first_top=lambda x: x.gather(-1, x.argmax(-1, keepdim=True)),
        take=lambda x, rows: x[rows],
        detach=lambda x: x.detach(),
    )


def _jax():
    import jax
    import jax.numpy as jnp

    return SimpleNamespace(
        array=jnp.asarray,
        cast=lambda x, name: x.astype(name),
        like=lambda y, x: y.astype(x.dtype),
        exp=jnp.exp,
        relu=jax.nn.relu,
        softmax=jax.nn.softmax,
        where=jnp.where,
        total=lambda x: x.sum(-1, keepdims=True),
        top=lambda x: x.max(-1, keepdims=True),
        first_top=lambda x: jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1),
        take=lambda x, rows: x[rows],
        detach=jax.lax.stop_gradient,
        compiled=jax.jit,
    )


def _tf():
    import tensorflow as tf

    return SimpleNamespace(
        array=tf.constant,
        cast=tf.cast,
        like=lambda y, x: tf.cast(y, x.dtype),
        exp=tf.exp,
        relu=tf.nn.relu,
        softmax=tf.nn.softmax,
        where=tf.where,
        total=lambda x: tf.reduce_sum(x, -1, keepdims=True),
        top=lambda x: tf.reduce_max(x, -1, keepdims=True),
        first_top=lambda x: tf.gather(x, tf.argmax(x, -1)[:, None], batch_dims=1),
        take=tf.gather,
        detach=tf.stop_gradient,
    )


BUILDERS = {"numpy": _numpy, "torch": _torch, "jax": _jax, "tf": _tf}


@functools.cache
def dialect(name):
    return SimpleNamespace(**{"name": name, "compiled": lambda kernel: kernel, **vars(BUILDERS[name]())})
