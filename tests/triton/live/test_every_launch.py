"""GPUEMU_WATCH=auto and Triton. Each test runs in the emulator, and on a real GPU where there is one."""

import contextlib
import gc
import types

import pytest
import torch
import triton
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.async_compile import AsyncCompile

import gpuemu
from gpuemu_core.live.tallies import TALLIES
from gpuemu_core.model.registration import suspended
from gpuemu_triton.live import adapter, capture, every_launch
from gpuemu_triton.live.in_graphs import Watched
from tests.triton.live import kernels
from tests.triton.live.kernels import fresh, randn


@pytest.fixture(autouse=True, params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(triton.JITFunction, "run", triton.JITFunction.run)
    monkeypatch.setattr(AsyncCompile, "wait", AsyncCompile.wait)
    monkeypatch.setattr(every_launch, "_runs", {})
    TALLIES.clear()
    every_launch.install()
    with gpuemu.emulate() if request.param == "emulated" else contextlib.nullcontext():
        yield request.param


def outcomes():
    gpuemu.flush()
    return {name: (each.calls, each.passed, each.failed) for name, each in gpuemu.stats().items()}


def test_a_kernel_that_was_made_earlier_is_checked_and_left_as_it_was():
    x = torch.ones(100, device="cuda")
    for _ in range(2):
        kernels.scale_in_place[(2,)](x, 2.0, 100, 64)
    assert outcomes() == {"scale_in_place": (2, 1, 0)} and x.eq(4).all()
    assert "run" not in vars(kernels.scale_in_place)  # or Inductor could not pickle it


def test_a_stray_store_fails_even_if_the_program_goes_on():
    out = randn(128)[:100].clone()
    with contextlib.suppress(gpuemu.KernelFault):
        fresh(kernels.add)[(2,)](randn(100), randn(100), out, 100, 64, False)
    assert outcomes() == {"add": (1, 0, 1)} and gpuemu.stats()["add"].last_failure.kind == "out_of_bounds"


def test_only_an_autotuners_choice_counts():
    configs = [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})]
    helped = triton.heuristics({"ATOMIC": lambda arguments: True})(fresh(kernels.total))
    tuned = triton.autotune(configs, key=["n"], reset_to_zero=["out_ptr"])(helped)
    tuned[lambda meta: (triton.cdiv(300, meta["BLOCK"]),)](randn(300), torch.zeros(1, device="cuda"), 300)
    assert outcomes() == {"total": (1, 1, 0)}


def test_a_named_kernel_is_checked_once_and_by_its_own_op():
    kernel = gpuemu.validate(reference=lambda x, y: x * y, name="named")(fresh(kernels.add))
    kernel[(2,)](randn(100), randn(100) + 1, randn(100), 100, 64)
    assert outcomes() == {"named": (1, 0, 1)}


def test_warmup_and_gpuemus_own_calls_are_not_watched():
    kernel, x = fresh(kernels.scale_in_place), randn(10)
    kernel.warmup(x, 2.0, 10, 64, grid=(1,))
    with suspended():
        kernel[(1,)](x, 2.0, 10, 64)
    assert outcomes() == {}


def test_the_emulator_runs_a_launch_once(device, monkeypatch):
    copies, real = [], capture._copy
    monkeypatch.setattr(capture, "_copy", lambda stretch: copies.append(1) or real(stretch))
    fresh(kernels.scale_in_place)[(1,)](randn(10), 2.0, 10, 64)
    assert outcomes() == {"scale_in_place": (1, 1, 0)} and len(copies) == (0 if device == "emulated" else 2)


def test_dynamo_traces_a_kernel_into_one_graph_that_stays():
    kernel, backend = fresh(kernels.add), CompileCounterWithBackend("aot_eager")

    def add(x):
        out = torch.empty_like(x)
        kernel[(2,)](x, x, out, 100, 64, True)
        return out

    compiled = torch.compile(add, fullgraph=True, backend=backend)
    assert all(torch.equal(compiled(randn(100)), 2 * randn(100)) for _ in range(3))
    assert backend.frame_count == 1 and outcomes() == {"add": (3, 1, 0)}


def test_a_users_kernel_inside_inductors_code(device, monkeypatch):
    kernel = fresh(kernels.add)

    def add(x):
        out = torch.empty_like(x)
        kernel[(2,)](x.sin(), x, out, 100, 64, True)
        return out

    compiled, x = torch.compile(add, fullgraph=True), randn(100)
    assert torch.allclose(compiled(x), x.sin() + x, atol=1e-6)
    assert outcomes()["add (compiled)"] == (1, 1, 0) and not any("triton" in name for name in outcomes())
    if device == "emulated":  # Now as on a GPU, where the launch is copied and replayed.
        (watched,) = [each for each in gc.get_objects() if type(each) is Watched and "_site" in vars(each)][
            -1:
        ]
        watched._tuner.launchers = [types.SimpleNamespace(config=watched._tuner.configs[0])]
        monkeypatch.setattr(adapter, "emulating", lambda: None)
        watched._site.insist(True)
        compiled(x)
        assert outcomes()["add (compiled)"] == (2, 2, 0)


def test_arguments_are_renamed_for_a_reference():
    def reference(x, y):
        return x + y / 2

    for name, arguments in (("straight", "y=y_ptr"), ("crossed", "x=y_ptr, y=x_ptr")):
        kernel = gpuemu.validate(reference=reference, arguments=arguments, name=name)(fresh(kernels.add))
        kernel[(1,)](torch.zeros(10, device="cuda"), randn(10), randn(10), 10, 64)
    assert outcomes() == {"straight": (1, 0, 1), "crossed": (1, 1, 0)}
    with pytest.raises(gpuemu.UsageError, match="can only be renamed"):
        gpuemu.validate(reference=reference, arguments="x=y_ptr.T")(fresh(kernels.add))
