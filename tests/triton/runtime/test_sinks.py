"""Programs that send their unwanted lanes to one spare slot."""

import pytest
import torch
import triton
import triton.language as tl

import gpuemu


@pytest.fixture(autouse=True)
def seen():
    with gpuemu.emulate() as session:
        yield session


@triton.jit
def scatter_rows(slots, out, spare, HOW: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 32)
    slot = tl.load(slots + row)
    places = out + (slot & 3 if HOW == "no sink" else tl.where(slot >= 0, slot, spare)) * 32 + columns
    tl.store(places, row + (tl.load(places) if HOW == "reads" else 0))


def scatter(spare, how="sink", allocate=torch.empty):
    out = allocate(4, 32, device="cuda")
    scatter_rows[(6,)](torch.tensor([2, -1, 0, -1, 1, -1], device="cuda"), out, spare, how)
    return out


@pytest.mark.parametrize("allocate", [torch.empty, torch.zeros])
def test_a_spare_slot_that_is_dropped_is_no_finding(seen, allocate):
    assert scatter(3, allocate=allocate)[:3].sum(1).tolist() == [64, 128, 0]
    assert "different values to one place in out" in seen.warnings[0]


def test_it_is_a_race_once_it_reaches_a_result():
    with pytest.raises(gpuemu.KernelFault, match=r"depend on a race.*scatter_rows") as caught:
        scatter(0)[:3].sum().item()
    assert caught.value.kind == "race"


@pytest.mark.parametrize("how", ["no sink", "reads"])
def test_other_races_are_found_at_once(how):
    with pytest.raises(gpuemu.KernelFault) as caught:
        scatter(3, how, torch.zeros)
    assert caught.value.kind == "race"


@triton.jit
def compact(x, out, spare):
    values = tl.load(x + tl.arange(0, 8))
    kept = values > 0
    tl.store(out + tl.where(kept, tl.cumsum(kept.to(tl.int32), 0) - 1, spare), values)


def test_the_lanes_of_one_program_may_share_a_spare_slot():
    out = torch.zeros(5, device="cuda")
    compact[(1,)](torch.tensor([1.0, -1, 2, -2, 3, -3, 4, -4], device="cuda"), out, 4)
    assert out[:4].tolist() == [1, 2, 3, 4]
    with pytest.raises(gpuemu.KernelFault, match=r"depend on a race.*several lanes"):
        out.sum().item()
