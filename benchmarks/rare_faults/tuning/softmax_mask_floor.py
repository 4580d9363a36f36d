"""Softmax for attention scores, to which BERT-style models add −10,000 as a mask."""

import torch
import triton
import triton.language as tl

MASKED = tl.constexpr(-10000.0)


@triton.jit
def _scores(x_ptr, columns, width):
    x = tl.load(x_ptr + columns, mask=columns < width, other=-float("inf")).to(tl.float32)
    return tl.where(x <= MASKED, -float("inf"), x)


@triton.jit
def _softmax(x_ptr, y_ptr, width, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * width
    y_ptr += tl.program_id(0).to(tl.int64) * width
    lanes = tl.arange(0, BLOCK)
    tops, sums = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        tops = tl.maximum(tops, _scores(x_ptr, start + lanes, width))
    top = tl.max(tops)
    for start in range(0, width, BLOCK):
        sums += tl.exp(_scores(x_ptr, start + lanes, width) - top)
    total = tl.sum(sums)
    for start in range(0, width, BLOCK):
        y = tl.exp(_scores(x_ptr, start + lanes, width) - top) / total
        tl.store(y_ptr + start + lanes, y, mask=start + lanes < width)


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    _softmax[(x.numel() // x.shape[-1],)](x, y, x.shape[-1], 128)
    return y
