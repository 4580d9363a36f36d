"""Sessions on a machine that has a GPU."""

import pytest
import torch

import gpuemu
from gpuemu import KernelFault
from tests.device.kernels import Scale, scale, scale_kernel, session
from tests.device.operators import cuda_only, wrapped
from tests.device.test_precision import NARROWINGS
from tests.triton.runtime.test_autotune import call, tuned

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def forget_real_kernels():
    yield
    scale_kernel.device_caches.clear()


def test_emulation_leaves_the_real_gpu_and_its_caches_alone():
    real = scale(torch.ones(4, device="cuda"))
    memory, compiled = torch.cuda.memory_allocated(), dict(scale_kernel.device_caches[0][0])
    with gpuemu.emulate("sm_80") as seen:
        x = real.to("cuda").requires_grad_()
        Scale.apply(x).sum().backward()
        assert x.grad.tolist() == [2] * 4 and torch.cuda.get_device_capability() == (8, 0)
    assert len(seen.launches) == 2 and not x.is_cuda
    assert (torch.cuda.memory_allocated(), scale_kernel.device_caches[0][0]) == (memory, compiled)
    assert scale(real).tolist() == [4] * 4


@pytest.mark.parametrize("function", [Scale.apply, wrapped, cuda_only])
def test_launches_are_recorded_in_backward_too(function):
    x = torch.ones(4, device="cuda", requires_grad=True)
    with session(device="cuda") as seen:
        (gradient,) = torch.autograd.grad(function(x).sum(), x)
        seen.check_written(gradient)
    assert [(each.kernel, each.grid, each.constants) for each in seen.launches] == [
        ("scale_kernel", (1,), {"BLOCK": 16})
    ] * 2
    assert gradient.tolist() == [2] * 4 and seen.narrowings == ()


@pytest.mark.parametrize("name", NARROWINGS)
def test_narrowings_are_those_of_the_emulator(name):
    function, expected = NARROWINGS[name]
    x = torch.rand(4, 4, device="cuda").half()
    with session(device="cuda") as seen:
        seen.check_written(function(x))
    found = seen.narrowings
    assert (found if found is None else {(step.role, step.dtype) for step in found}) == expected


def test_configs_are_forced_and_the_real_autotuner_remembers_nothing():
    kernel = tuned((4, 32, 8))
    assert [call(kernel, device="cuda", config=index)[0] for index in range(3)] == [4, 8, 8]
    assert call(kernel, device="cuda", config=0, cold=True)[0] == 8 and not kernel.cache


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float, torch.int32])
@pytest.mark.parametrize(("skip", "kind", "offset"), [(1, "unwritten", 7), (-1, "out_of_bounds", 8)])
def test_poison_and_guard_bands(dtype, skip, kind, offset):
    x = torch.ones(16, device="cuda", dtype=dtype)[:8]
    with session(device="cuda") as seen:
        seen.check_written(scale(x))
        with pytest.raises(KernelFault) as caught:
            seen.check_written(scale(x, skip=skip))
    assert (caught.value.kind, caught.value.details["offset"]) == (kind, offset)


def test_guarded_tensors_behave_like_any_other():
    with session(device="cuda") as seen:
        x = torch.empty(3, 5, device="cuda")
        assert x.storage_offset() == 0 and x.data_ptr() % 512 == 0 and x._base is None
        seen.check_written(x.resize_(100).fill_(1))
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, device="cuda")
        layer(torch.ones(3, 2, 8, device="cuda")).sum().backward()
        seen.check_written(layer.linear1.weight.grad)


def test_compiled_code_stays_compiled_and_its_precision_unknown():
    graphs = []
    compiled = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    with session(device="cuda") as seen:
        compiled(torch.ones(3, device="cuda"))
    assert len(graphs) == 1 and seen.narrowings is None
