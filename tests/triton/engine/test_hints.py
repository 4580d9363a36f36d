"""False hints and assumptions, and the loose ones that right kernels give."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl

from gpuemu import KernelFault
from gpuemu_triton.signatures import TRITON
from tests.triton.engine.direct import empty, run, view


def false_hint(match):
    return pytest.raises(KernelFault, match=match, check=lambda fault: fault.kind == "crash")


@triton.jit
def copy_rows(x, y, stride, n, BY: tl.constexpr):
    i = tl.arange(0, 512)
    start = tl.multiple_of(tl.program_id(0) * stride, BY)
    tl.store(y + start + i, tl.load(x + start + i, i < n), i < n)


@pytest.mark.parametrize("n", [512, 7])
def test_a_false_multiple_in_an_address(n):
    with false_hint(
        r"program \(1, 0, 0\): tl.multiple_of\(..., 16\) .* line \d+ is false: 513 is no multiple"
    ):
        run(copy_rows, 2, torch.ones(1100), torch.zeros(1100), 513, n, 16)


@pytest.mark.parametrize(
    ("stride", "n", "by"),
    [(516, 512, 4), (528, 512, 128), (513, 0, 16)],
    ids=["true", "beyond the widest access", "every lane masked"],
)
def test_a_multiple_that_holds_where_it_counts(stride, n, by):
    x, y = torch.randn(1100), torch.zeros(1100)
    run(copy_rows, 2, x, y, stride, n, by)
    assert torch.equal(y[stride:][:n], x[stride:][:n])


@triton.jit
def from_table(table, out):
    source = tl.multiple_of(tl.load(table).to(tl.pointer_type(tl.float32)), 16)
    tl.store(out + tl.arange(0, 512), tl.load(source + tl.arange(0, 512)))


def test_a_pointers_multiple_is_in_bytes():
    x, out = torch.randn(520), empty(512)
    view(x)
    run(from_table, 1, torch.tensor([x[4:].data_ptr()]), out)
    assert torch.equal(out, x[4:516])
    with false_hint("the address 0x.* is no multiple of 16"):
        run(from_table, 1, torch.tensor([x[2:].data_ptr()]), out)


@triton.jit
def gather(x, index, out, n, RUN: tl.constexpr, STORES: tl.constexpr):
    i = tl.arange(0, 512)
    j = tl.max_contiguous(tl.multiple_of(tl.load(index + i, i < n, other=0), RUN), RUN)
    tl.store(out + (j if STORES else i), tl.load(x + (i if STORES else j), i < n), i < n)


def in_runs(length):
    return (torch.randperm(512 // length)[:, None] * length + torch.arange(length)).flatten().int()


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("n", [512, 101])
def test_only_the_first_of_a_run_is_a_multiple_and_masked_lanes_are_free(n, stores):
    x, index, out = torch.randn(512), in_runs(8), torch.zeros(512)
    run(gather, 1, x, index, out, n, 8, stores)
    assert torch.equal(out[index[:n]], x[:n]) if stores else torch.equal(out[:n], x[index[:n]])


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("exact", [False, True])
def test_lanes_that_are_not_consecutive(stores, exact):
    index = in_runs(8)
    index[[41, 42]] = index[[42, 41]]
    with false_hint(
        r"tl.max_contiguous\(..., 8\).* is false, so the compiler takes 8 addresses to be consec"
    ):
        run(gather, 1, torch.randn(512), index, empty(512), 512, 8, stores, exact=exact)


def test_a_later_run_that_is_misaligned():
    index = torch.arange(512).int()
    index[8:] += 2
    with false_hint("loads x at offset 10, which is a misaligned address for the 16 bytes"):
        run(gather, 1, torch.randn(520), index, empty(512), 512, 8, False)


def test_garbage_is_not_blamed_on_the_hint():
    with pytest.raises(KernelFault, check=lambda fault: fault.kind == "uninitialised_read"):
        run(gather, 1, torch.randn(512), empty(512, dtype=torch.int32), empty(512), 512, 8, False)


@triton.jit
def matmul(a, b, c, M, N, K, stride_a, stride_b, stride_c, CLAMPS: tl.constexpr, MASKS: tl.constexpr = True):
    tl.assume(tl.program_id(0) >= 0)
    tl.assume(stride_a > 0)
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 32 + tl.arange(0, 32)
    m = tl.where(rows < M, rows, 0) if CLAMPS else rows % M
    n = tl.where(columns < N, columns, 0) if CLAMPS else columns % N
    m, n = tl.max_contiguous(tl.multiple_of(m, 32), 32), tl.max_contiguous(tl.multiple_of(n, 32), 32)
    k, total = tl.arange(0, 32), tl.zeros((32, 32), tl.float32)
    left, right = a + m[:, None] * stride_a + k[None, :], b + k[:, None] * stride_b + n[None, :]
    for _ in range(0, K, 32):
        total = tl.dot(tl.load(left), tl.load(right), total, input_precision="ieee")
        left, right = left + 32, right + 32 * stride_b
    if MASKS:
        inside = (rows[:, None] < M) & (columns[None, :] < N)
        tl.store(c + rows[:, None] * stride_c + columns[None, :], total, inside)
    else:
        tl.store(c + m[:, None] * stride_c + n[None, :], total)


def multiply(a, b, *options):
    c, (m, k), n = empty(len(a), b.shape[1]), a.shape, b.shape[1]
    result = run(matmul, (-(-m // 32), -(-n // 32)), a, b, c, m, n, k, a.stride(0), b.stride(0), n, *options)
    torch.testing.assert_close(c, a @ b, atol=1e-4, rtol=1e-4)
    return result


@pytest.mark.parametrize("clamps", [False, True])
@pytest.mark.parametrize(("m", "n"), [(33, 41), (5, 48)])
def test_the_tutorials_hints_on_ragged_sizes(m, n, clamps):
    assert not multiply(torch.randn(m, 64), torch.randn(64, n), clamps).warnings


def test_wrapped_lanes_may_store_the_same_values_again():
    """From Triton 3.9 on, wrapped columns can be loaded from the wrong place even without a vector."""
    multiply(torch.randn(33, 64), torch.randn(64, 48), False, False)
    with false_hint("to be consecutive.* is stored") if TRITON >= (3, 9) else contextlib.nullcontext():
        multiply(torch.randn(33, 64), torch.randn(64, 41), False, False)


def test_with_padded_rows_the_compiler_acts_on_them():
    """`% N` then restarts in the middle of a vector (triton-lang/triton#1297). `where` only spoils spare lanes."""
    a, b = torch.randn(33, 64), torch.randn(64, 48)[:, :41]
    multiply(a, b, True)
    with false_hint("loads b at offset 3, which is a misaligned address"):
        multiply(a, b, False)


def test_a_positive_stride_may_be_that_of_a_broadcast():
    (warning,) = multiply(torch.randn(1, 64).expand(33, 64), torch.randn(64, 48), False).warnings
    assert "a stride of 0" in warning


@triton.jit
def hopeful(x, n, HOW: tl.constexpr):
    tl.assume(n % 4 == 0 if HOW == "divides" else n > 0)
    for i in range(n if HOW == "loops" else 1):
        tl.store(x + 8 + (i if HOW == "loops" else (tl.program_id(0) + 1) * n), 1)


@pytest.mark.parametrize(("how", "false"), [("divides", 3), ("loops", 0), ("scales", -1)])
def test_a_false_assumption(how, false):
    assert not run(hopeful, 1, torch.zeros(16), 4, how).warnings
    with false_hint("tl.assume is false"):
        run(hopeful, 1, torch.zeros(16), false, how)


@triton.jit
def copy_blocks(x, y, stride, n):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 64)[None, :]
    block = tl.load(tl.multiple_of(x + i * stride + j, [16, 16]), j < n)
    tl.store(y + i * 64 + j, block, j < n)


