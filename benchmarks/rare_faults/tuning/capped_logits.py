"""The soft cap on a language model's final logits."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _cap(x_ptr, y_ptr, count, cap, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count, other=0).to(tl.float32)
    grown = libdevice.expm1(2 * x / cap)
    tl.store(y_ptr + at, cap * (grown / (grown + 2)), mask=at < count)


def kernel(x, cap):
    x = x.contiguous()
    y = torch.empty_like(x)
    _cap[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), float(cap), 1024)
    return y
