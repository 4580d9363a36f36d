"""What the device does for any engine. Each test runs on Triton's, and on a toy one with Triton's taken out."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuemu
from gpuemu_core.plugin.hooks import manager
from tests.device import toy_engine
from tests.device.kernels import scale_kernel, session

DOUBLE = gpuemu.Op(
    "x[N] -> [N]", lambda x: 2 * x, dims={"N": range(1, 50)}, dtypes=["float32"], domains={"x": (-9, 9)}
)


def with_toy(x, out, count, factor):
    def scale_kernel(thread, x, out):
        out[thread] = factor * x[thread]

    toy_engine.launch(scale_kernel, count, x=x, out=out)


def with_triton(x, out, count, factor):
    scale_kernel[(-(-count // 16),)](x, out, count, factor, BLOCK=16)


@pytest.fixture
def toy():
    manager().register(toy_engine, "toy")
    yield
    manager().unregister(toy_engine)


@pytest.fixture(params=["ttir", "toy"])
def launch(request):
    if request.param == "ttir":
        yield with_triton
        return
    request.getfixturevalue("toy")
    triton_plugin = manager().unregister(name="triton")
    yield with_toy
    manager().register(triton_plugin, "triton")


def double(launch, x, extra=0, factor=2.0):
    x = x.clone(memory_format=torch.contiguous_format)
    out = torch.empty_like(x)
    launch(x, out, len(x) + extra, factor)
    return out


def test_a_launch_works_on_device_memory_and_is_recorded(launch):
    with session() as seen:
        out = double(launch, torch.arange(5.0, device="cuda"))
        seen.check_written(out)
        assert out.is_cuda and out.tolist() == [0, 2, 4, 6, 8]
    assert [each.kernel for each in seen.record().launches] == ["scale_kernel"]


def test_an_access_out_of_bounds_is_a_finding(launch):
    with session() as seen, contextlib.suppress(Exception):
        double(launch, torch.ones(5, device="cuda"), extra=1)
    (fault,) = seen.record().findings
    assert fault.kind == "out_of_bounds" and "loads x at offset 5, which is outside its allocation" in str(
        fault
    )


def test_unwritten_output_is_caught(launch):
    with session() as seen, pytest.raises(gpuemu.KernelFault, match=r"1 of 5 .* last passed to scale_kernel"):
        seen.check_written(double(launch, torch.ones(5, device="cuda"), extra=-1))


def test_a_grid_that_no_gpu_takes_is_a_failed_launch(launch):
    with session() as seen, contextlib.suppress(Exception):
        double(launch, torch.ones(5, device="cuda"), extra=2**36)
    assert "invalid argument" in seen.record().failed_launches["scale_kernel"]


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ({}, set()),
        ({"factor": 2.001}, {"mismatch"}),
        ({"extra": 1}, {"out_of_bounds"}),
        ({"extra": -1}, {"unwritten"}),
    ],
)
def test_a_campaign_gives_the_right_verdicts(launch, fault, kinds):
    result = gpuemu.fuzz(
        lambda x: double(launch, x, **fault),
        DOUBLE,
        iterations=10,
        seed=0,
        device="emulated",
        framework="torch",
    )
    assert {failure.kind for failure in result.failures} == kinds and result.ok == (not kinds)
    assert list(result.launched) == ["scale_kernel"]


def test_two_engines_share_one_device(toy):
    with session() as seen:
        x = double(with_triton, double(with_toy, torch.ones(5, device="cuda")))
        assert double(with_toy, x).tolist() == [8] * 5
        with pytest.raises(gpuemu.KernelFault, match="never written"):
            seen.check_written(double(with_triton, double(with_toy, x, extra=-1)))
    assert len(seen.record().launches) == 5


def test_the_device_needs_no_triton():
    code = """
import sys
sys.modules["triton"] = None
import gpuemu, torch
from gpuemu_core.plugin.hooks import manager
from tests.device import toy_engine
manager().register(toy_engine)
def fill(thread, out):
    out[thread] = thread
with gpuemu.emulate():
    out = torch.empty(3, device="cuda")
    toy_engine.launch(fill, 3, out=out)
    assert out.is_cuda and out.tolist() == [0, 1, 2]
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
