"""Softmax and its relatives in Triton: one program a row, which it reads a block at a time."""

import torch
import triton
import triton.language as tl

from benchmarks.corpus.kernels.ranks import any_rank

BLOCK = 256


@triton.jit
def _block(row_ptr, start, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    at = start + tl.arange(0, BLOCK)
    padding = 0.0 if VARIANT == "tail_mask" else -float("inf")
    return tl.load(row_ptr + at, mask=at < width, other=padding).to(tl.float32)


@triton.jit
def _top_and_total(row_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    top, total = -float("inf"), 0.0
    if VARIANT == "online" or VARIANT == "no_rescale" or VARIANT == "masked_start":
        for start in range(0, width, BLOCK):
            x = _block(row_ptr, start, width, VARIANT, BLOCK)
            new_top = tl.maximum(top, tl.max(x, 0))
            # While every logit so far is masked, the difference of two maxima is NaN.
            base = new_top if VARIANT == "masked_start" else tl.where(new_top == -float("inf"), 0.0, new_top)
            if VARIANT != "no_rescale":
                total *= tl.exp(top - base)
            total += tl.sum(tl.exp(x - base), 0)
            top = new_top
    else:
        for start in range(0, width, BLOCK):
            top = tl.maximum(top, tl.max(_block(row_ptr, start, width, VARIANT, BLOCK), 0))
        if VARIANT == "no_max":
            top = 0.0
        end = width - 1 if VARIANT == "short_loop" else width
        for start in range(0, end, BLOCK):
            total += tl.sum(tl.exp(_block(row_ptr, start, width, VARIANT, BLOCK) - top), 0)
    return top, total


@triton.jit(do_not_specialize=["width"])
def softmax_kernel(x_ptr, y_ptr, width, LOG: tl.constexpr, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    top, total = _top_and_total(x_ptr + row, width, VARIANT, BLOCK)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        shifted = _block(x_ptr + row, start, width, VARIANT, BLOCK) - top
        y = shifted - tl.log(total) if LOG else tl.exp(shifted) / total
        tl.store(y_ptr + row + at, y, mask=at < width)


@triton.jit(do_not_specialize=["width"])
def softmax_backward(dy_ptr, y_ptr, dx_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    along = 0.0
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        y = tl.load(y_ptr + row + at, mask=at < width, other=0.0).to(tl.float32)
        part = tl.sum(y * tl.load(dy_ptr + row + at, mask=at < width, other=0.0).to(tl.float32), 0)
        along = part if VARIANT == "last_block_only" else along + part
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        y = tl.load(y_ptr + row + at, mask=at < width).to(tl.float32)
        dy = tl.load(dy_ptr + row + at, mask=at < width).to(tl.float32)
        tl.store(dx_ptr + row + at, y * (dy - along), mask=at < width)


@triton.jit(do_not_specialize=["width"])
def logsumexp_kernel(x_ptr, label_ptr, y_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    """With labels, the cross entropy."""
    row_ptr = x_ptr + tl.program_id(0) * width
    top, total = _top_and_total(row_ptr, width, VARIANT, BLOCK)
    y = top + tl.log(total)
    if label_ptr is not None:
        y -= tl.load(row_ptr + tl.load(label_ptr + tl.program_id(0))).to(tl.float32)
        if VARIANT == "guarded_log":
            y = -tl.log(tl.exp(-y) + 1e-8)
    tl.store(y_ptr + tl.program_id(0), y)


def _normalise(x, log, variant):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax_kernel[(x.shape[0],)](x, y, x.shape[1], log, variant, BLOCK)
    return y


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, variant):
        y = _normalise(x, False, variant)
        ctx.save_for_backward(y)
        ctx.variant = variant
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        dy = dy if ctx.variant == "strided_upstream" else dy.contiguous()
        softmax_backward[(y.shape[0],)](dy, y, dx, y.shape[1], ctx.variant, BLOCK)
        return dx, None


@any_rank
def softmax(x, *, variant):
    return _Softmax.apply(x, variant)


@any_rank
def log_softmax(x, *, variant):
    return _normalise(x, True, variant)


def _reduce(x, labels, variant):
    y = x.new_empty(x.shape[0])
    logsumexp_kernel[(x.shape[0],)](x.contiguous(), labels, y, x.shape[1], variant, BLOCK)
    return y


@any_rank
def logsumexp(x, *, variant):
    return _reduce(x, None, variant)


def cross_entropy(x, labels, *, variant):
    return _reduce(x, labels.contiguous(), variant)
