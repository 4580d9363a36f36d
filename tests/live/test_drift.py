"""Errors of scale that hide within the budget of every half-precision element."""

import ml_dtypes
import numpy as np
import pytest

import gpuemu
from tests.live.support import counts

BF16 = ml_dtypes.bfloat16


def normal(*shape, seed=0, dtype=BF16, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def normed(residual, layer):
    total = residual + layer
    return total / np.sqrt((total * total).mean(-1, keepdims=True) + 1e-6)


def judged(kernel, reference, *arrays):
    gpuemu.validate(reference=reference, name="kernel")(kernel)(*arrays)
    return counts()


@pytest.mark.parametrize("factor", [1.02, 0.98])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_result_that_is_two_percent_off_fails(factor, rows):
    def kernel(x, w):
        return (factor * x.astype("f") @ w.astype("f")).astype(BF16)

    found = judged(kernel, lambda x, w: x @ w, normal(rows, 256), normal(256, 512, seed=1))
    assert found.failed == 1
    assert found.last_failure.details["drift"].endswith("too large" if factor > 1 else "too small")


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_a_small_term_of_a_residual_sum_is_named(dtype):
    def kernel(residual, layer):
        return normed(residual.astype("f"), 1.02 * layer.astype("f")).astype(dtype)

    found = judged(
        kernel, normed, normal(1, 4096, dtype=dtype), normal(1, 4096, seed=1, scale=0.15, dtype=dtype)
    )
    assert found.failed == 1 and found.last_failure.details["drift"].startswith("as if layer were 2.")


@pytest.mark.parametrize("scale", [1, 0.1, 0.01, 0.003, 0.0003])
@pytest.mark.parametrize("width", [64, 1024])
def test_rounding_that_leans_one_way_is_no_fault(scale, width):
    """A row's rounded sum moves the whole row, and a small term is lost in a rounded sum."""

    def wholly_in_half(residual, layer):
        total = residual + layer
        mean = (total * total).astype("f").mean(-1, keepdims=True).astype(BF16)
        return total * (BF16(1) / np.sqrt(mean + BF16(1e-6)))

    def reference(residual, layer):
        return normed(residual.astype("d"), layer.astype("d"))

    checked = gpuemu.validate(reference=reference, sample_rate=1)(wholly_in_half)
    for seed in range(12):
        checked(normal(1, width, seed=seed), normal(1, width, seed=seed + 99, scale=scale))
    assert counts().passed == 12


def test_equal_elements_count_once():
    residual, layer = np.full((4, 512), 1.0, BF16), np.full((4, 512), 0.1, BF16)
    assert judged(lambda a, b: a + b, lambda a, b: a.astype("d") + b, residual, layer).passed == 1


def test_a_given_tolerance_is_the_only_rule():
    kernel = gpuemu.validate(reference=lambda x: x, rtol=0.05)(lambda x: (1.02 * x.astype("f")).astype(BF16))
    kernel(normal(512))
    assert counts().passed == 1


@pytest.mark.parametrize("factor", [1, 0.98])
def test_products_of_truncated_tf32_rightly_lean_one_way(factor):
    def chain(x, w, cut=lambda x: x):
        for _ in range(8):
            x = cut(x) @ cut(w)
        return x

    def kernel(x, w):
        return factor * chain(x, w, lambda x: (x.view("u4") & np.uint32(0xFFFFE000)).view("f"))

    checked = gpuemu.validate(reference=lambda x, w: chain(x, w), precision="tf32")(kernel)
    checked(normal(32, 64, dtype="f"), normal(64, 64, seed=1, dtype="f", scale=0.125))
    assert (counts().passed, counts().failed) == (factor == 1, factor != 1)
