"""Faults between the threads of one program, and the right kernels that look like them."""

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu_triton.signatures import TRITON
from tests.triton.compiled import kernels

pytestmark = pytest.mark.emulator
DIFFERS = "the compiled code differs from the source"


def test_a_missing_barrier_fails_a_campaign_and_replays_from_its_seed(cli):
    found = gpuemu.fuzz(kernels.reverse_without_barrier, kernels.reversal, iterations=30)
    assert {failure.kind for failure in found.failures} == {"race"}
    last = found.failures[-1]
    assert DIFFERS in last.message and "tl.debug_barrier" in last.message
    assert last.verdict.details["argument"] == "scratch" and last.verdict.details["engine"] == "ptx"
    status, out, _ = cli(*last.replay.split()[1:])
    assert status == 1 and DIFFERS in out


def test_the_source_alone_does_not_show_it():
    found = gpuemu.fuzz(kernels.reverse_without_barrier, kernels.reversal, iterations=12, engine="ttir")
    assert found.ok and list(found.engines["reverse_rows"]) == ["ttir"]


@pytest.mark.parametrize(("engine", "used"), [("auto", {"ttir", "ptx"}), ("ptx", {"ptx"})])
def test_with_the_barrier_it_passes_and_says_what_ran(engine, used):
    found = gpuemu.fuzz(kernels.reverse_with_barrier, kernels.reversal, iterations=12, engine=engine)
    assert found.ok and not found.warnings
    assert set(found.to_json()["engines"]["reverse_rows"]) == used
    assert f"ptx ran {found.engines['reverse_rows']['ptx']} launches" in str(found)


@pytest.mark.parametrize("barrier", [False, True])
def test_a_lock_released_before_the_other_warps_have_stored(barrier):
    found = gpuemu.fuzz(lambda dy, x: kernels.sum_under_locks(dy, x, barrier), kernels.weight_gradient)
    if barrier or TRITON >= (3, 9):  # which puts a barrier there itself
        assert found.ok and found.engines["locked_sum"]["ptx"] > 2
    else:
        assert {failure.kind for failure in found.failures} == {"race"}


@triton.jit
def count(counter, out, USE: tl.constexpr):
    seen = tl.load(counter)
    if USE == "branch":
        if seen < 1:
            tl.store(counter, seen + 1)
    else:
        tl.store(counter, seen + 1)
    if USE == "before":
        tl.store(out + tl.arange(0, 128), seen)
    if USE == "after":
        tl.store(out + tl.arange(0, 128), tl.load(counter, cache_modifier=".cg"))
    if USE == "alone":
        tl.store(out, tl.load(counter, cache_modifier=".cg"))


def counted(use, engine="auto", **options):
    with gpuemu.emulate(engine=engine) as session:
        counter, out = torch.zeros(1, device="cuda"), torch.full((128,), 9.0, device="cuda")
        count[(1,)](counter, out, use, **options)
        assert "ptx" in {run.engine for run in session.record().engine_runs}
        return counter.item(), out[0].item(), out[-1].item()


@pytest.mark.parametrize("engine", ["auto", "ptx"])
def test_warps_that_repeat_a_load_and_drop_it_are_no_race(engine):
    assert counted("none", engine) == (1, 9, 9)
    assert counted("alone", engine) == (1, 1, 9)


def test_nor_are_those_that_only_skip_a_store_which_is_not_theirs():
    assert counted("branch") == (1, 9, 9)


@pytest.mark.parametrize("engine", ["auto", "ptx"])
@pytest.mark.parametrize(("use", "value"), [("before", 0), ("after", 1)])
def test_warps_that_use_it_are_a_race_but_the_lanes_of_one_keep_in_step(engine, use, value):
    with pytest.raises(gpuemu.KernelFault, match="reads counter") as raised:
        counted(use, engine)
    assert raised.value.kind == "race"
    assert counted(use, engine, num_warps=1) == (1, value, value)


@triton.jit
def reverse_through_table(table, n, BARRIER: tl.constexpr):
    row, at = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)), tl.arange(0, 256)
    values = tl.load(row + n - 1 - at, mask=at < n)
    if BARRIER:
        tl.debug_barrier()
    tl.store(row + at, values, mask=at < n)


def test_memory_behind_a_table_of_addresses_is_checked_and_written_once():
    with gpuemu.emulate() as session:
        rows = [torch.arange(200.0, device="cuda") + start for start in (0, 1000)]
        table = torch.tensor([row.data_ptr() for row in rows], device="cuda")
        with pytest.raises(gpuemu.KernelFault, match=DIFFERS):
            reverse_through_table[(2,)](table, 200, False)
        reverse_through_table[(2,)](table, 200, True)
        assert [row[0].item() for row in rows] == [199, 1199]
        assert [run.engine for run in session.record().engine_runs] == ["ptx", "ptx", "ttir"]


def test_a_script_has_each_new_constexpr_checked_after_its_credit_is_spent():
    with gpuemu.emulate() as session:
        session.request.ration.credit = -100
        x = torch.ones(2, 200, device="cuda")
        kernels.reverse(x, True), kernels.reverse(x, True)
        assert [run.engine for run in session.record().engine_runs] == ["ptx", "ttir", "ttir"]
        with pytest.raises(gpuemu.KernelFault, match=DIFFERS):
            kernels.reverse(x, False)


def test_a_large_grid_is_checked_at_its_ends():
    with gpuemu.emulate(), pytest.raises(gpuemu.KernelFault, match=DIFFERS):
        kernels.reverse(torch.ones(20_000, 200, device="cuda"), False)


@triton.jit
def flip(x):
    at = tl.arange(0, 512)
    values = tl.load(x + 511 - at)
    tl.store(x + at, values)


def test_a_small_view_of_a_huge_allocation_is_checked():
    with gpuemu.emulate(), pytest.raises(gpuemu.KernelFault, match=DIFFERS):
        x = torch.empty(80 << 20, device="cuda")[-256:].fill_(1)
        kernels.reverse_rows[(1,)](
            x, torch.empty(80 << 20, device="cuda")[:256], torch.empty_like(x), 256, False, 256
        )


def test_the_blocks_of_one_program_race_too():
    with gpuemu.emulate():
        flip[(1,)](torch.arange(512.0, device="cuda"), num_warps=1)
        with pytest.raises(gpuemu.KernelFault, match=DIFFERS):
            flip[(1,)](torch.arange(512.0, device="cuda"), num_warps=1, num_ctas=2)


def test_a_program_has_every_config_checked_and_gets_the_first(cli, tmp_path):
    script = tmp_path / "tuned.py"
    script.write_text(
        "import sys, torch, triton\n"
        "from tests.triton.compiled.kernels import reverse, reverse_rows\n"
        "tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 4)], key=[])(reverse_rows)\n"
        "print(reverse(torch.arange(200.0, device='cuda')[None], sys.argv[1] == 'barrier', tuned)[0, 0].item())\n"
    )
    assert cli("run", script, "barrier")[:2] == (0, "199.0\n")
    assert cli("run", "--engine", "ttir", script, "none")[:2] == (0, "199.0\n")
    status, _, err = cli("run", script, "none")
    assert status == 1 and DIFFERS in err and "num_warps=4" in err
