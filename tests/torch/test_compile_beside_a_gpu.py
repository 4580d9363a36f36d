"""One process that compiles for a real GPU and for the emulated one."""

import pytest
import torch

import gpuemu

pytestmark = pytest.mark.gpu


def test_neither_is_served_the_others_code():
    compiled, x = torch.compile(lambda x: (x * 3).softmax(-1)), torch.randn(5, 33, requires_grad=True)
    expected = (x * 3).softmax(-1)
    wanted = expected, *torch.autograd.grad(expected[:, 0].sum(), x)

    def check():
        result = compiled(x.cuda())
        assert result.is_cuda
        torch.testing.assert_close((result.cpu(), *torch.autograd.grad(result[:, 0].sum(), x)), wanted)

    for _ in range(2):
        with gpuemu.emulate(arch="sm_{}{}".format(*torch.cuda.get_device_capability())) as session:
            check()
        assert len(session.launches) == 2
        check()
