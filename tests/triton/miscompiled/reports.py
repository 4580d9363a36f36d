"""Public reports of Triton compiling a kernel to something else, each written again as small as it will go.

A launch returns its result and what the source means. With `twin`, a small change avoids the compiler's fault.
Values are small integers, so that no sum is rounded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from packaging.version import Version


@dataclass(frozen=True)
class Report:
    number: int  # of the issue or pull request in triton-lang/triton
    kind: str  # of the finding
    mended_in: str | None  # None if it is live from 3.6 to 3.9
    launch: Callable

    @property
    def is_live(self):
        return self.mended_in is None or Version(triton.__version__) < Version(self.mended_in)

    def __str__(self):
        return f"{self.number}-{self.launch.__name__}"


REPORTS = []


def report(number, kind="mismatch", mended_in=None):
    def add(launch):
        REPORTS.append(Report(number, kind, mended_in, launch))
        return launch

    return add


def integers(*shape, below=4):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(below)).float()


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


# Axis analysis


@triton.jit
def bucket_kernel(out, start):
    at = tl.arange(0, 512)
    tl.store(out + at, (start + at) // 32)


@report(7749)
def quotient_of_a_negative_range(twin):
    """Neighbours are taken to share a quotient, which truncation makes false below zero."""
    start, out = 64 if twin else -64, zeros(512, dtype=torch.int32)
    bucket_kernel[(1,)](out, start)
    return out, (start + torch.arange(512)).div(32, rounding_mode="trunc")


@triton.jit
def ring_kernel(x, out, start):
    at = tl.arange(0, 512)
    tl.store(out + at, tl.load(x + 16 + (start + at) % 16))


@report(7749)
def remainder_of_a_negative_range(twin):
    """The remainders 0, -15, -14, -13 are taken to be consecutive, and get one vector load."""
    start, x, out = 64 if twin else -64, torch.arange(32.0), zeros(512)
    ring_kernel[(1,)](x.cuda(), out, start)
    return out, x[16 + (start + torch.arange(512)).fmod(16)]


@triton.jit
def window_kernel(x, out, GROWTH: tl.constexpr):
    row, column = tl.arange(0, 32), tl.arange(0, 16)
    first = row % (4 << row // 16) if GROWTH else row % 4
    tl.store(out + row[:, None] * 16 + column, tl.load(x + (first[:, None] + column)))


@report(11544, "crash", mended_in="3.9")
def remainder_taken_as_aligned(twin):
    """Every remainder is given the alignment of the first, so a vector load is misaligned."""
    x, out, row = torch.arange(32.0), zeros(32, 16), torch.arange(32)
    window_kernel[(1,)](x.cuda(), out, GROWTH=not twin)
    first = row % 4 if twin else row % (4 << row // 16)
    return out, x[first[:, None] + torch.arange(16)]


# Reductions in a loop, which the compiler finishes after it


@triton.jit
def row_sums(x, step):
    return tl.sum(tl.load(x + (step * 16 + tl.arange(0, 16)[:, None]) * 256 + tl.arange(0, 256)), 1)


@triton.jit
def fold_kernel(x, out, steps, LARGEST: tl.constexpr):
    kept = tl.zeros((16,), tl.float32)
    for step in range(steps):
        kept = tl.maximum(kept, row_sums(x, step)) if LARGEST else kept + row_sums(x, step)
    tl.store(out + tl.arange(0, 16), kept)


@report(11232)
def largest_of_sums(twin):
    """The loop's operation and the reduction's change places, though they are not the same."""
    x, out = integers(2, 16, 256), zeros(16)
    fold_kernel[(1,)](x.cuda(), out, 2, LARGEST=not twin)
    return out, x.sum((0, 2)) if twin else x.sum(2).amax(0)


@triton.jit
def running_kernel(x, out, steps, STORES_FIRST: tl.constexpr):
    row, total = tl.arange(0, 16), tl.zeros((16,), tl.float32)
    for step in range(steps):
        if STORES_FIRST:
            tl.store(out + step * 16 + row, total)
        total += row_sums(x, step)
        if not STORES_FIRST:
            tl.store(out + (step + 1) * 16 + row, total, step + 1 < steps)
    tl.store(out + steps * 16 + row, total)


@report(11836, mended_in="3.9")
def running_total_read_in_its_loop(twin):
    """The loop sees only the total's first value."""
    x, out = integers(2, 16, 256), zeros(3, 16)
    running_kernel[(1,)](x.cuda(), out, 2, STORES_FIRST=not twin)
    return out[1:], x.sum(2).cumsum(0)


