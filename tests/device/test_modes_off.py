"""Libraries switch dispatch modes off to probe the device. On a GPU that changes nothing."""

import pytest
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import gpuemu


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("switched_off", [_disable_current_modes, no_dispatch])
def test_tensors_stay_on_the_device(switched_off):
    with gpuemu.emulate(), Counting() as own, switched_off():
        x = torch.ones(4, device="cuda", requires_grad=True)
        y = x * 2 + torch.ones(4).cuda()
        y.sum().backward()
        assert [each.is_cuda for each in (x, y, x.grad, y.cpu())] == [True, True, True, False]
        with pytest.raises(gpuemu.KernelFault):
            torch.empty(4, device="cuda").sum().item()
    assert own.calls == 0
