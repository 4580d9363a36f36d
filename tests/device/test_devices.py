"""Which tensors are "cuda", and what torch does with them."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gpuemu
from tests.device.kernels import Scale, scale, scale_kernel

CUDA = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def emulated():
    with gpuemu.emulate() as session:
        yield session


def cuda(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


MAKERS = {
    "string": lambda: torch.zeros(3, device="cuda"),
    "number": lambda: torch.ones(3, device=0),
    "device": lambda: torch.arange(3, device=torch.device(0)),
    "tensor": lambda: torch.tensor([1.0, 2.0], device="cuda"),
    "scalar": lambda: torch.tensor(1.0, device="cuda"),
    "no elements": lambda: torch.empty(0, device="cuda"),
    "as_tensor": lambda: torch.as_tensor(np.ones(3), device="cuda"),
    "cuda()": lambda: torch.ones(3).cuda(),
    "to": lambda: torch.ones(3).to("cuda", torch.half, non_blocking=True),
    "to tensor": lambda: torch.ones(3).to(cuda(1)),
    "type_as": lambda: torch.ones(3).type_as(cuda(1)),
    "type": lambda: torch.ones(3).type("torch.cuda.HalfTensor"),
    "like": lambda: torch.zeros_like(cuda(3)),
    "like a CPU tensor": lambda: torch.zeros_like(torch.ones(3), device="cuda"),
    "new_tensor": lambda: cuda(3).new_tensor([1.0]),
    "new": lambda: cuda(3).new(4),
    "view": lambda: cuda(3, 3).T[1:],
    "cast": lambda: cuda(3).to(torch.half),
    "arithmetic": lambda: cuda(3) * torch.tensor(2.0) + 1,
    "several results": lambda: cuda(3).sort().indices,
    "CPU index": lambda: cuda(3)[torch.tensor([0, 1])],
    "composite": lambda: F.one_hot(torch.arange(3, device="cuda")),
    "attention": lambda: F.scaled_dot_product_attention(*[cuda(1, 2, 4, 8)] * 3, is_causal=True),
    "deepcopy": lambda: copy.deepcopy(cuda(3)),
    "parameter": lambda: torch.nn.Parameter(cuda(3)),
    "module": lambda: torch.nn.Linear(2, 2).to("cuda").weight,
    "module by number": lambda: torch.nn.Linear(2, 2).to(0).weight,
    "module buffer": lambda: torch.nn.BatchNorm1d(2).cuda().running_mean,
    "meta module": lambda: torch.nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
    "vmap": lambda: torch.vmap(lambda row: row + torch.ones(3, device=row.device))(cuda(2, 3)),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_tensors_that_a_gpu_would_hold_are_cuda(name, inference):
    with torch.inference_mode(inference):
        x = MAKERS[name]()
    assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (CUDA, True, False, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(3) + 1,
        lambda: cuda(3).cpu(),
        lambda: cuda(3).to("cpu", torch.double),
        lambda: torch.ones_like(cuda(3), device="cpu"),
        lambda: torch.from_numpy(np.ones(3)),
        lambda: torch.tensor([cuda(3).sum(), cuda(3).sum()]),
        lambda: torch.arange(torch.tensor(3, device="cuda")),
        lambda: torch.zeros(3).copy_(cuda(3)),
        lambda: torch.nn.Linear(2, 2).cuda().cpu().weight,
    ],
)
def test_other_tensors_stay_on_the_cpu(make):
    assert make().device == torch.device("cpu")


def test_transfers_copy_and_staying_put_does_not():
    array = np.zeros(3, np.float32)
    host = torch.from_numpy(array)
    for moved in (host.cuda(), host.to("cuda"), torch.as_tensor(array, device="cuda")):
        moved += 1
        moved.cpu().add_(1)
        assert moved.tolist() == [1, 1, 1]
        assert moved.cuda() is moved and moved.to("cuda:0") is moved
    assert not array.any() and not host.is_cuda


@pytest.mark.emulator
def test_a_cpu_tensor_given_to_a_kernel_fails_as_on_a_gpu():
    with pytest.raises(ValueError, match=r"Pointer argument \(at 1\) cannot be accessed.*'out'"):
        scale_kernel[(1,)](cuda(4), torch.empty(4), 4, 2.0, BLOCK=16)


def test_a_kernel_can_reach_pinned_memory():
    out = torch.zeros(4, pin_memory=True)
    scale_kernel[(1,)](torch.ones(4).pin_memory(), out, 4, 2.0, BLOCK=16)
    torch.cuda.synchronize()
    assert out.is_pinned() and not out.is_cuda and out.tolist() == [2] * 4
    assert not torch.ones(1).is_pinned()


@pytest.mark.parametrize(
    "mix", [torch.add, torch.matmul, lambda a, b: torch.cat([a, b]), lambda a, b: b.mul_(a), F.linear]
)
def test_mixing_devices_fails_as_on_a_gpu(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(cuda(2, 2), torch.ones(2, 2))


def test_other_refusals_of_a_gpu():
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        np.asarray(cuda(2))
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:1")
    with pytest.raises(AssertionError, match="device"):
        torch.testing.assert_close(torch.ones(2).cuda(), torch.ones(2))
    torch.testing.assert_close(torch.ones(2).cuda(), torch.ones(2), check_device=False)


def test_repr_names_the_device():
    assert repr(torch.ones(2, device="cuda")) == "tensor([1., 1.], device='cuda:0')"
    assert repr(torch.ones(1).half().cuda()) == "tensor([1.], device='cuda:0', dtype=torch.float16)"


def test_default_device():
    with torch.device("cuda"):
        assert torch.nn.Linear(2, 2).weight.is_cuda and torch.tensor([1]).is_cuda
        assert not torch.ones(1, device="cpu").is_cuda
        assert torch.get_default_device() == CUDA
    torch.set_default_device("cuda")
    assert scale(torch.ones(3)).tolist() == [2] * 3
    torch.set_default_device(None)
    assert not torch.ones(1).is_cuda


def test_load_onto_the_device():
    file = io.BytesIO()
    torch.save({"w": cuda(3)}, file)
    file.seek(0)
    assert torch.load(file, map_location="cuda")["w"].is_cuda


@pytest.mark.emulator
def test_backward_runs_kernels_and_gives_each_leaf_a_gradient_on_its_own_device():
    host, weight = torch.ones(4, requires_grad=True), cuda(4, requires_grad=True)
    Scale.apply(host.cuda() * weight)[torch.tensor([0, 2])].cpu().sum().backward()
    assert weight.grad.is_cuda and not host.grad.is_cuda
    assert weight.grad.tolist() == [2, 0, 2, 0]


def test_a_gradient_that_torch_fills_with_zeros_is_cuda():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scale(x), scale(x)

        @staticmethod
        def backward(ctx, first, second):
            return scale(first) + scale(second)

    x = cuda(4, requires_grad=True)
    assert torch.autograd.grad(Pair.apply(x)[0].sum(), x)[0].tolist() == [2] * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x = cuda(4, requires_grad=True)
    checkpoint(Scale.apply, x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_a_model_trains():
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1).cuda()
    optimiser, scaler = torch.optim.AdamW(model.parameters(), lr=0.02), torch.amp.GradScaler("cuda", 8.0)
    x, losses = cuda(3, 2, 8), []
    for _ in range(4):
        optimiser.zero_grad()
        with torch.autocast("cuda"):
            loss = Scale.apply(model(x) - 1).square().mean()
        scaler.scale(loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


def test_autocast_follows_cudas_rules_and_leaves_cpu_tensors_alone():
    x = cuda(4, 4)
    with torch.autocast("cuda", torch.bfloat16):
        product = x @ x
        assert product.dtype == torch.bfloat16
        assert {product.softmax(0).dtype, product.sum().dtype, F.layer_norm(product, (4,)).dtype} == {x.dtype}
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32


def test_custom_fwd_casts_cuda_inputs():
    class InFloat32(Scale):
        forward = staticmethod(
            torch.amp.custom_fwd(Scale.forward, device_type="cuda", cast_inputs=torch.float)
        )

    with torch.autocast("cuda"):
        assert InFloat32.apply(cuda(4).half()).dtype == torch.float32


def test_generators():
    draws = [cuda(4, generator=torch.Generator(device="cuda").manual_seed(seed)) for seed in (1, 1, 2)]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert torch.Generator("cuda").device == CUDA and isinstance(torch.default_generator, torch.Generator)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        cuda(4, generator=torch.Generator())


def test_log_softmax_sums_halves_in_float32():
    logits = torch.zeros(1, 65537, dtype=torch.float16, device="cuda")
    assert logits.log_softmax(-1)[0, 0].item() == pytest.approx(-11.09, abs=0.01)
