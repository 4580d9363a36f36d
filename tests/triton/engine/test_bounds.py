"""Out-of-bounds accesses, gaps in views, and offsets that wrap."""

import inspect

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuemu_core.base.errors import KernelFault
from gpuemu_device.buffers import lazy_zeros
from tests.triton.engine.direct import run

pytestmark = pytest.mark.emulator


@triton.jit
def add_one(x, out, loaded, stored, shift):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    values = tl.load(x + i + shift, mask=i < loaded)
    tl.store(out + i, values + 1, mask=i < stored)


def fault(*args, **kwargs):
    with pytest.raises(KernelFault) as caught:
        run(*args, **kwargs)
    return caught.value


def test_a_finding_says_where():
    found = fault(add_one, 2, torch.ones(40), torch.ones(40), 41, 40, 0)
    line = inspect.getsourcelines(add_one.fn)[1] + 3
    place = {"kernel": "add_one", "file": __file__, "line": line, "program": [1, 0, 0]}
    assert (found.kind, found.details) == ("out_of_bounds", {**place, "argument": "x", "offset": 40})
    assert f"add_one at {__file__}:{line}, program (1, 0, 0): loads x at offset 40" in str(found)


@pytest.mark.parametrize("shift", [-1, 1 << 46, -(1 << 46), 1 << 61])
def test_wild_offsets_are_blamed_on_their_own_argument(shift):
    found = fault(add_one, 1, torch.ones(32), torch.ones(32), 32, 32, shift)
    assert (found.kind, found.details["argument"]) == ("out_of_bounds", "x")


def test_a_store_past_a_view_faults_before_it_writes():
    storage = torch.zeros(64)
    found = fault(add_one, 2, torch.ones(64), storage[:40], 64, 41, 0)
    assert (found.details["argument"], found.details["offset"]) == ("out", 40)
    assert not storage[40:].any()


def test_a_load_past_a_view_but_inside_its_allocation_only_warns():
    (warning,) = run(add_one, 2, torch.ones(64)[:40], torch.ones(40), 64, 40, 0).warnings
    assert "loads outside the elements of x" in warning
    assert not run(add_one, 2, torch.ones(64)[:40], torch.ones(40), 40, 40, 0).warnings


def test_empty_tensors():
    run(add_one, 1, torch.ones(0), torch.ones(0), 0, 0, 0)
    assert fault(add_one, 1, torch.ones(0), torch.ones(1), 1, 1, 0).kind == "out_of_bounds"


@triton.jit
def touch(tensor, indices, mask, out, STORE: tl.constexpr):
    i = tl.arange(0, 32)
    places, active = tensor + tl.load(indices + i), tl.load(mask + i)
    if STORE:
        tl.store(places, -1, mask=active)
    else:
        tl.store(out + i, tl.load(places, mask=active, other=-7))


VIEWS = [
    lambda t: t,
    lambda t: t[1:3],
    lambda t: t[:, 1:4],
    lambda t: t[:, :, 3:21],
    lambda t: t[1:, ::2, ::3].permute(2, 0, 1),
    lambda t: t[2, 1].expand(7, 24),
    lambda t: t.flatten()[5:200].unfold(0, 9, 4),
    lambda t: t[0, 0, 7],
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(VIEWS),
    st.integers(-40, 500),
    st.sampled_from([1, 1, 1, 3, 24, -1, 0]),
    st.integers(0, 2**32 - 1),
    st.sampled_from(["any", "view", "view", "allocation"]),
    st.booleans(),
)
def test_exactly_the_bad_accesses_are_found(make, first, step, bits, kept, stores):
    """The model: a store must hit the view, and a load the allocation."""
    guarded = np.arange(-600, 1080, dtype=np.int32)
    storage = torch.from_numpy(guarded[600:1080])
    tensor = make(storage.view(4, 5, 24))
    indices = first + step * torch.arange(32, dtype=torch.int32)
    places = indices + tensor.storage_offset()
    in_view, allocated = torch.isin(places, tensor), (places >= 0) & (places < 480)
    mask = torch.tensor([bits % 3 > 0 or bits >> k & 1 == 1 for k in range(32)])
    mask &= {"any": mask, "view": in_view, "allocation": allocated}[kept]
    out, expected = torch.zeros(32, dtype=torch.int32), guarded.copy()
    bad = mask & ~(in_view if stores else allocated)
    if bad.any():
        assert fault(touch, 1, tensor, indices, mask, out, stores).details["offset"] == indices[bad][0]
        assert set(np.flatnonzero(guarded != expected) - 600) <= set(places[mask & in_view].tolist())
    elif stores:
        run(touch, 1, tensor, indices, mask, out, stores)
        expected[places[mask].numpy() + 600] = -1
        assert (guarded == expected).all()
    else:
        warnings = run(touch, 1, tensor, indices, mask, out, stores).warnings
        assert torch.equal(out, torch.where(mask, places, -7))
        assert bool(warnings) == bool((mask & ~in_view).any())


