"""What CUDA-only test suites do around their kernels."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpuemu
from tests.device.kernels import scale, scale_kernel


@pytest.fixture(autouse=True)
def emulated():
    with gpuemu.emulate() as session:
        yield session


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def test_assert_close_names_the_unwritten_element():
    torch.testing.assert_close(scale(ones(9), skip=2)[:7], 2 * ones(7))
    with pytest.raises(gpuemu.KernelFault) as caught:
        torch.testing.assert_close([scale(ones(9), skip=2)], [2 * ones(9)])
    fault = caught.value
    assert (fault.kind, fault.details["kernel"], fault.details["offset"]) == ("unwritten", "scale_kernel", 7)


def test_an_error_computed_from_an_unwritten_element_names_the_kernel():
    with pytest.raises(gpuemu.KernelFault, match="last passed to scale_kernel"):
        (scale(ones(9), skip=2) - 2).abs().max().item()


def test_a_finding_names_its_autotune_config():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 16)], key=[])(scale_kernel)
    with pytest.raises(gpuemu.KernelFault) as caught:
        tuned[(1,)](ones(16), ones(16), 32, 2.0)
    assert caught.value.details["config"].startswith("BLOCK=32")


@pytest.mark.parametrize("backend", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_a_reference_may_ask_for_any_attention_backend(backend):
    q = ones(1, 1, 4, 8)
    with sdpa_kernel(backend):
        assert torch.equal(F.scaled_dot_product_attention(q, q, 3 * q), 3 * q)
        assert not torch.backends.cuda.math_sdp_enabled()


def test_half_references_sum_in_float32():
    table = ones(2, 1, dtype=torch.bfloat16, requires_grad=True)
    F.embedding(ones(1024, dtype=torch.long), table).sum().backward()
    assert table.grad.tolist() == [[0], [1024]]
    row = ones(1, 1024, dtype=torch.bfloat16)
    assert (row @ row.T).item() == (row @ row[0]).item() == 1024
    with pytest.raises(RuntimeError, match="same dtype"):
        row @ row.T.half()


def test_a_generators_state_is_a_seed_and_an_offset():
    generator = torch.Generator("cuda").manual_seed(5)
    state = generator.get_state()
    assert state.view(torch.int64).tolist() == [5, 0]
    state.view(torch.int64)[1] += 64  # as a kernel that seeds itself reserves its numbers
    generator.set_state(state)
    assert generator.get_offset() == 64
    first = torch.rand(4, device="cuda", generator=generator)
    assert generator.get_offset() > 64
    assert torch.equal(
        first, torch.rand(4, device="cuda", generator=torch.Generator("cuda").set_state(state))
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda generator: generator.clone_state()])
def test_a_generator_can_be_copied(duplicate):
    first = torch.Generator("cuda").manual_seed(3)
    draws = [torch.rand(4, device="cuda", generator=each) for each in (duplicate(first), first)]
    assert torch.equal(*draws)


def test_saved_tensors_can_be_offloaded_to_pinned_memory():
    x = torch.full((2,), 3.0, device="cuda", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = (x * x).sum()
    assert torch.autograd.grad(loss, x)[0].tolist() == [6, 6]


def test_the_default_generator_is_the_one_that_cuda_draws_from():
    (generator,) = torch.cuda.default_generators
    generator.set_offset(generator.get_offset() + 8)
    torch.manual_seed(7)
    assert (generator.initial_seed(), generator.get_offset()) == (7, 0)
    state, first = generator.get_state(), torch.rand(4, device="cuda")
    generator.set_state(state)
    assert torch.equal(first, torch.rand(4, device="cuda", generator=generator))
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.rand(4, device="cuda"))


def test_tensor_types():
    made = torch.cuda.FloatTensor([1, 2])
    assert scale(made).tolist() == [2, 4]
    assert isinstance(made, torch.cuda.FloatTensor) and not isinstance(made.cpu(), torch.cuda.FloatTensor)
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"


def test_a_saved_tensor_keeps_its_device():
    file = io.BytesIO()
    torch.save([ones(2), torch.ones(2)], file)
    assert [each.is_cuda for each in torch.load(io.BytesIO(file.getvalue()))] == [True, False]


def test_nothing_is_skipped_for_want_of_triton():
    from torch.utils._triton import has_triton

    assert has_triton()
    assert triton.testing.do_bench_cudagraph(lambda: scale(ones(2)), rep=1) > 0


def test_a_launch_raises_no_warning():
    getattr(getattr(triton._utils, "warn_once", None), "cache_clear", int)()
    with warnings.catch_warnings(action="error"):
        triton.jit(scale_kernel.fn)[(1,)](ones(2), ones(2), 2, 2.0, BLOCK=16)
