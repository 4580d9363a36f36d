"""The judging of bare launches, with a real GPU's recorded results in place of the emulator's own."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

import gpuemu
from gpuemu_core.base import dtypes
from gpuemu_core.store import tensors
from gpuemu_triton.live import capture, in_part, replay, roles
from tests.triton.live import kernels, recorded
from tests.triton.live.kernels import randn


@pytest.fixture(autouse=True)
def emulated():
    with gpuemu.emulate():
        yield


small_launch = functools.cache(recorded.small_launch)


def judge_replay(launched, analysis):
    return replay.judge_replay(launched, analysis, roles.observation(launched, analysis))


def from_the_gpu(name):
    launched, analysis = small_launch(name)
    results = tensors.read_arrays(recorded.FILE)
    for place in analysis.written:
        place.over(launched.after)[...] = results[f"{name}/{place.name}"]
    return launched, analysis


@pytest.mark.parametrize("name", kernels.CORRECT)
def test_a_gpus_results_are_no_alarm(name):
    verdict = judge_replay(*from_the_gpu(name))
    assert verdict.ok, verdict


@pytest.mark.parametrize("name", ["matmul", "int8"])
def test_the_same_holds_where_the_inputs_are_too_large_to_copy(monkeypatch, name):
    alive = []

    def lend_inputs(stretches):
        alive.extend(stretches)
        for stretch in stretches[:-1]:
            stretch.is_lent = True

    monkeypatch.setattr(capture, "_lend_largest", lend_inputs)
    launched, analysis = recorded.small_launch(name)
    (place,) = analysis.written
    values = place.over(launched.after)
    values[...] = tensors.read_arrays(recorded.FILE)[f"{name}/{place.name}"]
    assert launched.lent and in_part.judge_in_part(launched, analysis).ok
    values.flat[np.abs(dtypes.widen(values)).argmax()] /= 2
    assert in_part.judge_in_part(launched, analysis).status == "fail"


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("softmax", 1.001),
        ("atomic sum", 1.05),
        ("matmul", 1.1),
        ("attention", 1.5),
        ("int8", 0.9),
        ("rmsnorm", np.nan),
    ],
)
def test_one_wrong_element_is_a_disagreement(name, factor):
    launched, analysis = from_the_gpu(name)
    values = analysis.written[-1].over(launched.after)
    at = np.unravel_index(np.abs(dtypes.widen(values)).argmax(), values.shape)
    values[at] = float(values[at]) * factor
    verdict = judge_replay(launched, analysis)
    assert (verdict.status, verdict.wrong, verdict.worst.index) == ("fail", 1, at), verdict
    assert "the GPU and the emulator disagree" in verdict.message


# The emulator would stop a faulty launch itself, so these widen the grid of a sound one.
@pytest.mark.parametrize(
    ("function", "arguments", "kind"),
    [
        (kernels.add, lambda: (randn(100), randn(100), randn(100), 100, 64, False), "out_of_bounds"),
        (kernels.total, lambda: (randn(128), randn(1), 128, 64, False), "race"),
    ],
)
def test_faults_that_a_gpu_lets_through(function, arguments, kind):
    launched, analysis = recorded.captured(function, lambda kernel: kernel[(1,)](*arguments()))
    verdict = judge_replay(replace(launched, grid=(2,)), analysis)
    assert verdict.kind == kind and "kernels.py" in verdict.message


def test_memory_that_was_not_copied_is_no_evidence():
    cache = torch.zeros(4 << 20, device="cuda")
    launched, analysis = recorded.captured(
        kernels.scale_in_place, lambda k: k[(1,)](cache[:64], 2.0, 128, 64)
    )
    assert judge_replay(replace(launched, grid=(2,)), analysis).status == "inconclusive"


def test_another_order_of_atomics_is_no_fault():
    arguments = [torch.zeros(size, dtype=torch.int32, device="cuda") for size in (1, 8)]
    launched, analysis = recorded.captured(kernels.tickets, lambda kernel: kernel[(8,)](*arguments))
    order = analysis.written[-1].over(launched.after)
    order[...] = np.roll(order, 1)
    assert judge_replay(launched, analysis).status == "inconclusive"
