"""Triton kernels that a library registers in place of torch's own CUDA operators."""

import pytest
import torch

import gpuemu
from tests.device import operators
from tests.device.kernels import scale, session

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")


@pytest.fixture
def emulated():
    with session() as opened:
        yield opened


@pytest.fixture
def library(emulated):
    with torch.library._scoped_library("aten", "IMPL") as scoped:
        yield scoped


def test_an_override_runs_for_cuda_tensors_while_it_is_registered(emulated):
    x = torch.ones(3, device="cuda", requires_grad=True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("neg", lambda x: scale(x, -5.0), "CUDA")
        assert (-x).tolist() == [-5] * 3
        assert torch.autograd.grad((-x).sum(), x)[0].tolist() == [-5] * 3
        assert (-torch.ones(1)).item() == -1
    assert (-x).tolist() == [-1] * 3


def test_its_defects_are_found(library):
    library.impl("neg", lambda x: scale(x, -1.0, skip=1), "CUDA")
    with pytest.raises(gpuemu.KernelFault, match="never written"):
        (-torch.ones(3, device="cuda"))[-1].item()


def test_a_composite_operator_is_not_taken_apart(library):
    library.impl("square", scale, "CUDA")
    assert torch.full((1,), 3.0, device="cuda").square().item() == 6
    on_cpu = torch.full((1,), 3.0, requires_grad=True)
    assert torch.autograd.grad(on_cpu.square(), on_cpu)[0].item() == 6


def test_a_factory_is_told_the_device(library):
    library.impl("ones", lambda size, device, **_: scale(torch.full(size, 1.0, device=device)), "CUDA")
    assert (torch.ones(1, device="cuda").item(), torch.ones(1).item()) == (2, 1)


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs a newer torch")
def test_a_number_may_stand_for_a_tensor(library):
    library.impl("mul.Tensor", lambda x, factor: scale(x, factor + 1), "CUDA")
    assert (torch.ones(1, device="cuda") * 2.0).item() == 3


def test_an_override_may_fall_back_on_torchs_generic_code(library):
    generic = torch._C.DispatchKeySet(torch._C.DispatchKey.CompositeExplicitAutograd)
    library.impl("_to_copy", lambda x, **to: aten._to_copy.default.redispatch(generic, x, **to), "CUDA")
    half = torch.ones(1, device="cuda").to("cuda", torch.float16)
    assert half.is_cuda and half.cpu().item() == 1


@pytest.mark.parametrize("name", ["composite", "wrapped", "cuda_only", "registered"])
def test_custom_operators_run_where_autograd_is_off(emulated, name):
    with torch.inference_mode():
        assert getattr(torch.ops.gpuemu_tests, name)(torch.ones(2, device="cuda")).tolist() == [2, 2]
    assert len(emulated.launches) == 1


def test_a_custom_operators_cuda_kernel_outranks_its_fallback(emulated):
    operator = torch.ops.gpuemu_tests.with_fallback
    assert [operator(torch.full((1,), 5.0, device=each)).item() for each in ("cuda", "cpu")] == [10, 6]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["wrapped", "cuda_only"])
def test_opcheck_traces_an_operator_and_runs_its_kernel(emulated, name):
    outcomes = torch.library.opcheck(
        getattr(operators, name), (torch.ones(4, device="cuda").requires_grad_(),)
    )
    assert set(outcomes.values()) == {"SUCCESS"} and emulated.launches