@triton.jit
def misaligned(x):
    tl.store((x + 1).to(tl.pointer_type(tl.int32)), 0)


def test_a_misaligned_address_is_a_crash():
    assert fault(misaligned, 1, torch.ones(8, dtype=torch.uint8)).kind == "crash"


@triton.jit
def double_row(x, row, stride, WIDE: tl.constexpr):
    start = (row.to(tl.int64) if WIDE else row) * stride
    places = x + start + tl.arange(0, 16)
    for _ in range(2):
        tl.store(places, tl.load(places) * 2)
        places += 16


@pytest.mark.parametrize("row", [2, 4])  # row 4 wraps right round, to row 0
def test_an_offset_that_wraps_is_found_even_inside_the_tensor(row):
    stride = 1 << 30
    x = torch.from_numpy(lazy_zeros(5 * stride, np.float16)).as_strided((5, 32), (stride, 1)).fill_(1)
    found = fault(double_row, 1, x, row, stride, False)
    assert found.kind == "out_of_bounds"
    assert "wrapped around in int32" in str(found)
    run(double_row, 1, x, row, stride, True)
    assert x.sum(1).tolist() == [64 if index == row else 32 for index in range(5)]


@triton.jit
def wraps_harmlessly(x, out, factor):
    i = tl.arange(0, 16)
    hashed = tl.load(x + ((i * factor) & 15) + (i * (factor + 1) - i * factor) - i)
    tl.store(out + i, hashed + tl.load(x + i * factor, mask=i == 0, other=0) + i * factor)


def test_hashes_differences_masked_lanes_and_plain_data_may_wrap():
    x, out, i = torch.arange(16, dtype=torch.int32), torch.zeros(16, dtype=torch.int32), torch.arange(16)
    run(wraps_harmlessly, 1, x, out, 0x61C88647)
    assert torch.equal(out, (i * 0x61C88647 % 16 + i * 0x61C88647).int())


@triton.jit
def shifted(x, by):
    i = tl.arange(0, 4)
    tl.store(x + i, tl.gather(tl.load(x + i), i // 2 + by, 0))


@pytest.mark.parametrize(("by", "warnings"), [(-1, 1), (0, 0), (2, 0), (3, 1)])
def test_a_gather_out_of_range_warns(by, warnings):
    assert len(run(shifted, 1, torch.ones(4), by).warnings) == warnings


@triton.jit
def picks(keys, x, out, HOW: tl.constexpr):
    i = tl.arange(0, 4)
    words = (tl.load(keys + i) << 32) + i
    if HOW == "packed":
        index = tl.max(words).to(tl.int32)
    else:
        index = (tl.max(i).to(tl.int64) * tl.load(keys) * (1 << 32)).to(tl.int32)
    tl.store(out, tl.load(x + index))


def test_the_low_half_of_a_packed_word_is_an_index_but_a_narrowed_product_has_wrapped():
    keys, x, out = torch.tensor([5, 9, 7, 1]), torch.arange(4.0), torch.zeros(1)
    run(picks, 1, keys, x, out, "packed")
    assert out.item() == 1
    assert "wrapped around" in str(fault(picks, 1, keys, x, out, "product"))
