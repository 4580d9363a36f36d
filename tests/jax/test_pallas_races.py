"""A GPU runs the programs of a grid at once. Each fault has a twin, and both run on a GPU if there is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as mosaic
from jax.experimental.pallas import triton as plgpu

from tests.jax.heard import fault_of, heard, like, result_of

WIDTH = 128
ROW = pl.BlockSpec((None, WIDTH), lambda i: (i, 0))
call = functools.partial(pl.pallas_call, compiler_params=plgpu.CompilerParams())


def rows(count):
    """Small integers, so that every order of a sum gives the same."""
    return np.random.default_rng(0).integers(1, 9, (count, WIDTH)).astype(np.float32)


def column_sums(x, how):
    def kernel(x_ref, _, o_ref):
        if how == "reset":

            @pl.when(pl.program_id(0) == 0)
            def _():  # Zeros that take a while: a GPU starts this program first, which would hide the race.
                o_ref[...] = jax.lax.fori_loop(
                    0, len(x), lambda _, zeros: zeros * x_ref[...], jnp.zeros(WIDTH)
                )

        if how == "plain":
            o_ref[...] += x_ref[...]
        elif how == "addupdate":
            jax.ref.addupdate(o_ref, slice(None), x_ref[...])
        else:
            plgpu.atomic_add(o_ref, slice(None), x_ref[...])

    specs = [ROW, pl.BlockSpec()]
    return call(kernel, like(x[0]), grid=(len(x),), in_specs=specs, input_output_aliases={1: 0})(x, 0 * x[0])


def last_row(x, is_shared):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[len(x) - 1 if is_shared else pl.program_id(0)]

    return call(kernel, like(x[0]), grid=(len(x),))(x)


def shifted(x, in_place, by):
    def kernel(x_ref, o_ref):
        row = pl.program_id(0)
        o_ref[row] = 2 * x_ref[jnp.minimum(row + by, len(x) - 1)]

    return call(kernel, like(x), grid=(len(x),), input_output_aliases={0: 0} if in_place else {})(x + 0)


def running_sums(x):
    def kernel(x_ref, o_ref):
        row = pl.program_id(0)
        o_ref[row] = x_ref[row] + jax.lax.cond(row > 0, lambda: o_ref[row - 1], lambda: jnp.zeros(WIDTH))

    return call(kernel, like(x), grid=(len(x),))(x)


def locked_sums(x, is_inside):
    def kernel(x_ref, _, __, o_ref, lock):
        before = None if is_inside else o_ref[...]
        jax.lax.while_loop(lambda held: held != 0, lambda _: plgpu.atomic_cas(lock, 0, 1), jnp.int32(1))
        o_ref[...] = x_ref[...] + (o_ref[...] if is_inside else before)
        plgpu.debug_barrier()
        plgpu.atomic_xchg(lock, (), 0)

    lock, specs = jnp.zeros((), jnp.int32), [ROW, pl.BlockSpec(), pl.BlockSpec()]
    summing = call(
        kernel, [like(x[0]), like(lock)], grid=(len(x),), in_specs=specs, input_output_aliases={1: 0, 2: 1}
    )
    return summing(x, 0 * x[0], lock)[0]


def last_to_finish_copies(x, counts):
    def kernel(x_ref, _, o_ref, parts, count):
        trips = (pl.program_id(0) == len(x) - 2).astype(int) * len(x)  # A straggler.
        zeros = jax.lax.fori_loop(0, 4 * trips, lambda _, zeros: zeros * x_ref[...], jnp.zeros(WIDTH))
        parts[pl.program_id(0)] = x_ref[...] + zeros
        plgpu.debug_barrier()
        ticket = plgpu.atomic_add(count, (), 1)

        @pl.when((ticket if counts else pl.program_id(0)) == len(x) - 1)
        def _():
            o_ref[...] = jax.lax.fori_loop(
                0, len(x), lambda i, total: total + parts[len(x) - 1 - i], jnp.zeros(WIDTH)
            )

    count = jnp.zeros((), jnp.int32)
    shapes, specs = [like(x[0]), like(x), like(count)], [ROW, pl.BlockSpec()]
    return call(kernel, shapes, grid=(len(x),), in_specs=specs, input_output_aliases={1: 2})(x, count)[0]


def ragged(x, is_masked):
    x = x[:, :100]

    def kernel(x_ref, o_ref):
        inside = pl.program_id(1) * 64 + jnp.arange(64) < 100
        values = 2 * plgpu.load(x_ref, mask=inside, other=0)
        plgpu.store(o_ref, values, mask=inside if is_masked else None)

    spec = pl.BlockSpec((None, 64), lambda i, j: (i, j))
    return call(kernel, like(x), grid=(len(x), 2), in_specs=[spec], out_specs=spec)(x)


def pair_sums(x, is_atomic):
    def kernel(x_ref, _, o_ref):
        pairs = jnp.arange(WIDTH) // 2
        if is_atomic:
            plgpu.atomic_add(o_ref, (pairs,), x_ref[...])
        else:
            o_ref[pairs] += x_ref[...]

    summing = call(
        kernel, like(x), grid=(len(x),), in_specs=[ROW] * 2, out_specs=ROW, input_output_aliases={1: 0}
    )
    return summing(x, 0 * x)[:, : WIDTH // 2]


def input_afterwards(x, is_written):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]
        if is_written:
            x_ref[...] = jnp.zeros(WIDTH)

    return call(kernel, like(x), grid=(len(x),), in_specs=[ROW], out_specs=ROW)(x) + x


def hinted(x, step):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(pl.multiple_of(pl.program_id(0) * step, 64), 64)]

    spec = pl.BlockSpec((None, 64), lambda i: (i, 0))
    return call(kernel, like(x[:, :64]), grid=(len(x),), out_specs=spec)(x.ravel())


def total(x):
    return x.sum(0)


def next_rows(x):
    return 2 * np.concatenate([x[1:], x[-1:]])


def pairs(x):
    return x[:, ::2] + x[:, 1::2]


RIGHT = {
    "atomic sum": (lambda x: column_sums(x, "atomic"), total),
    "addupdate": (lambda x: column_sums(x, "addupdate"), total),
    "identical stores": (lambda x: last_row(x, True), lambda x: x[-1]),
    "shift": (lambda x: shifted(x, False, 1), next_rows),
    "own row in place": (lambda x: shifted(x, True, 0), lambda x: 2 * x),
    "lock": (lambda x: locked_sums(x, True), total),
    "last to finish": (lambda x: last_to_finish_copies(x, True), total),
    "masked edge": (lambda x: ragged(x, True), lambda x: 2 * x[:, :100]),
    "atomic lanes": (lambda x: pair_sums(x, True), pairs),
    "input left alone": (lambda x: input_afterwards(x, False), lambda x: 2 * x),
    "true hint": (lambda x: hinted(x, WIDTH), lambda x: x[:, :64]),
}
# With what each is meant to give.
WRONG = {
    "plain sum": (lambda x: column_sums(x, "plain"), total, "race"),
    "reset beside atomics": (lambda x: column_sums(x, "reset"), total, "race"),
    "one block for all": (lambda x: last_row(x, False), lambda x: x[-1], "race"),
    "shift in place": (lambda x: shifted(x, True, 1), next_rows, "race"),
    "carry": (running_sums, lambda x: x.cumsum(0), "race"),
    "read before the lock": (lambda x: locked_sums(x, False), total, "race"),
    "last of the grid": (lambda x: last_to_finish_copies(x, False), total, "race"),
    "unmasked edge": (lambda x: ragged(x, False), lambda x: 2 * x[:, :100], "out_of_bounds"),
    "lanes": (lambda x: pair_sums(x, False), pairs, "race"),
    "written input": (lambda x: input_afterwards(x, True), lambda x: 2 * x, "input_mutated"),
}


@pytest.fixture
def cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.usefixtures("cpu")
class TestEmulated:
    @pytest.mark.parametrize("name", RIGHT)
    def test_a_right_kernel(self, name):
        kernel, expected = RIGHT[name]
        np.testing.assert_array_equal(result_of(kernel, rows(5)), expected(rows(5)))

    @pytest.mark.parametrize("name", WRONG)
    def test_a_wrong_kernel(self, name):
        kernel, _, kind = WRONG[name]
        fault = fault_of(kernel, rows(5))
        assert fault.kind == kind and "test_pallas_races.py" in str(fault)

    def test_a_race_names_both_programs_and_the_element(self):
        text = str(fault_of(running_sums, rows(5)))
        assert "program [1]: reads element [0, 0] of the array behind o_ref, which program [0] writes" in text

    def test_a_false_hint_is_a_fault(self):
        assert "100 is a multiple of 64" in str(fault_of(lambda x: hinted(x, 100), rows(5)))

    def test_the_members_of_a_batch_do_not_race(self):
        batch = np.stack([rows(3), -rows(3)])
        np.testing.assert_array_equal(result_of(jax.vmap(RIGHT["lock"][0]), batch), batch.sum(1))

    def test_lanes_of_an_atomic_each_get_a_ticket(self):
        def kernel(_, count, o_ref):
            o_ref[...] = plgpu.atomic_add(count, (jnp.zeros(8, int),), jnp.ones(8, int))

        count = jnp.zeros(8, int)
        _, tickets = result_of(call(kernel, [like(count)] * 2, input_output_aliases={0: 0}), count)
        assert sorted(tickets) == list(range(8))


def mosaic_kernel(x, fault, *, copies, **options):
    def body(x_ref, o_ref, *scratch):
        row = jax.lax.axis_index("row")
        if not copies:
            o_ref[0 if fault else row] = 2 * x_ref[row]
            return
        held, barrier = scratch
        mosaic.copy_gmem_to_smem(x_ref.at[row], held, barrier)
        early = held[...] if fault else None
        mosaic.barrier_wait(barrier)
        o_ref[row] = 2 * (early if fault else held[...])

    scratch = [mosaic.SMEM((WIDTH,), x.dtype), mosaic.Barrier()] * copies
    grid = {"grid": (len(x),), "grid_names": ("row",)}
    return mosaic.kernel(body, out_type=like(x), scratch_types=scratch, **grid, **options)(x)


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("copies", [False, True], ids=["by gpuemu", "by JAX's interpreter"])
def test_the_blocks_of_mosaic_gpu(copies):
    kernel = functools.partial(mosaic_kernel, copies=copies, interpret=copies and InterpretGPUParams())
    found, said = heard(lambda x: kernel(x, False), rows(2))
    np.testing.assert_array_equal(found, 2 * rows(2))
    assert [type(each) for each in said] == [Warning] * copies
    assert fault_of(lambda x: kernel(x, True), rows(2)).kind == "race"


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
class TestOnAGpu:
    @pytest.fixture(autouse=True)
    def gpu(self):
        if jax.default_backend() != "gpu":
            pytest.skip("JAX sees no GPU")

    @staticmethod
    def is_always_right(kernel, expected):
        compiled, x = jax.jit(kernel), rows(8192)
        return all(np.array_equal(compiled(x + n), expected(x + n)) for n in range(20))

    @pytest.mark.parametrize("name", RIGHT)
    def test_a_right_kernel(self, name):
        assert self.is_always_right(*RIGHT[name])

    @pytest.mark.parametrize("name", WRONG)
    def test_a_wrong_kernel(self, name):
        assert not self.is_always_right(*WRONG[name][:2])
