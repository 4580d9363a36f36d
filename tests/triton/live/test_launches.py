"""Each test runs in the emulator, and on a real GPU where there is one."""

import contextlib
import itertools
import logging

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import gpuemu
from gpuemu_core.base.errors import NO_SCHEMA, UsageError
from gpuemu_core.model.registration import registration_of
from gpuemu_core.store.failures import Store
from gpuemu_triton.live import capture
from tests.triton.live import kernels
from tests.triton.live.kernels import fresh, randn

_numbers = itertools.count()


@pytest.fixture(autouse=True, params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with gpuemu.emulate() if request.param == "emulated" else contextlib.nullcontext():
        yield request.param


def watched(kernel, *op, **options):
    """The kernel, and a function that gives its counts."""
    name = f"launch{next(_numbers)}"

    def stats():
        gpuemu.flush()
        return gpuemu.stats()[name]

    decorated = gpuemu.validate(*op, name=name, **{"sample_rate": 0, **options})(kernel)
    assert decorated is kernel
    return kernel, stats


def outcome(stats):
    counts = stats()
    return counts.passed, counts.failed, counts.inconclusive, dict(counts.skipped)


PASSED = (1, 0, 0, {})


def run_softmax(kernel, x, **more):
    out = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    kernel[(len(x),)](out, x, x.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]), **more)
    return out


def test_a_launch_is_unchanged_and_each_new_class_is_checked_once():
    kernel, stats = watched(fresh(kernels.softmax), "softmax")
    x = randn(5, 40)
    for given in (x, x, x[:, :33], x):
        assert torch.equal(run_softmax(kernel, given), run_softmax(kernels.softmax, given))
    assert (stats().calls, outcome(stats)) == (4, (2, 0, 0, {}))


def test_a_wrong_tail_is_found_and_stored_without_its_values():
    kernel, stats = watched(fresh(kernels.softmax), "softmax")
    run_softmax(kernel, randn(5, 64), PADDING=0.0)
    run_softmax(kernel, randn(5, 40), PADDING=0.0)
    assert outcome(stats) == (1, 1, 0, {})
    (record,) = Store().listing().records
    assert record.case.shapes["in_ptr"] == (5, 40) and "expected" not in record.case.message


def test_raise_mode_raises_after_the_launch():
    kernel, _ = watched(fresh(kernels.softmax), reference=lambda x: torch.softmax(x, -1), mode="raise")
    run_softmax(kernel, randn(5, 40, dtype=torch.bfloat16))
    with pytest.raises(gpuemu.ValidationError, match="out_ptr"):
        run_softmax(kernel, randn(5, 40), PADDING=0.0)


def test_a_large_launch_is_judged_on_rows_that_include_the_last():
    kernel, stats = watched(fresh(kernels.softmax), "softmax")
    x = randn(2500, 1000)
    run_softmax(kernel, x)
    kernel[(2499,)](torch.zeros_like(x), x, 1000, 1000, 1024)
    assert outcome(stats) == (1, 1, 0, {})
    assert "sampled rows" in stats().last_failure.message and "[2499, " in stats().last_failure.message


@pytest.mark.parametrize(
    "how",
    [
        {"op": "rmsnorm"},
        {"reference": lambda x, w, epsilon: x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * w},
        {"reference": lambda x, epsilon: {"rstd": 1 / np.sqrt(np.mean(x * x, -1) + epsilon)}},
    ],
)
def test_arguments_are_matched_by_name_and_shape(how):
    kernel, stats = watched(fresh(kernels.rmsnorm), **how)
    x = randn(4, 50)
    kernel[(4,)](x, randn(4), torch.empty_like(x), randn(50), 50, 0.5, 64)
    assert outcome(stats) == PASSED


@pytest.mark.parametrize(
    "how",
    [
        {"op": gpuemu.Op("x[N], factor: float -> x", lambda x, factor: x * factor)},
        {"reference": lambda x, factor: x * factor},
        {},
    ],
)
def test_a_kernel_that_works_in_place_runs_once(how):
    kernel, stats = watched(fresh(kernels.scale_in_place), **how)
    x = randn(100)
    kernel[(2,)](x, 2.0, 100, 64)
    assert outcome(stats) == PASSED and torch.equal(x, randn(100) * 2)


