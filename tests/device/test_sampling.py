"""Sampled sessions: what they call known is what a whole run gives, and so is what they raise."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional

from gpuemu_core.base.errors import KernelFault, Unsupported
from gpuemu_core.plugin.device import Sample
from gpuemu_device.sanitizer import selection
from tests.device.kernels import scale, scale_kernel, session

pytestmark = pytest.mark.emulator
ROWS, KEPT = 64, 2
SMALL = Sample(ROWS, KEPT, whole=4096, seconds=30)
HUGE = Sample(4096, 1, whole=1 << 20, seconds=1)


@pytest.fixture
def few_blocks(monkeypatch):
    """No launch of more than 48 blocks runs whole, however quick."""
    monkeypatch.setattr(selection, "MAX_BLOCKS", 48)


@triton.jit
def row_kernel(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at) * 2 + 1)


@triton.jit
def fold_kernel(x, out, WIDTH: tl.constexpr):
    """Each row is added to the result's first."""
    at = tl.arange(0, WIDTH)
    tl.atomic_add(out + at, tl.load(x + tl.program_id(0) * WIDTH + at))


@triton.jit
def rare_kernel(out, WIDTH: tl.constexpr):
    if tl.program_id(0) == 5:
        tl.store(out + tl.arange(0, WIDTH), 7.0)


@triton.jit
def gather_kernel(x, places, out):
    tl.store(out + tl.program_id(0), tl.load(x + tl.load(places + tl.program_id(0))))


@triton.jit
def chain_kernel(flags):
    program = tl.program_id(0)
    if program > 0:
        while tl.atomic_add(flags + program - 1, 0) == 0:
            pass
    tl.atomic_xchg(flags + program, 1)


def by_rows(x, out=None):
    x = x.contiguous()
    out = torch.empty_like(x) if out is None else out
    row_kernel[(len(x),)](x, out, WIDTH=x[0].numel())
    return out


def folded(x):
    out = torch.zeros_like(x)
    fold_kernel[(len(x),)](x, out, WIDTH=256)
    return out


def rarely_stored(x):
    rare_kernel[(len(x),)](x, WIDTH=256)
    return x


def side_by_side(x):
    out = torch.empty(ROWS, 8, 8, 8, device="cuda")
    out[:, :4], out[:, 4:] = x, x * 2
    return out


def layers(*made):
    return lambda x: nn.Sequential(*(make() for make in made)).cuda()(x)


def after_a_large_draw(x):
    torch.rand(ROWS, 256)
    return x + torch.rand(8).cuda()


# With the share of the ends that has to be known.
MODELS = {
    "one kernel": (by_rows, 1),
    "two kernels": (lambda x: by_rows(by_rows(x)), 1),
    "in place": (lambda x: by_rows(x, x), 1),
    "into zeros": (lambda x: by_rows(x, torch.zeros_like(x)), 1),
    "atomics": (folded, 0),
    "stored only by a block that is not run": (rarely_stored, 0),
    "convolution, then a kernel": (lambda x: by_rows(layers(lambda: nn.Conv2d(4, 4, 3, padding=1))(x)), 1),
    "channels last": (
        lambda x: layers(lambda: nn.Conv2d(4, 4, 1))(
            x.contiguous(memory_format=torch.channels_last)
        ).as_strided((ROWS, 256), (256, 1)),
        1,
    ),
    "norms": (
        layers(
            lambda: nn.GroupNorm(2, 4),
            lambda: nn.InstanceNorm2d(4, affine=True),
            lambda: nn.LayerNorm(8),
            lambda: nn.BatchNorm2d(4).eval(),
        ),
        1,
    ),
    "a batch's statistics": (layers(lambda: nn.BatchNorm2d(4)), 0),
    "shrinking": (
        layers(nn.Mish, lambda: nn.MaxPool2d(4), nn.Flatten, lambda: nn.Linear(16, 4), nn.Hardswish),
        1,
    ),
    "in-place ops": (lambda x: functional.pad(x, (1, 1)).mul_(2).add_(1).relu_().softmax(1), 1),
    "assignments": (side_by_side, 1),
    "constants": (
        lambda x: torch.cat([x, torch.ones_like(x), torch.full(x.shape, 3.0, device="cuda")], 1),
        1,
    ),
    "a small tensor like a large one": (lambda x: x * x.new_full((), 3).item(), 1),
    "zeroed": (lambda x: (x + 1).zero_().flip(0), 0),
    "across the batch": (lambda x: (x + 1).cumsum(0), 0),
    "a small sum across the batch": (lambda x: (x + 1).sum((2, 3)).cumsum(0), 0.5),
    "comparing unknown values": (lambda x: ((x + 1).sum((2, 3)) > 5).float().sign().roll(3, 0), 0.25),
    "a large weight": (layers(nn.Flatten, lambda: nn.Linear(256, 32)), 0),
    "random numbers after some were skipped": (after_a_large_draw, 0),
}


