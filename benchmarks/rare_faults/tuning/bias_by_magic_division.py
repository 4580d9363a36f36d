"""Adding a bias over a flat grid, with the row found by a multiply and a shift instead of a division."""

import torch
import triton
import triton.language as tl

SHIFT = 36  # leaves room in 63 bits for an index of 27


@triton.jit(do_not_specialize=["magic"])
def _add_bias(x_ptr, bias_ptr, y_ptr, count, width, magic, SHIFT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = (at * magic) >> SHIFT
    x = tl.load(x_ptr + at, mask=at < count).to(tl.float32)
    bias = tl.load(bias_ptr + at - row * width, mask=at < count).to(tl.float32)
    tl.store(y_ptr + at, x + bias, mask=at < count)


def kernel(x, bias):
    x, width = x.contiguous(), len(bias)
    y, magic = torch.empty_like(x), triton.cdiv(1 << SHIFT, width)
    _add_bias[(triton.cdiv(x.numel(), 1024),)](x, bias.contiguous(), y, x.numel(), width, magic, SHIFT, 1024)
    return y
