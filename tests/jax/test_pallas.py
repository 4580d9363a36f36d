"""Pallas kernels on a machine with no accelerator. None of them asks to be interpreted."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plgpu

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.plugin.adapter import Arithmetic
from gpuemu_jax import pallas
from tests.adapters.counting import tally, validated

BLOCK = 8
DOUBLE = gpuemu.Op("x[N] -> [N]", reference=lambda x: 2 * x, dims={"N": [13, 29]}, dtypes=["float32"])
X = np.random.default_rng(0).normal(size=(11, 20)).astype(np.float32)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def double(x, *, masked, **options):
    def scale(x_ref, o_ref):
        start = pl.program_id(0) * BLOCK
        window = pl.ds(start, BLOCK)
        if masked:
            inside = start + jnp.arange(BLOCK) < x.size
            plgpu.store(o_ref.at[window], 2 * plgpu.load(x_ref.at[window], mask=inside), mask=inside)
        else:
            o_ref[window] = 2 * x_ref[window]

    return pl.pallas_call(scale, like(x), grid=(pl.cdiv(x.size, BLOCK),), **options)(x)


def row_sums(x, *, masked=True):
    def accumulate(x_ref, o_ref, total):
        @pl.when(pl.program_id(1) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        columns = pl.program_id(1) * BLOCK + jnp.arange(BLOCK)
        total[...] += (jnp.where(columns < x.shape[1], x_ref[...], 0) if masked else x_ref[...]).sum(1)

        @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
        def _():
            o_ref[...] = total[...]

    return pl.pallas_call(
        accumulate,
        like(x[:, 0]),
        grid=(pl.cdiv(x.shape[0], 4), pl.cdiv(x.shape[1], BLOCK)),
        in_specs=[pl.BlockSpec((4, BLOCK), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((4,), lambda i, j: (i,)),
        scratch_shapes=[pltpu.VMEM((4,), x.dtype)],
    )(x)


def looped_gram(x):
    def kernel(x_ref, o_ref):
        def step(k, total):
            part = x_ref[:, pl.ds(k * 5, 5)]
            return total + jnp.dot(part, part.T)

        o_ref[...] = jax.lax.fori_loop(0, 4, step, jnp.zeros_like(o_ref))

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((11, 11), x.dtype))(x)


def atomic_column_sums(x):
    def kernel(x_ref, _, o_ref):
        plgpu.atomic_add(o_ref, (jnp.arange(20),), x_ref[pl.program_id(0)])

    return pl.pallas_call(kernel, like(x[0]), grid=(11,), input_output_aliases={1: 0})(
        x, jnp.zeros_like(x[0])
    )


def prefetched_rows(x):
    def kernel(_, x_ref, o_ref):
        o_ref[...] = x_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(
        1,
        grid=(3,),
        in_specs=[pl.BlockSpec((None, 20), lambda i, rows: (rows[i], 0))],
        out_specs=pl.BlockSpec((None, 20), lambda i, rows: (i, 0)),
    )
    return pl.pallas_call(kernel, like(x[:3]), grid_spec=spec)(jnp.array([7, 0, 7], jnp.int32), x)


def gathered(x):
    def kernel(x_ref, o_ref):
        def body(scratch):
            scratch[...] = x_ref[jnp.array(2) * jnp.arange(2), 1:3, jnp.arange(2)]
            o_ref[...] = scratch[...] + x_ref.at[1][:2, jnp.arange(2) + 2]

        pl.run_scoped(body, pltpu.VMEM((2, 2), x.dtype))

    return pl.pallas_call(kernel, like(x[:2, :2]))(x.reshape(11, 4, 5))


CUBE = X.astype(np.float64).reshape(11, 4, 5)
KERNELS = {
    "scratch and a ragged edge": (row_sums, X.sum(1, np.float64)),
    "vmap": (lambda x: jax.vmap(row_sums)(jnp.stack([x, -x])), np.stack([X, -X]).sum(2, np.float64)),
    "loop": (looped_gram, X.astype(np.float64) @ X.T),
    "atomics": (atomic_column_sums, X.sum(0, np.float64)),
    "scalar prefetch": (prefetched_rows, X[[7, 0, 7]]),
    "gather": (gathered, CUBE[[0, 2], 1:3, [0, 1]] + CUBE[1][:2, [2, 3]]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_run_as_written_and_in_float64(name):
    kernel, expected = KERNELS[name]
    with pallas.sanitizing(pytest.fail):
        np.testing.assert_allclose(jax.jit(kernel)(X), expected, atol=1e-5)
    (wide,) = adapter_for("jax").evaluate(lambda x: [kernel(x)], [X.astype(np.float64)], Arithmetic())
    np.testing.assert_allclose(wide, expected, atol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_masked_tail_passes(dtype):
    kernel = jax.jit(lambda x: double(x, masked=True))
    result = gpuemu.fuzz(kernel, DOUBLE.changed(dtypes=(dtype,)), iterations=6, seed=0)
    assert result.ok, result


@pytest.mark.parametrize("interpret", [False, True])
def test_a_missing_mask_is_a_fault_though_the_plain_interpreter_hides_it(interpret):
    x = jnp.arange(13.0)
    np.testing.assert_array_equal(double(x, masked=False, interpret=True), 2 * x)
    kernel = jax.jit(lambda x: double(x, masked=False, interpret=interpret))
    result = gpuemu.fuzz(kernel, DOUBLE.changed(), iterations=3, seed=0)
    assert {failure.kind for failure in result.failures} == {"out_of_bounds"}
    assert "scale, program" in str(result) and "test_pallas.py" in str(result)


def test_garbage_past_the_edge_of_a_block_reaches_the_result():
    op = gpuemu.Op(
        "x[B, H] -> [B]", reference=lambda x: x.sum(1), dims={"B": [5], "H": [11]}, dtypes=["float32"]
    )
    result = gpuemu.fuzz(jax.jit(lambda x: row_sums(x, masked=False)), op, iterations=3, seed=0)
    assert result.failures[0].kind == "non_finite"


def test_a_block_beyond_the_array_is_a_fault():
    def copy(x):
        def kernel(x_ref, o_ref):
            o_ref[...] = 2 * x_ref[...]

        spec = pl.BlockSpec((BLOCK,), lambda i: (i,))
        return pl.pallas_call(kernel, like(x), grid=(x.size // BLOCK + 2,), in_specs=[spec], out_specs=spec)(
            x
        )

    assert gpuemu.fuzz(jax.jit(copy), DOUBLE, iterations=2, seed=0).failures[0].kind == "out_of_bounds"


def test_a_kernel_with_a_copy_of_its_own():
    def kernel(x_ref, o_ref, held, semaphore):
        pltpu.async_copy(x_ref, held, semaphore).wait()
        o_ref[...] = 2 * held[...]

    call = functools.partial(
        pl.pallas_call,
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM(X.shape, X.dtype), pltpu.SemaphoreType.DMA],
    )
    with pallas.sanitizing(pytest.fail):
        np.testing.assert_array_equal(call(kernel, like(X))(X), 2 * X)


def test_the_decorator_runs_and_checks_a_kernel_on_the_cpu():
    for kernel, expected in ((lambda x: row_sums(x), (1, 0)), (lambda x: row_sums(x, masked=False), (0, 1))):
        checked, stats = validated(kernel, reference=lambda x: x.sum(1))
        jax.jit(checked)(X)
        assert tally(stats) == expected
    bare, stats = validated(jax.jit(looped_gram))
    bare(jnp.asarray(X))
    assert tally(stats) == (1, 0)


def test_a_fault_counts_though_the_wrapper_throws_the_result_away():
    def wrapper(x):
        double(x, masked=False)
        return 2 * x

    result = gpuemu.fuzz(wrapper, DOUBLE, iterations=3, seed=0, framework="jax")
    assert [failure.kind for failure in result.failures] == ["out_of_bounds"] * 3


@pytest.mark.parametrize(("masked", "expected"), [(True, (1, 0)), (False, (0, 1))])
def test_a_fault_in_a_live_call_counts_though_the_wrapper_catches_it(masked, expected):
    def wrapper(x):
        try:
            return double(x, masked=masked).block_until_ready()
        except jax.errors.JaxRuntimeError:
            return 2 * x

    checked, stats = validated(wrapper, DOUBLE)
    assert np.array_equal(checked(jnp.asarray(X[0, :13])), 2 * X[0, :13])
    assert tally(stats) == expected
    assert masked or stats().last_failure.kind == "out_of_bounds"


def gathered_then_indexed(x_ref, o_ref):
    o_ref[:2] = x_ref.at[jnp.arange(3)][:2]


def only_for_a_gpu(x_ref, o_ref):
    o_ref[...] = plgpu.approx_tanh(x_ref[...])


@pytest.mark.parametrize("kernel", [gathered_then_indexed, only_for_a_gpu])
def test_a_fallback_from_a_kernel_that_the_cpu_cannot_run_is_no_pass(kernel):
    def wrapper(x):
        with contextlib.suppress(Exception):
            pl.pallas_call(kernel, like(x))(x).block_until_ready()
        return 2 * x

    result = gpuemu.fuzz(wrapper, DOUBLE, iterations=3, seed=0, framework="jax")
    assert not (result.ok or result.passed or result.failures) and "Pallas" in str(result)