# Flattened loops


@triton.jit
def count_kernel(out, start, end, FLATTEN: tl.constexpr):
    count = 0
    for _ in tl.range(3, flatten=FLATTEN):
        for _ in range(start, end):
            count += 1
    tl.store(out, count)


@report(11656, mended_in="3.9")
def inner_loop_that_ends_before_it_starts(twin):
    """Its body runs once."""
    out = zeros(1, dtype=torch.int32)
    count_kernel[(1,)](out, 7, 2, FLATTEN=not twin)
    return out, torch.zeros(1)


@triton.jit
def assuming_kernel(out, rows, columns, FLATTEN: tl.constexpr):
    count = 0
    if rows == 0:
        tl.assume(columns > 0)
        count = 100 // columns
    else:
        for _ in tl.range(rows, flatten=FLATTEN):
            for _ in range(columns):
                count += 1
    tl.store(out, count)


@report(11519, mended_in="3.9")
def assumption_from_another_branch(twin):
    """It is used to drop the test for an empty inner loop."""
    out = zeros(1, dtype=torch.int32)
    assuming_kernel[(1,)](out, 3, 0, FLATTEN=not twin)
    return out, torch.zeros(1)


@triton.jit
def length_kernel(out, length, rows, FLATTEN: tl.constexpr):
    total = 0
    for _ in tl.range(rows, flatten=FLATTEN):
        for column in range(tl.load(length)):
            total += column
    tl.store(out, total)


@report(11601, "out_of_bounds")
def load_hoisted_from_a_loop_that_never_runs(twin):
    """It reads an empty tensor."""
    out = zeros(1, dtype=torch.int32)
    length_kernel[(1,)](out, zeros(0, dtype=torch.int32), 0, FLATTEN=not twin)
    return out, torch.zeros(1)


# The pipeliner


@triton.jit
def echo_kernel(scratch, out, steps, STAGES: tl.constexpr):
    for step in tl.range(steps, num_stages=STAGES):
        at = step * 128 + tl.arange(0, 128)
        tl.store(scratch + at, at)
        tl.store(out + at, tl.load(scratch + at))


@report(8259)
def load_moved_before_its_store(twin):
    out = zeros(512)
    echo_kernel[(1,)](zeros(512), out, 4, STAGES=1 if twin else 2)
    return out, torch.arange(512)


@triton.jit
def moments_kernel(x, y, out, steps):
    column = tl.arange(0, 128)
    sums, products = tl.zeros((128,), tl.float32), tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        tile = (step * 64 + tl.arange(0, 64))[:, None] * 128 + column
        left, right = tl.load(x + tile), tl.load(y + tile)
        sums += tl.sum(left.to(tl.float32), 0)
        products += tl.dot(left.T, right)
    tl.store(out + column, sums)
    tl.store(out + (1 + column[:, None]) * 128 + column, products)


@report(6691, "race")
def operand_that_is_also_summed(twin):
    """The next tile is copied over one that a wgmma is still reading."""
    x, y, out = integers(80 * 64, 128), integers(80 * 64, 128, below=3), zeros(129, 128)
    moments_kernel[(1,)](x.half().cuda(), y.half().cuda(), out, 80, num_stages=1 if twin else 2)
    return out, torch.cat([x.sum(0, keepdim=True), x.T @ y])


# Products


@triton.jit
def nibble_kernel(packed, x, out, K: tl.constexpr):
    at, k = tl.arange(0, 64), tl.arange(0, K)
    pairs = tl.load(packed + tl.arange(0, 32)[:, None] + k * 32)
    weights = tl.join(pairs & 15, pairs >> 4).permute(0, 2, 1).reshape(64, K).to(tl.bfloat16)
    tl.store(out + at[:, None] * 64 + at, tl.dot(weights, tl.load(x + k[:, None] * 64 + at)))


@report(10645, mended_in="3.8")
def weights_unpacked_along_the_rows(twin):
    """The operand is laid out as if it had been unpacked along K, and a short K then repeats elements."""
    k = 64 if twin else 16
    packed, x, out = integers(k, 32, below=128).char(), integers(k, 64), zeros(64, 64)
    nibble_kernel[(1,)](packed.cuda(), x.bfloat16().cuda(), out, k, num_warps=2)
    return out, torch.stack([packed & 15, packed >> 4], -1).view(k, 64).T.float() @ x


def is_right(launch, twin):
    result, meant = launch(twin)
    return torch.equal(result.cpu().double(), meant.double())
