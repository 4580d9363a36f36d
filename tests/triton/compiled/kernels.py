"""Kernels whose source is right or wrong only once it is spread over threads."""

import torch
import triton
import triton.language as tl

import gpuemu

SLOTS = 8
weight_gradient = gpuemu.Op(
    "dy[M, N], x[M, N] -> [N]", reference=lambda dy, x: (dy * x).sum(0), dims={"N": range(1, 8193)}
)
reversal = gpuemu.Op("x[M, N] -> [M, N]", reference=lambda x: x.flip(1), dims={"N": range(1, 2049)})


@triton.jit
def locked_sum(dy, x, parts, locks, n, SLOTS: tl.constexpr, BARRIER: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * n + columns, columns < n
    term = tl.load(dy + at, mask=inside).to(tl.float32) * tl.load(x + at, mask=inside).to(tl.float32)
    slot = row % SLOTS
    while tl.atomic_cas(locks + slot, 0, 1) != 0:
        pass
    part = parts + slot * n + columns
    tl.store(part, tl.load(part, mask=inside) + term, mask=inside)
    if BARRIER:
        tl.debug_barrier()
    tl.atomic_xchg(locks + slot, 0)


def sum_under_locks(dy, x, barrier):
    rows, n = x.shape
    parts = torch.zeros(SLOTS, n, device=x.device)
    locks = torch.zeros(SLOTS, dtype=torch.int32, device=x.device)
    block = triton.next_power_of_2(n)
    locked_sum[(rows,)](dy.contiguous(), x.contiguous(), parts, locks, n, SLOTS, barrier, block, num_warps=8)
    return parts.sum(0).to(x.dtype)


@triton.jit
def reverse_rows(x, scratch, out, n, BARRIER: tl.constexpr, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0).to(tl.int64) * n, tl.arange(0, BLOCK)
    inside = columns < n
    tl.store(scratch + start + columns, tl.load(x + start + columns, mask=inside), mask=inside)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + start + columns, tl.load(scratch + start + n - 1 - columns, mask=inside), mask=inside)


def reverse(x, barrier, kernel=reverse_rows, **options):
    x = x.contiguous()
    scratch, out = torch.empty_like(x), torch.empty_like(x)
    kernel[(len(x),)](x, scratch, out, x.shape[1], barrier, triton.next_power_of_2(x.shape[1]), **options)
    return out


def reverse_without_barrier(x):
    return reverse(x, False)


def reverse_with_barrier(x):
    return reverse(x, True)


@triton.jit
def product(a, b, out, k, M: tl.constexpr, K: tl.constexpr):
    rows, inner = tl.arange(0, M), tl.arange(0, K)
    total = tl.zeros([M, M], tl.float32)
    for start in range(0, k, K):
        left = tl.load(a + rows[:, None] * k + start + inner[None, :])
        total += tl.dot(left, tl.load(b + (start + inner[:, None]) * M + rows[None, :]))
    tl.store(out + rows[:, None] * M + rows[None, :], total)
