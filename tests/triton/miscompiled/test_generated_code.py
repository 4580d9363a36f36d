"""Public reports of wrong results from what Inductor generates. Each is live in torch 2.11 and 2.13."""

import pytest
import torch

import gpuemu


def scatter_then_mirror(x):
    x[torch.arange(len(x), device=x.device)] = x * 2
    x += x.flip(0)


def scale_then_mirror(x):
    x *= 2
    x += x.flip(0)


def mirror_in_a_list(x):
    torch._foreach_add_([x], [x.flip(0)])


def mirror(x):
    x += x.flip(0)


def transpose_in_place(x):
    x.copy_(x.mT.clone())


def transpose_to_a_copy(x):
    return x.mT.contiguous()


# Issues of pytorch/pytorch, in which the write to an input is fused with a read of it at other places.
# A GPU often gives the right result on a grid as small as these, whose programs all run at once.
RACES = [
    pytest.param(scatter_then_mirror, scale_then_mirror, (64, 64), id="198270"),
    pytest.param(mirror_in_a_list, mirror, (64, 64), id="198033"),
    pytest.param(transpose_in_place, transpose_to_a_copy, (652, 5, 5), id="198280"),
]


def effects(function, shape, device):
    x = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape).to(device)
    return function(x), x


@pytest.mark.parametrize(("function", "twin", "shape"), RACES)
def test_the_race_is_found_and_the_twin_passes(function, twin, shape):
    with gpuemu.emulate():
        with pytest.raises(gpuemu.KernelFault, match="triton_poi_fused") as caught:
            effects(torch.compile(function), shape, "cuda")
        assert caught.value.kind == "race"
        compiled, eager = effects(torch.compile(twin), shape, "cuda"), effects(twin, shape, "cpu")
        torch.testing.assert_close(compiled, eager, rtol=0, atol=0, check_device=False)


def test_a_remainder_of_negative_positions_meets_triton_7749():
    def weighted(start):
        return lambda x: x * (torch.arange(start, start + len(x), device=x.device) % 16)

    with gpuemu.emulate():
        with pytest.raises(gpuemu.KernelFault, match="the compiled code differs from the source"):
            effects(torch.compile(weighted(-512)), (1024,), "cuda")
        torch.compiler.reset()  # or the start becomes a symbol
        compiled, _ = effects(torch.compile(weighted(512)), (1024,), "cuda")
        assert torch.equal(compiled.cpu(), effects(weighted(512), (1024,), "cpu")[0])