@pytest.mark.parametrize(
    ("stride", "n"), [(68, 64), (33, 33)], ids=["aligned rows", "a mask forbids vectors"]
)
def test_a_block_of_pointers_is_held_to_what_the_compiler_uses(stride, n):
    x, y = torch.randn(16, stride), torch.zeros(16, 64)
    run(copy_blocks, 1, x, y, stride, n)
    assert torch.equal(y[:, :n], x[:, :n])


def test_a_block_of_pointers_with_misaligned_rows():
    with false_hint(r"offset 65, which is a misaligned address .* tl.multiple_of\(..., \[16, 16\]\)"):
        run(copy_blocks, 1, torch.randn(16, 65), empty(16, 64), 65, 64)


@triton.jit
def by_group(groups, out, n, WHAT: tl.constexpr):
    i = tl.arange(0, 512)
    if WHAT == "value":
        tl.store(out + i, tl.max_constancy(tl.load(groups + i), 4) + 1, i < n)
    else:
        tl.store(out + i, tl.load(groups + i), tl.max_constancy(i < n, 4))


def test_constancy():
    groups, out = torch.arange(512) // 4, torch.zeros(512, dtype=torch.int64)
    groups[101] = -1
    run(by_group, 1, groups, out, 101, "value")
    assert torch.equal(out[:101], groups[:101] + 1)
    run(by_group, 1, groups, out, 100, "mask")
    with false_hint(r"tl.max_constancy\(..., 4\).* gives 4 neighbouring lanes one value.* is stored"):
        run(by_group, 1, groups, out, 102, "value")
    with false_hint("tl.max_constancy.* masks a store"):
        run(by_group, 1, groups, out, 101, "mask")


@triton.jit
def count_below(out, start, n):
    total = tl.zeros([512], tl.int32)
    for at in range(tl.multiple_of(start - 1, 16), n, 512):
        total += (at + tl.arange(0, 512) < n).to(tl.int32)
    tl.store(out + tl.arange(0, 512), total)


def test_a_false_multiple_in_a_comparison():
    """The compiler works out that the mask changes only every 16 lanes."""
    out = empty(512, dtype=torch.int32)
    run(count_below, 1, out, 17, 64)
    assert out.sum() == 48
    with false_hint("tl.multiple_of.* gives 16 neighbouring lanes one value"):
        run(count_below, 1, out, 18, 64)


@triton.jit
def groups_from(out, start):
    i = tl.arange(0, 64)
    tl.store(out + i, (tl.multiple_of(start - 1, 16) + i) // 16)


def test_a_true_multiple_may_be_negative():
    out = empty(64, dtype=torch.int32)
    run(groups_from, 1, out, -31)
    assert torch.equal(out, torch.arange(-32, 32).div(16, rounding_mode="trunc"))
    with false_hint("gives 16 neighbouring lanes one value"):
        run(groups_from, 1, out, 3)