@pytest.mark.parametrize(
    ("op", "advice"), [("softmax", "the kernel reads x_ptr[9], y_ptr[9]"), ("matmul", "does not fit")]
)
def test_a_misfit_is_explained_and_is_no_verdict(caplog, op, advice):
    kernel, stats = watched(fresh(kernels.add), op)
    with caplog.at_level(logging.WARNING, "gpuemu"):
        kernel[(1,)](randn(9), randn(9), randn(9), 9, 16)
        assert outcome(stats) == (0, 0, 0, {"arguments do not fit the op": 1})
    assert advice in caplog.text


def test_a_float_of_unknown_meaning_is_not_guessed(caplog):
    kernel, stats = watched(fresh(kernels.scale_in_place), "leaky_relu")
    kernel[(1,)](randn(9), 2.0, 9, 16)
    assert (
        outcome(stats)[:2] == (0, 0) and "factor may or may not be leaky_relu's negative_slope" in caplog.text
    )


@pytest.mark.parametrize("outermost", [True, False])
def test_under_autotune_and_heuristics_only_the_chosen_launch_counts(outermost):
    inner = fresh(kernels.total)
    configs = [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})]
    helped = triton.heuristics({"ATOMIC": lambda arguments: True})(inner)
    tuned = triton.autotune(configs, key=["n"], reset_to_zero=["out_ptr"])(helped)
    _, stats = watched(tuned if outermost else inner, reference=lambda x: x.sum())
    out = torch.zeros(1, device="cuda")
    tuned[lambda meta: (triton.cdiv(300, meta["BLOCK"]),)](randn(300), out, 300)
    assert (stats().calls, outcome(stats)) == (1, PASSED)


@gpuemu.validate
@triton.jit
def doubled(x):
    return x + x


@triton.jit
def calls_another(x_ptr):
    tl.store(x_ptr, doubled(tl.load(x_ptr)))


def test_another_kernel_can_call_it_and_warmup_is_no_launch():
    x = torch.ones(1, device="cuda")
    calls_another[(1,)](x)
    kernel, stats = watched(fresh(calls_another))
    kernel.warmup(x, grid=(1,))
    assert (x.item(), stats().calls) == (2, 0)


def test_it_is_no_target_for_fuzzing():
    kernel, _ = watched(fresh(kernels.softmax), "softmax")
    with pytest.raises(UsageError, match=NO_SCHEMA):
        registration_of(kernel).op()


@triton.jit
def copy_tile(source, target, pair):
    target.store([0, 0], source.load([0, 0]))
    tl.store(pair[1], tl.load(pair[0]))


def test_descriptors_and_tuples():
    kernel, stats = watched(fresh(copy_tile))
    source, target = (TensorDescriptor.from_tensor(randn(rows, 64), [32, 64]) for rows in (20, 40))
    kernel[(1,)](source, target, (randn(1), randn(2)))
    assert outcome(stats) == PASSED


def test_overlapping_arguments_still_overlap_in_the_replay():
    kernel, stats = watched(fresh(kernels.add))
    x = randn(2, 100)
    kernel[(2,)](x[1], x[0], x[1], 100, 64)
    assert outcome(stats) == PASSED


def test_only_the_used_part_of_a_large_allocation_is_copied():
    kernel, stats = watched(fresh(kernels.scale_in_place))
    cache = torch.empty(100 << 20, device="cuda")
    kernel[(2,)](cache[5001:5101].fill_(1), 2.0, 100, 64)
    assert outcome(stats) == PASSED


def test_what_cannot_be_checked_is_counted_and_still_runs(monkeypatch):
    kernel, stats = watched(fresh(kernels.through_table))
    x, out = randn(1), torch.zeros(1, device="cuda")
    kernel[(1,)](torch.tensor([x.data_ptr()], device="cuda"), out)
    assert outcome(stats) == (0, 0, 0, {"the kernel follows raw addresses": 1}) and torch.equal(x, out)

    kernel, stats = watched(fresh(kernels.scale_in_place))
    kernel[(1,)](torch.empty(100 << 20, device="cuda"), 1.0, 0, 64)
    monkeypatch.setattr(capture, "_copy", lambda stretch: 1 / 0)
    kernel[(1,)](out, 2.0, 1, 64)
    assert outcome(stats)[:3] == (0, 0, 0) and stats().skipped["too large"] == 1 and len(stats().skipped) == 2
    assert torch.equal(out, x * 2)


def test_tritons_own_errors_pass_through():
    kernel, stats = watched(fresh(kernels.add))
    with pytest.raises(TypeError, match="missing"):
        kernel[(1,)](randn(4))
    assert outcome(stats) == (0, 0, 0, {"the kernel raised": 1})
