"""A TPU gives a kernel buffers: they are not read back, and not shared between cores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import gpuemu
from tests.jax.heard import fault_of, heard, like, result_of

X = np.random.default_rng(0).integers(-9, 9, (4, 24, 128)).astype(np.float32)
TILE = pl.BlockSpec((8, 128), lambda i: (i, 0))
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def call(kernel, shape, semantics=None, **options):
    return pl.pallas_call(kernel, shape, compiler_params=pltpu.CompilerParams(semantics), **options)


def stack_sum(x, summed=1, reset=1, semantics=None, mode=None, **options):
    """`summed` is the grid axis that runs over the stack."""

    def kernel(x_ref, o_ref):
        if reset is not None:

            @pl.when(pl.program_id(reset) == 0)
            def _():
                o_ref[...] = jnp.zeros_like(o_ref)

        o_ref[...] += x_ref[...].astype(jnp.float32)

    order = slice(None, None, -1 if summed else 1)
    return call(
        kernel,
        jax.ShapeDtypeStruct(x.shape[1:], jnp.float32),
        semantics,
        grid=(len(x), x.shape[1] // 8)[order],
        in_specs=[pl.BlockSpec((None, 8, 128), lambda *at: (*at[order], 0))],
        out_specs=pl.BlockSpec((8, 128), lambda *at: (at[1 - summed], 0), pipeline_mode=mode),
        **options,
    )(x)


@pytest.mark.parametrize(
    ("summed", "reset", "kinds"),
    [(1, 1, set()), (0, 0, {"uninitialised_read"}), (1, 0, {"non_finite", "mismatch"})],
)
def test_a_sum_must_run_over_the_last_axis_and_start_from_zero(summed, reset, kinds):
    op = gpuemu.Op(
        "x[K, M, 128] -> [M, 128]: float32", lambda x: x.sum(0), dims={"K": range(1, 9), "M": range(8, 33, 8)}
    )
    kernel = jax.jit(functools.partial(stack_sum, summed=summed, reset=reset))
    result = gpuemu.fuzz(kernel, op, iterations=12, seed=0, device="cpu")
    assert result.ok != bool(kinds) and {each.kind for each in result.failures} <= kinds
    assert bool(result.failures) == bool(kinds)


def test_jaxs_interpreter_of_a_tpu_agrees():
    def interpreted(**options):
        return np.asarray(stack_sum(X, interpret=pltpu.InterpretParams(), **options))

    np.testing.assert_array_equal(interpreted(), result_of(stack_sum, X))
    unset, _ = heard(functools.partial(stack_sum, reset=None), X)
    np.testing.assert_array_equal(interpreted(reset=None), unset)
    assert np.isnan(unset).all()


def test_a_block_is_read_back_if_the_kernel_asks():
    mode = pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    np.testing.assert_array_equal(result_of(lambda x: stack_sum(x, 0, 0, mode=mode), X), X.sum(0))


def revisited(x, whole):
    def kernel(x_ref, o_ref):
        part = slice(None) if whole else pl.ds(pl.program_id(0) * 2, 2)
        o_ref[part] = x_ref[part]

    source = pl.BlockSpec((None, 8, 128), lambda k, i: (k, i, 0))
    target = pl.BlockSpec((8, 128), lambda k, i: (i, 0))
    return call(kernel, like(x[0]), grid=(4, 3), in_specs=[source], out_specs=target)(x)


def test_a_revisited_block_may_be_written_anew_but_not_in_parts():
    np.testing.assert_array_equal(result_of(lambda x: revisited(x, True), X), X[-1])
    assert "writes back o_ref where it has not written it" in str(fault_of(lambda x: revisited(x, False), X))


def test_an_output_block_belongs_to_one_core():
    kernel = functools.partial(stack_sum, semantics=("parallel", "arbitrary"))
    np.testing.assert_array_equal(result_of(kernel, X), X.sum(0))
    for word in ("parallel", pltpu.PARALLEL):
        assert fault_of(functools.partial(stack_sum, semantics=(word, word)), X).kind == "race"


def running_sums(x, semantics):
    def kernel(x_ref, o_ref, total):
        total[...] = jnp.where(pl.program_id(1) == 0, 0, total[...]) + x_ref[...]
        o_ref[...] = total[...]

    spec = pl.BlockSpec((None, 8, 128), lambda i, k: (k, i, 0))
    scratch = [pltpu.VMEM((8, 128), x.dtype)]
    return call(
        kernel, like(x), semantics, grid=(3, 4), in_specs=[spec], out_specs=spec, scratch_shapes=scratch
    )(x)


@pytest.mark.parametrize("x", [X, X.astype(np.int32)], ids=["float", "int"])
def test_scratch_is_not_carried_across_a_parallel_axis(x):
    right = result_of(lambda x: running_sums(x, ("parallel", "arbitrary")), x)
    np.testing.assert_array_equal(right, x.cumsum(0))
    fault = fault_of(lambda x: running_sums(x, ("parallel", "parallel")), x)
    assert fault.kind == "race" and "left in total across a parallel axis" in str(fault)


@pytest.mark.parametrize("x", [X, X.astype(np.int32)], ids=["float", "int"])
def test_garbage_shows_though_a_comparison_swallows_it(x):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.where(o_ref[...] > x_ref[...], o_ref[...], x_ref[...])

    spec = pl.BlockSpec((None, 24, 128), lambda k: (k, 0, 0))
    found, (warning,) = heard(call(kernel, like(x[0]), grid=(4,), in_specs=[spec]), x)
    assert not np.array_equal(found, x.max(0))
    assert "reads o_ref before anything is written there (test_pallas_pipeline.py" in str(warning)


def in_place(x, source, reads_output=False):
    def kernel(x_ref, o_ref):
        o_ref[...] = (o_ref if reads_output else x_ref)[...] + 1

    spec = pl.BlockSpec((8, 128), lambda i: (source(i), 0))
    return call(
        kernel, like(x), grid=(len(x) // 8,), in_specs=[spec], out_specs=TILE, input_output_aliases={0: 0}
    )(x)


def test_an_aliased_output_is_not_loaded():
    np.testing.assert_array_equal(result_of(lambda x: in_place(x, lambda i: i), X[0]), X[0] + 1)
    found, (warning,) = heard(lambda x: in_place(x, lambda i: i, reads_output=True), X[0])
    assert np.isnan(found).all() and "aliased output is not loaded" in str(warning)


def test_an_aliased_input_is_fetched_ahead_of_the_writes_before_it():
    x = X.reshape(-1, 128)[:48]
    fault = fault_of(lambda x: in_place(x, lambda i: jnp.where(i < 2, 5, i - 1)), x)
    assert fault.kind == "race" and "still on its way" in str(fault)
    far_back = result_of(lambda x: in_place(x, lambda i: i % 3), x)
    np.testing.assert_array_equal(far_back, np.concatenate([x[:24] + 1, x[:24] + 2]))


def test_windows_may_overlap_and_be_padded():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[:8] + jnp.where(pl.program_id(0) < 2, x_ref[8:], 0)

    spec = pl.BlockSpec((pl.Element(16, (0, 8)), pl.Element(128)), lambda i: (8 * i, 0))
    found = result_of(call(kernel, like(X[0]), grid=(3,), in_specs=[spec], out_specs=TILE), X[0])
    np.testing.assert_array_equal(found, X[0] + np.pad(X[0, 8:], ((0, 8), (0, 0))))


def double_buffered(x, fault=None):
    def kernel(x_ref, o_ref, slots, semaphores):
        def copy(k):
            slot, semaphore = (0 if fault == name else k % 2 for name in ("one slot", "one semaphore"))
            return pltpu.make_async_copy(x_ref.at[k], slots.at[slot], semaphores.at[semaphore])

        k = pl.program_id(0)
        if fault != "no first copy":
            pl.when(k == 0)(lambda: copy(0).start())
        if fault == "one copy too many":
            copy((k + 1) % 4).start()
        else:
            pl.when(k < 3)(lambda: copy(k + 1).start())
        if fault != "no wait":
            copy(k).wait()
        o_ref[...] = 2 * slots[0 if fault == "one slot" else k % 2]

    return call(
        kernel,
        like(x),
        ("parallel" if fault == "parallel" else "arbitrary",),
        grid=(4,),
        in_specs=[IN_HBM],
        out_specs=pl.BlockSpec((None, 24, 128), lambda k: (k, 0, 0)),
        scratch_shapes=[pltpu.VMEM((2, 24, 128), x.dtype), pltpu.SemaphoreType.DMA((2,))],
    )(x)


def test_copies_that_overlap_with_work():
    np.testing.assert_array_equal(result_of(double_buffered, X), 2 * X)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("no wait", "race"),
        ("one slot", "race"),
        ("one semaphore", "race"),
        ("no first copy", "timeout"),
        ("parallel", "timeout"),
        ("one copy too many", "crash"),
    ],
)
def test_a_copy_must_be_waited_for(fault, kind):
    assert fault_of(lambda x: double_buffered(x, fault), X).kind == kind


@pytest.mark.parametrize("is_split", [True, False])
def test_the_cores_of_a_mesh_and_a_pipeline_of_the_kernels_own(is_split):
    x = X.reshape(-1, 128)[:29]  # The last copy takes in the rest of its tile.

    def add_core(x_ref, o_ref):
        o_ref[...] = x_ref[...] + (0 if is_split else jax.lax.axis_index("core"))

    def body(x_ref, o_ref):
        split = {"core_axis_name": "core", "dimension_semantics": (pltpu.PARALLEL,)} if is_split else {}
        pltpu.emit_pipeline(add_core, grid=(4,), in_specs=[TILE], out_specs=[TILE], **split)(x_ref, o_ref)

    def kernel(x):
        return pl.kernel(body, like(x), mesh=pltpu.create_tensorcore_mesh("core", num_cores=2))(x)

    if is_split:
        np.testing.assert_array_equal(result_of(kernel, x), x)
    else:
        assert fault_of(kernel, x).kind == "race"


def test_a_pipeline_may_copy_slices_of_any_size():
    def copy(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    spec = pl.BlockSpec((pl.BoundedSlice(8), 128), lambda i: (pl.ds(8 * i, 8 - 3 * i), 0))

    def kernel(x_ref, o_ref):
        pltpu.emit_pipeline(copy, grid=(2,), in_specs=[spec], out_specs=spec)(x_ref, o_ref)

    found = result_of(call(kernel, like(X[0]), in_specs=[IN_HBM], out_specs=IN_HBM), X[0])
    np.testing.assert_array_equal(found[:13], X[0, :13])


def test_rolls_and_bitcasts_are_those_of_the_plain_interpreter():
    def kernel(x_ref, rolled, words, halves):
        rolled[...] = pltpu.roll(x_ref[...], 3, 1, stride=2, stride_axis=0)
        words[...] = x_ref.bitcast(jnp.uint32)[1:5] + pltpu.bitcast(x_ref[...], jnp.uint32)[:4]
        halves[...] = pltpu.bitcast(words[...], jnp.uint16)

    x = X[0].astype(jnp.bfloat16)
    shapes = [like(x), jax.ShapeDtypeStruct((4, 128), jnp.uint32), jax.ShapeDtypeStruct((8, 128), jnp.uint16)]
    for found, expected in zip(
        result_of(call(kernel, shapes), x), call(kernel, shapes, interpret=True)(x), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


def signalled(x, waits, **options):
    """Each core doubles its half, and the first then adds the two."""

    def body(x_ref, o_ref, held, semaphore):
        core = jax.lax.axis_index("core")
        pltpu.sync_copy(x_ref.at[core], held.at[0])
        held[0] *= 2
        pltpu.sync_copy(held.at[0], o_ref.at[core])
        pl.when(core == 1)(lambda: pl.semaphore_signal(semaphore, core_index=0))

        @pl.when(core == 0)
        def _():
            pl.when(waits)(lambda: pl.semaphore_wait(semaphore))
            pltpu.sync_copy(o_ref, held)
            pl.when(not waits)(lambda: pl.semaphore_wait(semaphore))
            held[0] += held[1]
            pltpu.sync_copy(held.at[0], o_ref.at[0])

    mesh = pltpu.create_tensorcore_mesh("core", num_cores=2)
    scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.REGULAR]
    return pl.kernel(body, like(x), mesh=mesh, scratch_types=scratch, **options)(x)[0]


def test_signals_between_cores_are_left_to_jaxs_interpreter_of_a_tpu():
    asked = {"interpret": pltpu.InterpretParams()}
    found, (warning,) = heard(lambda x: signalled(x, True, **asked), X[:2])
    np.testing.assert_array_equal(found, 2 * X[:2].sum(0))
    assert "only the checks of JAX's own interpreter" in str(warning)
    assert fault_of(lambda x: signalled(x, False, **asked), X[:2]).kind == "race"


@pytest.mark.parametrize("interpret", [False, True])
def test_without_that_they_are_no_pass(interpret):
    op = gpuemu.Op("x[2, 8, 128] -> [8, 128]", lambda x: 2 * x.sum(0), dtypes=["float32"])
    kernel = jax.jit(lambda x: signalled(x, True, interpret=interpret))
    result = gpuemu.fuzz(kernel, op, iterations=3, seed=0, device="cpu")
    assert not (result.ok or result.passed or result.failures) and "signals between cores" in str(result)
