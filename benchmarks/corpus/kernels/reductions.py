"""Sums, scans and searches along rows in Triton."""

import torch
import triton
import triton.language as tl

from benchmarks.corpus.kernels.ranks import any_rank

BLOCK = 256


@triton.jit(do_not_specialize=["width", "row_stride", "stride"])
def sum_kernel(x_ptr, y_ptr, width, row_stride, stride, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) if VARIANT == "int32_offset" else tl.program_id(0).to(tl.int64)
    parts = tl.zeros([BLOCK], x_ptr.dtype.element_ty if VARIANT == "half_accumulator" else tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        offsets = row * row_stride + (at if VARIANT == "unit_stride" else at * stride)
        x = tl.load(x_ptr + offsets, mask=at < width, other=0.0).to(parts.dtype)
        parts = x if VARIANT == "overwrite" else parts + x
    tl.store(y_ptr + row, tl.sum(parts.to(tl.float32), 0))


@triton.jit(do_not_specialize=["width"])
def split_sum_kernel(x_ptr, y_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x_ptr + row * width + at, mask=at < width, other=0.0).to(tl.float32), 0)
    if VARIANT == "race":
        tl.store(y_ptr + row, tl.load(y_ptr + row) + part)
    else:
        tl.atomic_add(y_ptr + row, part)


@triton.jit(do_not_specialize=["height", "width"])
def serial_sum_kernel(x_ptr, y_ptr, height, width, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    totals = tl.zeros([ROWS], tl.float32)
    for column in range(width):
        totals += tl.load(x_ptr + rows * width + column, mask=rows < height, other=0.0).to(tl.float32)
    tl.store(y_ptr + rows, totals, mask=rows < height)


@triton.jit(do_not_specialize=["width"])
def cumsum_kernel(x_ptr, y_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    carry = tl.zeros([1], x_ptr.dtype.element_ty if VARIANT == "half_carry" else tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + at, mask=at < width, other=0.0).to(tl.float32)
        tl.store(y_ptr + row + at, carry + tl.cumsum(x, 0), mask=at < width)
        carry = ((0 * carry if VARIANT == "overwrite" else carry) + tl.sum(x, 0)).to(carry.dtype)


@triton.jit(do_not_specialize=["width"])
def argmax_kernel(x_ptr, y_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    best, where = -float("inf"), 0
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + tl.program_id(0) * width + at, mask=at < width, other=-float("inf"))
        top, index = tl.max(x.to(tl.float32), 0, return_indices=True)
        better = top >= best if VARIANT == "last_tie" else top > best
        best, where = tl.where(better, top, best), tl.where(better, start + index, where)
    tl.store(y_ptr + tl.program_id(0), where)


@any_rank
def row_sum(x, *, variant):
    y = x.new_empty(x.shape[0])
    sum_kernel[(x.shape[0],)](x, y, x.shape[1], *x.stride(), variant, BLOCK)
    return y


@any_rank
def split_sum(x, *, variant):
    allocate = x.new_empty if variant == "not_zeroed" else x.new_zeros
    y = allocate(x.shape[0], dtype=torch.float32)
    grid = (x.shape[0], triton.cdiv(x.shape[1], BLOCK))
    split_sum_kernel[grid](x.contiguous(), y, x.shape[1], variant, BLOCK)
    return y.to(x.dtype)


@any_rank
def serial_sum(x, *, variant):
    y = x.new_empty(x.shape[0])
    serial_sum_kernel[(triton.cdiv(x.shape[0], 8),)](x.contiguous(), y, *x.shape, 8)
    return y


@any_rank
def cumsum(x, *, variant):
    x = x.contiguous()
    y = torch.empty_like(x)
    cumsum_kernel[(x.shape[0],)](x, y, x.shape[1], variant, BLOCK)
    return y


def argmax(x, *, variant):
    y = x.new_empty(x.shape[0], dtype=torch.int64)
    argmax_kernel[(x.shape[0],)](x.contiguous(), y, x.shape[1], variant, BLOCK)
    return y
