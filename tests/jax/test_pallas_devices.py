"""Which device a kernel is judged for, in campaigns and under the decorator."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plgpu

import gpuemu
from tests.adapters.counting import tally, validated
from tests.jax.heard import fault_of, heard, like, result_of

X = np.random.default_rng(0).integers(1, 9, (3, 16, 128)).astype(np.float32)
SUM = gpuemu.Op("x[K, 16, 128] -> [16, 128]", lambda x: x.sum(0), dims={"K": [2, 3]}, dtypes=["float32"])
fuzz = functools.partial(gpuemu.fuzz, iterations=4, seed=0, device="cpu")


def summed(x, rows=8, is_inner=True, **options):
    """Right on a TPU if `is_inner`, and never on a GPU."""
    order = slice(None, None, -1 if is_inner else 1)

    def accumulate(x_ref, o_ref):
        o_ref[...] = jnp.where(pl.program_id(int(is_inner)) == 0, 0, o_ref[...]) + x_ref[...]

    return pl.pallas_call(
        accumulate,
        like(x[0]),
        grid=(len(x), 16 // rows)[order],
        in_specs=[pl.BlockSpec((None, rows, 128), lambda *at: (*at[order], 0))],
        out_specs=pl.BlockSpec((rows, 128), lambda *at: (at[order][1], 0)),
        **options,
    )(x)


def incremented(x, source="o_ref"):
    """Only on a GPU does the output hold the input."""

    def increment(x_ref, o_ref):
        o_ref[...] = (o_ref if source == "o_ref" else x_ref)[...] + 1

    return pl.pallas_call(increment, like(x), input_output_aliases={0: 0})(x)


def test_a_kernel_that_is_right_on_both_passes_in_silence():
    np.testing.assert_array_equal(result_of(lambda x: incremented(x, "x_ref"), X), X + 1)


def test_a_pass_says_which_device_it_holds_for():
    result = fuzz(jax.jit(summed), SUM)
    (warning,) = result.warnings
    assert result.ok and "only as it runs on a TPU: on a GPU with Triton it fails as race" in warning
    found, (warning,) = heard(incremented, X)
    np.testing.assert_array_equal(found, X + 1)
    assert "only as it runs on a GPU with Triton: on a TPU some of its results are undefined" in str(warning)


def test_a_kernel_that_names_its_device_is_held_to_that():
    on_tpu = fuzz(jax.jit(lambda x: summed(x, compiler_params=pltpu.CompilerParams())), SUM)
    assert on_tpu.ok and not on_tpu.warnings
    on_gpu = fuzz(jax.jit(lambda x: summed(x, compiler_params=plgpu.CompilerParams())), SUM)
    assert {each.kind for each in on_gpu.failures} == {"race"} and not on_gpu.passed


def test_a_kernel_that_is_wrong_on_both_fails():
    fault = fault_of(lambda x: summed(x, is_inner=False), X)
    assert fault.kind == "race" and "on a TPU it fails as uninitialised_read" in str(fault)


def test_a_tpu_is_no_excuse_for_what_it_would_not_compile():
    assert "a TPU takes no block of shape [1, 4, 128]" in str(fault_of(lambda x: summed(x, rows=4), X))

    def count(x_ref, o_ref):
        o_ref[0] = jnp.where(pl.program_id(0) == 0, 0, o_ref[0]) + x_ref[pl.program_id(0)].sum()

    fault = fault_of(pl.pallas_call(count, jax.ShapeDtypeStruct((1,), X.dtype), grid=(3,)), X)
    assert fault.kind == "race" and "a TPU stores no single number" in str(fault)


def test_the_kernels_of_one_call_must_share_a_device():
    assert "rules out the other device" in str(fault_of(lambda x: incremented(summed(x)), X))


def test_of_two_answers_it_gives_that_of_the_plain_interpreter_and_says_so():
    def kernel(x_ref, o_ref, before):
        o_ref[...] = 2 * x_ref[...]
        before[...] = x_ref[...]

    def both(x):
        return sum(pl.pallas_call(kernel, [like(x)] * 2, input_output_aliases={0: 0})(x))

    found, (warning,) = heard(both, X)
    np.testing.assert_array_equal(found, 3 * X)
    assert "on a GPU with Triton it gives other results" in str(warning)
    bare, stats = validated(jax.jit(both))
    bare(jnp.asarray(X))
    assert tally(stats) == (1, 0)


@pytest.mark.parametrize("is_traced", [False, True], ids=["direct", "traced"])
@pytest.mark.parametrize("params", [pltpu.CompilerParams(), plgpu.CompilerParams()], ids=["right", "wrong"])
def test_the_decorator_checks_an_interpreted_kernel_and_lets_it_go_on(params, is_traced):
    kernel = jax.jit(lambda x: summed(x, compiler_params=params, interpret=True))
    kernel(jnp.asarray(X))  # What was compiled for this call must not stand in for a check.
    checked, stats = validated(kernel, SUM)
    np.testing.assert_array_equal((jax.jit(checked) if is_traced else checked)(jnp.asarray(X)), X.sum(0))
    is_right = isinstance(params, pltpu.CompilerParams)
    assert tally(stats) == (is_right, not is_right)
    assert is_right or stats().last_failure.kind == "race"
    assert fuzz(kernel, SUM.changed(dims={"K": [3]})).ok == is_right


@pytest.mark.parametrize("is_traced", [False, True], ids=["direct", "traced"])
def test_the_decorator_counts_a_fault_that_stops_a_kernel(is_traced):
    checked, stats = validated(lambda x: summed(x, is_inner=False), SUM)
    with pytest.raises(jax.errors.JaxRuntimeError, match="either order"):
        (jax.jit(checked) if is_traced else checked)(jnp.asarray(X)).block_until_ready()
    assert tally(stats) == (0, 1)


def test_the_interpreter_of_a_tpu_names_the_device_and_is_no_side_effect():
    checked, stats = validated(lambda x: summed(x, is_inner=False, interpret=pltpu.InterpretParams()), SUM)
    jax.jit(checked).trace(X)
    assert tally(stats) == (0, 1) and stats().last_failure.kind == "uninitialised_read"


def test_a_live_pass_logs_which_device_it_holds_for(caplog):
    checked, stats = validated(lambda x: summed(x, name="logged"), SUM)
    with caplog.at_level(logging.WARNING):
        checked(jnp.asarray(X))
    assert tally(stats) == (1, 0) and "logged names no device" in caplog.text


def test_made_up_indices_convict_no_kernel():
    def scatter(x, order):
        def kernel(x_ref, order_ref, o_ref):
            o_ref[order_ref[pl.program_id(0)]] = x_ref[pl.program_id(0)]

        return pl.pallas_call(kernel, like(x), grid=(3,), compiler_params=plgpu.CompilerParams())(x, order)

    checked, stats = validated(scatter, reference=lambda x, order: x.at[order].set(x))
    np.testing.assert_array_equal(jax.jit(checked)(X, np.array([2, 1, 0])), X[::-1])
    assert not stats().failed and stats().skipped
