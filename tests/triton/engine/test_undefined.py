"""Memory that was never written, followed through a kernel lane by lane."""

import pytest
import torch
import triton
import triton.language as tl

from gpuemu_core.base.errors import KernelFault
from gpuemu_device.buffers import DEFINED, UNWRITTEN
from tests.triton.engine.direct import empty, run, view

pytestmark = pytest.mark.emulator


@triton.jit
def fill(out, n):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + i, 1, mask=i < n)


def partly_written(size, written, dtype=torch.float32):
    tensor = empty(size, dtype=dtype)
    run(fill, triton.cdiv(size, 8), tensor, written)
    return tensor


def tainted(tensor):
    states = torch.from_numpy(view(tensor).states().copy())
    return (states != DEFINED) & (states != UNWRITTEN)


@pytest.mark.parametrize("written", [0, 13, 99, 100])
def test_what_a_kernel_skips_stays_unwritten(written):
    states = view(partly_written(100, written, torch.float16)).states()
    assert states.tolist() == [DEFINED] * written + [UNWRITTEN] * (100 - written)


@triton.jit
def compute(x, out, HOW: tl.constexpr):
    i = tl.arange(0, 16)
    at = i[:, None] * 16 + i[None, :]
    block = tl.load(x + at)
    if HOW == "transpose":
        block = tl.exp(block.T)
    elif HOW == "sum":
        block = tl.zeros_like(block) + tl.sum(block, 1)[None, :]
    elif HOW == "scan":
        block = tl.cumsum(block, 0, reverse=True)
    elif HOW == "dot":
        block = tl.dot(block, tl.full((16, 16), 0, tl.float32))
    elif HOW == "where":
        block = tl.where(at < 255, block, 0)
    elif HOW == "and":
        block = ((block > 0) & (at < 255)).to(tl.float32)
    elif HOW == "loop":
        for _ in range(3):
            block = tl.flip(block, 1) + 1
    tl.store(out + at, block)


@pytest.mark.parametrize(
    ("how", "spoilt"),
    [
        ("transpose", [255]),
        ("sum", list(range(15, 256, 16))),
        ("scan", list(range(15, 256, 16))),
        ("dot", list(range(240, 256))),  # zero times garbage may be NaN
        ("where", []),
        ("and", []),
        ("loop", [240]),
    ],
)
def test_only_results_that_depend_on_unwritten_memory_are_tainted(how, spoilt):
    out = empty(256)
    run(compute, 1, partly_written(256, 255), out, how)
    assert tainted(out).nonzero().flatten().tolist() == spoilt
    if spoilt:
        origin = view(out).buffer.origin
        assert (origin["kernel"], origin["argument"], origin["offset"]) == ("compute", "x", 255)


@triton.jit
def running_total(x, out, n):
    total = 0.0
    for step in range(n):
        total += tl.load(x + tl.program_id(0) * n + step)
        tl.store(out + tl.program_id(0) * n + step, total)


def test_tracking_starts_in_the_middle_of_a_loop_and_follows_through_memory():
    first, second = empty(12), empty(12)
    run(running_total, 3, partly_written(12, 6), first, 4)
    assert first[:6].tolist() == [1, 2, 3, 4, 1, 2]
    run(running_total, 1, first, second, 12)
    assert tainted(first).tolist() == tainted(second).tolist() == [False] * 6 + [True] * 6
    assert view(second).buffer.origin["offset"] == 6
    run(fill, 2, second, 12)
    assert not view(second).states().any()


@triton.jit
def steer(x, out, HOW: tl.constexpr):
    value = tl.load(x + 1)
    if HOW == "branch":
        if value > 0:
            tl.store(out, 1)
    elif HOW == "loop":
        for _ in range(value):
            tl.atomic_add(out, 1)
    elif HOW == "address":
        tl.store(out, tl.load(x + value))
    else:
        tl.store(out, 1, mask=value > 0)


@pytest.mark.parametrize("how", ["branch", "loop", "address", "masks a store"])
def test_steering_by_unwritten_memory_faults_at_once(how):
    with pytest.raises(KernelFault, match=f"x at offset 1.*{how}") as caught:
        run(steer, 1, partly_written(2, 1, torch.int32), torch.zeros(1, dtype=torch.int32), how)
    assert caught.value.kind == "uninitialised_read"


@triton.jit
def accumulate(out):
    tl.atomic_add(out + tl.arange(0, 4), 1.0)


def test_an_atomic_add_onto_unwritten_memory_taints_it():
    out = partly_written(4, 2)
    run(accumulate, 3, out)
    assert (out[:2].tolist(), tainted(out).tolist()) == ([4, 4], [False, False, True, True])


def test_the_host_can_write_copy_and_reinterpret():
    source, target = partly_written(8, 3), torch.zeros(2, 8, dtype=torch.float16)
    view(source[5:6]).mark_written()
    view(target).set_states(view(source).states())
    assert (view(target).states() == DEFINED).tolist() == [[k in (0, 1, 2, 5) for k in range(8)]] * 2
    assert (view(source.view(torch.float64)).states() == DEFINED).tolist() == [True, False, False, False]
    view(target.T).mark_written()
    assert view(target).buffer.defined


@triton.jit
def lookup_times_mask(ids, table, out):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(table + tl.load(ids + i) * (i < 2).to(tl.int32)))


def test_an_unwritten_index_times_zero_is_an_address():
    ids, out = empty(4, dtype=torch.int32), torch.zeros(4)
    view(ids[:2].fill_(1)).mark_written()
    run(lookup_times_mask, 1, ids, torch.tensor([5.0, 7.0]), out)
    assert out.tolist() == [7, 7, 5, 5]


@triton.jit
def look_up(table, x, out, HOW: tl.constexpr):
    i = tl.arange(0, 4)
    index = tl.load(table + i)
    if HOW == "clamped":
        safe = tl.minimum(tl.maximum(index, 0), 3)
    elif HOW == "masked":
        safe = index & 3
    elif HOW == "capped":
        safe = tl.minimum(index, 3)
    else:
        safe = (index & 3) + index
    tl.store(out + i, tl.load(x + safe))


@pytest.mark.parametrize("how", ["clamped", "masked"])
def test_a_confined_index_may_be_garbage_and_taints_only_what_it_loads(how):
    out = torch.zeros(4)
    run(look_up, 1, partly_written(4, 2, torch.int32), torch.ones(8), out, how)
    assert tainted(out).tolist() == [False, False, True, True]


@pytest.mark.parametrize("how", ["capped", "half confined"])
def test_an_index_that_can_still_stray_may_not(how):
    with pytest.raises(KernelFault, match="used as an address"):
        run(look_up, 1, partly_written(4, 2, torch.int32), torch.ones(8), torch.zeros(4), how)
