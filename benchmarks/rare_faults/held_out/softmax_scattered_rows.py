"""Softmax whose neighbouring programs take distant rows, to spread them over the memory's channels."""

import torch
import triton
import triton.language as tl


@triton.jit
def _logits(x_ptr, columns, width):
    return tl.load(x_ptr + columns, mask=columns < width, other=-float("inf")).to(tl.float32)


@triton.jit
def _row(x_ptr, y_ptr, width, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tops, sums = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        tops = tl.maximum(tops, _logits(x_ptr, start + lanes, width))
    top = tl.max(tops)
    for start in range(0, width, BLOCK):
        sums += tl.exp(_logits(x_ptr, start + lanes, width) - top)
    total = tl.sum(sums)
    for start in range(0, width, BLOCK):
        y = tl.exp(_logits(x_ptr, start + lanes, width) - top) / total
        tl.store(y_ptr + start + lanes, y, mask=start + lanes < width)


@triton.jit
def _softmax(x_ptr, y_ptr, width, SCATTER: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * SCATTER % tl.num_programs(0)
    _row(x_ptr + row * width, y_ptr + row * width, width, BLOCK)


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    _softmax[(x.numel() // x.shape[-1],)](x, y, x.shape[-1], 389, 128)
    return y
