"""The device's record counts, whatever the kernel's wrapper did with the exception."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from tests.device.kernels import overrun, scale, scale_kernel, session, swallow, unsupported

DOUBLE = gpuemu.Op(
    "x[N] -> [N]", lambda x: 2 * x, dims={"N": range(1, 50)}, dtypes=["float32"], domains={"x": (-9, 9)}
)


@triton.jit
def endless_kernel(out, step):
    at = 0
    while at < 5:
        at += step
        tl.store(out, at)


def in_a_thread(step):
    def kernel(x):
        thread = threading.Thread(target=swallow, args=(step, x))
        thread.start()
        thread.join()
        return scale(x)

    return kernel


def in_backward(step):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scale(x)

        @staticmethod
        def backward(ctx, gradient):
            swallow(step, gradient)
            return scale(gradient)

    return lambda x: Double.apply(x)


def in_its_own_block(step):
    def kernel(x):
        with warnings.catch_warnings(action="ignore"), gpuemu.emulate():
            swallow(step, x)
        return scale(x)

    return kernel


def in_the_wrapper(step):
    return lambda x: swallow(step, x) or scale(x)


def campaign(kernel, **options):
    return gpuemu.fuzz(kernel, DOUBLE, iterations=4, seed=0, device="emulated", framework="torch", **options)


@pytest.mark.parametrize("place", [in_the_wrapper, in_a_thread, in_backward, in_its_own_block])
def test_what_is_swallowed_anywhere_counts(place):
    grad = place is in_backward
    assert campaign(place(scale), grad=grad).ok
    assert {each.kind for each in campaign(place(overrun), grad=grad).failures} == {"out_of_bounds"}
    result = campaign(place(unsupported), grad=grad)
    assert not (result.ok or result.failures or result.passed) and "frobnicate" in str(result)


def test_a_pool_that_outlives_a_call_works_for_the_next():
    with ThreadPoolExecutor(1) as pool:
        assert campaign(lambda x: pool.submit(scale, x).result()).ok
        result = campaign(lambda x: pool.submit(swallow, overrun, x).result() or scale(x))
        assert len(result.failures) == 4
        assert pool.submit(lambda: torch.ones(1).device.type).result() == "cpu"


def test_a_pool_that_is_older_than_the_campaign_works_for_it():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert campaign(lambda x: pool.submit(scale, x).result()).ok
        result = campaign(lambda x: pool.submit(swallow, overrun, x).result() or scale(x))
        assert [each.kind for each in result.failures] == ["out_of_bounds"] * 4
        assert pool.submit(lambda: torch.ones(1).device.type).result() == "cpu"


def test_a_timeout_is_on_record():
    with session(timeout=0.05) as seen:
        swallow(endless_kernel[(1,)], torch.ones(1, device="cuda"), 0)
    assert [fault.kind for fault in seen.record().findings] == ["timeout"]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: torch.cuda.CUDAGraph().raw_cuda_graph(),
        lambda x: torch.nn.functional.multi_margin_loss(x.half().flatten(), x.new_zeros(1, dtype=torch.long)),
    ],
)
def test_an_operation_that_cannot_be_emulated_is_on_record(step):
    with session() as seen:
        swallow(step, torch.ones(1, 2, 2, 2, device="cuda"))
    assert len(seen.record().unchecked) == 1


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (lambda x: scale_kernel[(1,)](x, x, 4, 2.0, BLOCK=12), "CompilationError"),
        (lambda x: scale_kernel[(1, 70000)](x, x, 4, 2.0, BLOCK=16), "invalid argument"),
        (lambda x: scale_kernel[(1,)](x.cpu(), x, 4, 2.0, BLOCK=16), "not on the device"),
        (lambda x: scale_kernel[(1,)](x, x, 4, 2.0, BLOCK=16, num_warps=64), "OutOfResources"),
        (
            lambda x: triton.heuristics({"BLOCK": lambda _: 1 // 0})(scale_kernel)[(1,)](x, x, 4, 2.0),
            "ZeroDivision",
        ),
    ],
)
def test_a_launch_that_failed_is_on_record_until_its_kernel_runs(launch, reason):
    with session() as seen:
        x = torch.ones(4, device="cuda")
        swallow(launch, x)
        scale_kernel.warmup(x, x, 4, 2.0, BLOCK=16, grid=(1,))
        assert reason in seen.record().failed_launches["scale_kernel"]
        scale(x)
        assert not seen.record().failed_launches


@pytest.mark.emulator
def test_a_config_that_a_gpu_would_skip_is_no_fault():
    configs = [triton.Config({"BLOCK": 16}, num_warps=warps) for warps in (64, 4)]
    with session(config=0, cold=True) as seen:
        x = torch.ones(4, device="cuda")
        triton.autotune(configs, key=[])(scale_kernel)[(1,)](x, torch.empty_like(x), 4, 2.0)
    record = seen.record()
    assert record.launches and not (record.failed_launches or record.findings or record.unchecked)


def test_a_block_warns_of_a_finding_unless_it_was_caught_by_name():
    with warnings.catch_warnings(action="error"), gpuemu.emulate(), pytest.raises(gpuemu.KernelFault):
        overrun(torch.ones(4, device="cuda"))
    with (
        pytest.warns(RuntimeWarning, match=r"went on after KernelFault: out_of_bounds in \w+ at \S+$"),
        gpuemu.emulate(),
    ):
        swallow(overrun, torch.ones(4, device="cuda"))


def test_a_campaign_keeps_its_findings_to_itself():
    with session(spans="program") as program:
        assert campaign(in_the_wrapper(overrun)).failures
    assert not program.raised
