"""tanh from a series near zero, where the exponential's form cancels, and from that form elsewhere."""

import torch
import triton
import triton.language as tl


@triton.jit
def _tanh(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count, other=0).to(tl.float32)
    size, square = tl.abs(x), x * x
    series = -929569 / 638512875 + square * (6404582 / 10854718875)
    series = 62 / 2835 + square * (-1382 / 155925 + square * (21844 / 6081075 + square * series))
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
    far = 1 - 2 / (tl.exp(2 * size) + 1)
    y = tl.where(size < 0.55, x + x * square * series, x)
    y = tl.where(size > 0.55, tl.where(x < 0, -far, far), y)
    tl.store(y_ptr + at, y, mask=at < count)


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    _tanh[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
    return y
