"""Races between programs, synchronisation, and launches that never end."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuemu_core.base.errors import KernelFault
from tests.triton.engine.direct import empty, run

pytestmark = pytest.mark.emulator


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def raises(kind, *args, **kwargs):
    with pytest.raises(KernelFault) as caught:
        run(*args, **kwargs)
    assert caught.value.kind == kind
    return caught.value


@triton.jit
def share(x, out, HOW: tl.constexpr):
    me, i = tl.program_id(0), tl.arange(0, 32)
    if HOW == "different stores":
        tl.store(x + me * 31 + i, me)
    elif HOW == "plain sum":
        tl.store(x + i, tl.load(x + i) + 1)
    elif HOW == "read an earlier program's result":
        tl.store(x + me + 1, tl.load(x + me) + 1)
    elif HOW == "read what a later program overwrites":
        tl.store(x + me * 32 + i, tl.load(x + me * 32 + i + 1) + 1)
    elif HOW == "one program clears the sum":
        if me == 0:
            tl.store(x + i, 0)
        tl.atomic_add(x + i, 1)
    elif HOW == "read a sum in progress":
        tl.atomic_add(x, 1)
        tl.store(out + me, tl.load(x))
    elif HOW == "a ticket is no lock":
        tl.store(x, tl.load(x) + tl.atomic_add(out, 1) + 1)
    elif HOW == "identical stores":
        tl.store(x + i, i + 1)
        tl.store(out + me, tl.sum(tl.load(x + i)))
    elif HOW == "atomic sum":
        tl.atomic_add(x + i, me)
    elif HOW == "in place":
        tl.store(x + me + i * 4, tl.load(x + me + i * 4) + tl.load(x + 200) + 1)
    elif HOW == "tickets":
        tl.store(x + tl.atomic_add(out, 1), me)
    else:  # "too wide": the extra lanes belong to the programs on either side
        at = x + 8 + me * 20 + i - 6
        tl.store(at, tl.load(at) + 1, mask=(i >= 6) & (i < 26))


@pytest.mark.parametrize(
    "how",
    [
        "different stores",
        "plain sum",
        "read an earlier program's result",
        "read what a later program overwrites",
        "one program clears the sum",
        "read a sum in progress",
        "a ticket is no lock",
    ],
)
def test_races(how):
    run(share, 1, zeros(256), zeros(4), how)
    details = raises("race", share, 4, zeros(256), zeros(4), how).details
    first = int(how == "a ticket is no lock")  # the first to take one is overtaken
    assert details["argument"] == "x"
    assert (details["program"], details["other_program"]) == ([first + 1, 0, 0], [first, 0, 0])


@pytest.mark.parametrize("how", ["identical stores", "atomic sum", "in place", "tickets"])
def test_sharing_that_is_no_race(how):
    assert not run(share, 4, zeros(256), zeros(4), how).warnings


def test_racing_lanes_that_are_discarded_only_warn():
    x = zeros(256)
    (warning,) = run(share, 4, x, zeros(4), "too wide").warnings
    assert "discards them" in warning
    assert x.tolist() == [0] * 8 + [1] * 80 + [0] * 168


@triton.jit
def scripted(source, target, script, sink):
    me, i = tl.program_id(0), tl.arange(0, 32)
    row = script + me * 6
    tl.store(
        sink + me, tl.sum(tl.load(source + tl.load(row) + i * tl.load(row + 5), mask=i < tl.load(row + 1)))
    )
    tl.store(target + tl.load(row + 2) + i * tl.load(row + 5), tl.load(row + 4), mask=i < tl.load(row + 3))


SPANS = (st.integers(0, 150), st.sampled_from([0, 1, 3, 17, 32]))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*SPANS, *SPANS, st.integers(1, 2), st.sampled_from([1, 1, 2])), min_size=2, max_size=4)
)
def test_races_are_found_exactly_where_a_model_finds_them(script):
    reads = [set(range(first, first + count * step, step)) for first, count, *_, step in script]
    writes = [set(range(first, first + count * step, step)) for _, _, first, count, _, step in script]
    pairs = [(p, q) for p in range(len(script)) for q in range(len(script)) if p != q]
    racy = any(
        writes[p] & reads[q] or (writes[p] & writes[q] and script[p][4] != script[q][4]) for p, q in pairs
    )
    x = zeros(256)  # passed twice: arguments that overlap share a shadow
    arguments = (scripted, len(script), x, x[:], torch.tensor(script, dtype=torch.int32), zeros(4))
    if racy:
        raises("race", *arguments)
    else:
        run(*arguments)


@triton.jit
def locked_sum(total, lock, UNLOCK: tl.constexpr):
    i = tl.arange(0, 32)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + tl.program_id(0))
    tl.debug_barrier()
    if UNLOCK == "atomic":
        tl.atomic_xchg(lock, 0)
    elif UNLOCK == "store":
        tl.store(lock, 0)


@pytest.mark.parametrize("unlock", ["atomic", "store"])
def test_a_spin_lock_orders_accesses(unlock):
    total = zeros(32)
    run(locked_sum, 100, total, zeros(1), unlock)
    assert (total == 4950).all()


@triton.jit
def striped_sum(total, locks, LOCKS: tl.constexpr, SUMS: tl.constexpr):
    me = tl.program_id(0)
    while tl.atomic_cas(locks + me % LOCKS, 0, 1) == 1:
        pass
    tl.store(total + me % SUMS, tl.load(total + me % SUMS) + 1)
    tl.atomic_xchg(locks + me % LOCKS, 0)


def test_only_the_same_lock_orders_accesses():
    run(striped_sum, 64, zeros(4), zeros(4), 2, 4)
    raises("race", striped_sum, 64, zeros(4), zeros(4), 4, 2)


@triton.jit
def grid_barrier(parts, arrived, out):
    me, programs = tl.program_id(0), tl.num_programs(0)
    tl.store(parts + me, me)
    tl.atomic_add(arrived, 1)
    while tl.load(arrived, volatile=True) < programs:
        pass
    tl.store(out + me, tl.load(parts + (me + 7) % programs))


def test_a_grid_barrier_works_while_the_grid_fits_on_the_gpu():
    out = zeros(132)
    run(grid_barrier, 132, zeros(132), zeros(1), out)
    assert torch.equal(out, torch.arange(132).roll(-7))
    raises("timeout", grid_barrier, 5000, zeros(5000), zeros(1), zeros(5000))


def test_a_lock_that_is_never_released_is_a_deadlock():
    assert "deadlock" in str(raises("timeout", locked_sum, 5000, zeros(32), zeros(1), "never", timeout=600))


@triton.jit
def last_one_sums(parts, counter, out):
    tl.store(parts + tl.program_id(0), tl.program_id(0))
    if tl.atomic_add(counter, 1) == tl.num_programs(0) - 1:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8))))
        tl.store(counter, 0)


def test_the_last_program_to_arrive_may_read_the_others_results():
    out = zeros(1)
    run(last_one_sums, 8, empty(8, dtype=torch.int32), zeros(1), out)
    assert out.item() == 28


@triton.jit
def chain_backwards(values, flags, HOW: tl.constexpr):
    me = tl.program_id(0)
    if me < tl.num_programs(0) - 1:
        if HOW == "volatile":
            while tl.load(flags + me + 1, volatile=True) == 0:
                pass
        else:
            while tl.atomic_add(flags + me + 1, 0) == 0:
                pass
    tl.store(values + me, tl.load(values + me + 1) + 1)
    tl.atomic_xchg(flags + me, 1)


@triton.jit
def chain_by_polling(values, flags, HOW: tl.constexpr):
    me = tl.program_id(0)
    if me < tl.num_programs(0) - 1:
        tl.atomic_poll(flags + me + 1, 1)
    never = tl.atomic_poll(flags + me, 7, timeout_ns=2000)
    tl.store(values + me, tl.atomic_load(values + me + 1) + 1 + never)
    tl.atomic_store(flags + me, 1)


@pytest.mark.parametrize("how", ["volatile", "atomic", *["poll"] * hasattr(tl, "atomic_poll")])
def test_a_program_may_wait_for_a_later_one(how):
    values = zeros(41)
    run(chain_by_polling if how == "poll" else chain_backwards, 40, values, zeros(40), how)
    assert values.tolist() == list(range(40, -1, -1))


@triton.jit
def endless(x, n):
    while n > 0:
        n = n | 1
        tl.store(x, n)


def test_an_endless_loop_times_out():
    assert "after 0.05 s" in str(raises("timeout", endless, 1, zeros(1), 2, timeout=0.05))


def test_so_does_an_enormous_grid():
    raises("timeout", endless, (2**31 - 1, 65535, 65535), zeros(1), 0, timeout=0.05)


def test_threads_launch_at_once():
    def total(programs):
        x = zeros(32)
        run(locked_sum, programs, x, zeros(1), "atomic")
        return x[0].item()

    sizes = range(2000, 2016)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, sizes)) == [n * (n - 1) // 2 for n in sizes]


@triton.jit
def looking_first(x, out, lock, HOW: tl.constexpr):
    value = tl.load(x + tl.program_id(0))
    if HOW == "compare and swap":
        old, done = tl.load(out), False
        while not done:
            seen = tl.atomic_cas(out, old, old + value)
            done, old = seen == old, seen
    elif HOW == "lock":
        held = 1
        while held == 1:
            if tl.load(lock) == 0:
                held = tl.atomic_cas(lock, 0, 1)
        tl.store(out, tl.load(out) + value)
        tl.atomic_xchg(lock, 0)
    elif HOW == "masked maximum":
        tl.atomic_max(out, value, mask=value > tl.load(out))
    elif value > tl.load(out):
        if HOW == "add":
            tl.atomic_add(out, value)
        else:
            tl.atomic_max(out, value)
        if HOW == "argmax":
            tl.store(lock + tl.program_id(0), 1)


@pytest.mark.parametrize(
    ("how", "expected"), [("compare and swap", 10), ("lock", 10), ("maximum", 4), ("masked maximum", 4)]
)
def test_a_stale_look_is_harmless_if_an_atomic_decides(how, expected):
    out = torch.zeros(1)
    run(looking_first, 4, torch.arange(1.0, 5), out, zeros(4), how)
    assert out.item() == expected


@pytest.mark.parametrize("how", ["add", "argmax"])
def test_a_stale_look_that_decides_anything_else_races(how):
    raises("race", looking_first, 4, torch.arange(1.0, 5), torch.zeros(1), zeros(4), how)


@triton.jit
def tickets(counters, out, n, STEALS: tl.constexpr):
    ticket = tl.atomic_add(counters, 1)
    while ticket < n:
        tl.store(out, tl.load(out) + ticket + 1)
        ticket = tl.atomic_add(counters, 1) if STEALS else n
    tl.atomic_add(counters + 1, 1)


@pytest.mark.parametrize("steals", [False, True])
def test_taking_a_ticket_is_no_lock(steals):
    raises("race", tickets, 4, zeros(2), zeros(1), 4, steals)


@triton.jit
def scatter_lanes(values, places, out, n):
    i = tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + tl.load(places + i), tl.load(values + i), i < n)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(16, 400), st.sampled_from([1, 1, 1, -1, 2])), min_size=8, max_size=8),
    st.sets(st.integers(0, 127), max_size=40),
    st.integers(0, 128),
)
def test_lanes_of_one_store_race_exactly_where_they_disagree(vectors, odd, n):
    places = torch.cat([start + step * torch.arange(16) for start, step in vectors]).int()
    values = torch.tensor([lane in odd for lane in range(128)]).half()
    stored = set(zip(places[:n].tolist(), values[:n].tolist(), strict=True))
    arguments = (scatter_lanes, 1, values, places, empty(512, dtype=torch.float16), n)
    if len(stored) > len(dict(stored)):
        with pytest.raises(KernelFault, match="from several lanes", check=lambda fault: fault.kind == "race"):
            run(*arguments)
    else:
        run(*arguments)


@triton.jit
def forgets_an_axis(out, stride):
    i, j = tl.arange(0, 4)[:, None], tl.arange(0, 32)[None, :]
    tl.store(out + i * stride + j, i + j)
    tl.store(out + i * stride + j, i - j)


@pytest.mark.parametrize("stride", [0, 31])
def test_rows_that_overlap_race_but_a_second_store_does_not(stride):
    run(forgets_an_axis, 1, torch.zeros(128), 32)
    raises("race", forgets_an_axis, 1, torch.zeros(128), stride)


@triton.jit
def tally(x, out, total):
    at = tl.program_id(0) % 64
    tl.store(out + at, tl.load(x + at) + tl.load(out + 64))
    tl.atomic_add(total, 1)


def test_a_huge_grid_takes_flat_memory():
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    x, out, total, programs = torch.randn(64), torch.zeros(65), torch.zeros(1, dtype=torch.int32), 5_000_000
    run(tally, 2, x, out, total.clone())
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = peak()
    assert not run(tally, programs, x, out, total).warnings
    assert peak() - before < programs and total == programs and torch.equal(out[:64], x)
