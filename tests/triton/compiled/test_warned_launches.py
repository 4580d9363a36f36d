"""A launch's warning excuses only the races that it is about."""

import pytest
import torch
import triton
import triton.language as tl

import gpuemu

pytestmark = pytest.mark.emulator


@triton.jit
def rotate(x, scratch, out, n, stride, BARRIER: tl.constexpr):
    at = tl.arange(0, 256)
    tl.assume(stride > 0)
    values = tl.load(x + at * stride)
    tl.store(scratch + at, tl.where(at < n, values, 0.0))
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + (at + 37) % 256))


@pytest.mark.parametrize(("stride", "warning"), [(0, "tl.assume"), (1, "loads outside")])
def test_a_race_beside_a_harmless_warning_is_found(stride, warning):
    def launch(barrier):
        x, scratch, out = (torch.ones(256, device="cuda") for _ in range(3))
        rotate[(1,)](x[:200], scratch, out, 200, stride, barrier)

    with gpuemu.emulate() as session:
        launch(True)
    assert any(warning in each for each in session.warnings)
    with gpuemu.emulate(), pytest.raises(gpuemu.KernelFault, match="no barrier"):
        launch(False)
