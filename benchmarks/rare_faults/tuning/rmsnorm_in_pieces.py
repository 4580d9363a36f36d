"""RMS norm that reads some models' rows as a few whole powers of two."""

import torch
import triton
import triton.language as tl


@triton.jit
def _squares(x_ptr, COUNT: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, COUNT)).to(tl.float32)
    return tl.sum(x * x)


@triton.jit
def _rmsnorm(x_ptr, w_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * width
    y_ptr += tl.program_id(0).to(tl.int64) * width
    if width == 3584:
        total = _squares(x_ptr, 2048) + _squares(x_ptr + 2048, 1024) + _squares(x_ptr + 3072, 512)
    elif width == 5376:
        total = _squares(x_ptr, 4096) + _squares(x_ptr + 4096, 1024) + _squares(x_ptr + 5120, 128)
    else:
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + columns, mask=columns < width, other=0).to(tl.float32)
            sums += x * x
        total = tl.sum(sums)
    scale = tl.rsqrt(total / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        y = tl.load(x_ptr + columns, mask=inside).to(tl.float32) * scale
        tl.store(y_ptr + columns, y * tl.load(w_ptr + columns, mask=inside), mask=inside)


def kernel(x, weight, eps=1e-6):
    x, weight = x.contiguous(), weight.contiguous()
    y = torch.empty_like(x)
    _rmsnorm[(x.numel() // x.shape[-1],)](x, weight, y, x.shape[-1], eps, 256)
    return y