def ends_of(model, sample):
    torch.manual_seed(0)
    with session(sample=sample) as seen, torch.no_grad():
        x = torch.zeros(ROWS, 4, 8, 8, device="cuda")
        x[:KEPT].copy_(torch.randn(KEPT, 4, 8, 8))
        x[-KEPT:].copy_(torch.randn(KEPT, 4, 8, 8))
        y = model(x)
        ends = torch.cat([y[:KEPT], y[-KEPT:]])
        return ~seen.unknown(ends), ends.cpu().numpy()


@pytest.mark.parametrize("name", MODELS)
def test_what_is_known_is_what_a_whole_run_gives(name, few_blocks):
    model, share = MODELS[name]
    (known, found), (_, expected) = ends_of(model, SMALL), ends_of(model, None)
    assert known.mean() == share
    np.testing.assert_allclose(found[known], expected[known], rtol=1e-5, atol=1e-5)


def test_a_launch_that_fits_the_time_loses_nothing():
    (known, found), (_, expected) = ends_of(folded, SMALL), ends_of(folded, None)
    assert known.all()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_gigabytes_take_little_time_and_memory():
    before, began = resident_bytes(), time.monotonic()
    with session(sample=HUGE) as seen:
        x = torch.zeros(4096, 393216, device="cuda")
        x[-1:].copy_(torch.ones(1, 393216))
        y = torch.empty_like(x)
        row_kernel[(x.numel() // 1024,)](x, y, WIDTH=1024)
        y = y + 1
        assert seen.unknown(y[2000]).all()
        assert y[-1].eq(4).all().item()
        assert resident_bytes() - before < 1 << 30
    assert time.monotonic() - began < 15


def test_an_overrun_of_the_last_block_is_found_and_named():
    with pytest.raises(KernelFault) as raised, session(sample=HUGE):
        x = torch.zeros((1 << 30) - 1, device="cuda")
        row_kernel[(1 << 20,)](x, torch.empty_like(x), WIDTH=1024)
    assert (raised.value.kind, raised.value.details["program"]) == ("out_of_bounds", [(1 << 20) - 1, 0, 0])


def test_an_offset_that_wraps_in_int32_is_found():
    with pytest.raises(KernelFault, match="offset -"), session(sample=HUGE):
        x = torch.zeros(3 << 30, device="cuda")
        scale_kernel[(3 << 20,)](x, torch.empty_like(x), x.numel(), 2.0, BLOCK=1024)


def test_the_hosts_errors_at_the_true_size_are_raised():
    with session(sample=HUGE):
        x = torch.zeros(70000, 4096, device="cuda")
        with pytest.raises(RuntimeError, match="grid"):
            row_kernel[(4, 70000)](x, x, WIDTH=1024)
        with pytest.raises(RuntimeError, match="4096"):
            x @ x


def test_unwritten_elements_are_a_finding_while_nothing_was_skipped():
    with pytest.raises(KernelFault, match="never written"), session(sample=SMALL) as seen:
        seen.check_written(scale(torch.ones(40, device="cuda"), skip=1))


DEAD_ENDS = {
    "item": lambda y: (y[10, 0] > 5).item(),
    "a copy to the host": lambda y: y[10].cpu(),
    "a list": lambda y: y[10].tolist(),
    "a shape": lambda y: y[10].nonzero(),
    "an address": lambda y: gather_kernel[(4,)](y, y[10].long(), torch.empty(4, device="cuda")),
    "waiting for a block": lambda y: chain_kernel[(64,)](torch.zeros(64, dtype=torch.int32, device="cuda")),
}


@pytest.mark.parametrize("name", DEAD_ENDS)
def test_what_needs_an_unknown_value_is_unsupported(name, few_blocks):
    with session(sample=SMALL) as seen, pytest.raises(Unsupported):
        DEAD_ENDS[name](by_rows(torch.zeros(ROWS, 256, device="cuda")))
    assert not seen.record().findings
