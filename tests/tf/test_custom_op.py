"""A real TensorFlow custom op, built with g++."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import gpuemu
from tests.adapters.counting import tally, validated

OP = gpuemu.Op(
    "x[B, H] -> [B, H]",
    reference=lambda x: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6),
    dims={"H": [16, 21]},
    dtypes=["float32"],
)
X = tf.constant(np.random.default_rng(0).normal(size=(3, 21)), tf.float32)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    built = tmp_path_factory.mktemp("op") / "scaled_norm.so"
    source = Path(__file__).with_name("scaled_norm.cc")
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    subprocess.run(["g++", "-w", "-DNDEBUG", "-shared", "-fPIC", source, "-o", built, *flags], check=True)
    op = tf.load_op_library(str(built)).scaled_norm
    return (lambda x: op(x, whole_blocks=False)), (lambda x: op(x, whole_blocks=True))


def fuzz(kernel, **options):
    return gpuemu.fuzz(kernel, OP, iterations=8, seed=0, device="cpu", **options)


def test_fuzz_finds_the_tail_and_the_missing_gradient(kernels):
    norm, truncated = kernels
    assert fuzz(norm).ok
    assert {failure.shapes["x"][1] for failure in fuzz(truncated).failures} == {21}
    assert {failure.kind for failure in fuzz(norm, grad=True).failures} == {"gradient"}


def test_dtypes_that_the_op_lacks_are_rejected_and_not_failed(kernels):
    result = gpuemu.fuzz(kernels[0], OP.changed(dtypes=("float32", "float16")), iterations=8, seed=0)
    assert result.passed and result.rejected and not result.failed


@pytest.mark.parametrize("caller", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_the_decorator_finds_it(kernels, caller):
    for kernel, expected in zip(kernels, [(1, 0), (0, 1)], strict=True):
        checked, stats = validated(kernel, "rmsnorm")
        caller(checked)(X)
        assert tally(stats) == expected


def test_a_bare_decorator_never_passes_a_custom_op_against_itself(kernels, caplog):
    caplog.set_level("INFO", "gpuemu")
    checked, stats = validated(tf.function(lambda x: tf.tanh(kernels[1](x))))
    checked(X)
    assert (stats().checked, stats().inconclusive) == (0, 1)
    assert "all else is right, but the custom op ScaledNorm" in caplog.text
