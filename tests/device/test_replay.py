"""The float64 replay of modules, and sessions whose launches are muted."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.device.kernels import scale, session

pytestmark = pytest.mark.emulator


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


LAYERS = {
    "convolutions": lambda: [nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(6, 2, 3, stride=2)],
    "norms": lambda: [nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.BatchNorm2d(4).eval()],
    "training": lambda: [nn.BatchNorm2d(4)],
    "pools": lambda: [nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2), nn.AdaptiveMaxPool2d(1)],
    "activations": lambda: [
        *(nn.LeakyReLU(), nn.ELU(), nn.SELU(), nn.Hardtanh(), nn.Hardswish(), nn.Mish(), nn.PReLU()),
        *(nn.LogSigmoid(), nn.Hardsigmoid()),
    ],
    "attention": lambda: [Attention(), nn.Linear(8, 8)],
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_replay_survives_layers_whose_weights_an_earlier_session_moved(name):
    torch.manual_seed(0)
    layers, x = nn.Sequential(*LAYERS[name]()), torch.randn(3, 4, 8, 8)
    wide = copy.deepcopy(layers).double()
    expected = wide(x.double() * 0.3125).detach() * 0.3125
    with session():
        layers.cuda()
    with session(exact=True) as seen:
        found = seen.exact_values(scale(layers(scale(seen.to_device(x), 0.3125)), 0.3125))
        buffers = [seen.exact_values(each) for each in layers.buffers()]
    for each, wanted in zip([found, *buffers], [expected, *wide.buffers()], strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-11, atol=1e-13)


def test_the_replay_survives_a_backward_pass():
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Mish(), nn.BatchNorm2d(4), nn.AvgPool2d(2)
    )
    wide, x = copy.deepcopy(layers).double(), torch.randn(3, 2, 8, 8)
    wide(x.double()).square().sum().backward()
    with session(exact=True) as seen:
        layers.cuda()(seen.to_device(x)).square().sum().backward()
        found = seen.exact_values(layers[0].weight.grad)
    np.testing.assert_allclose(found, wide[0].weight.grad, rtol=1e-9, atol=1e-12)


def test_weights_that_were_rounded_on_their_way_end_the_replay():
    with session(exact=True) as seen:
        assert seen.exact_values(nn.Linear(2, 2).to("cuda", torch.half).weight) is None


def test_a_muted_launch_is_recorded_and_leaves_zeros():
    with session(muted=True) as seen:
        result = scale(torch.ones(40, device="cuda")) + 1
        seen.check_written(result)
        assert result.tolist() == [1] * 40
    assert [each.kernel for each in seen.launches] == ["scale_kernel"]
