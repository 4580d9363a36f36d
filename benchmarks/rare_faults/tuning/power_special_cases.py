"""A power with a scalar exponent, and short cuts for the common ones."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _power(x_ptr, y_ptr, count, exponent, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count, other=1).to(tl.float32)
    if exponent == 2.0:
        y = x * x
    elif exponent == 0.5:
        y = tl.sqrt(x)
    elif exponent == -1.0:
        y = 1 / x
    elif exponent == -2.0:
        y = 1 / x * x
    else:
        y = libdevice.pow(x, exponent)
    tl.store(y_ptr + at, y, mask=at < count)


def kernel(x, exponent):
    x = x.contiguous()
    y = torch.empty_like(x)
    _power[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), float(exponent), 1024)
    return y
