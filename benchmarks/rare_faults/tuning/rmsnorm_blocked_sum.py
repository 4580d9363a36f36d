"""RMS norm that sums squares in groups of blocks, to keep long rows accurate."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rmsnorm(x_ptr, w_ptr, y_ptr, width, eps, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * width
    y_ptr += tl.program_id(0).to(tl.int64) * width
    blocks = tl.cdiv(width, BLOCK)
    total, partial = 0.0, tl.zeros([BLOCK], tl.float32)
    for block in range(blocks):
        if block % GROUP == 0:
            total += tl.sum(partial)
            partial = tl.zeros([BLOCK], tl.float32)
        columns = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, mask=columns < width, other=0).to(tl.float32)
        partial += x * x
    if blocks % GROUP != 0:
        total += tl.sum(partial)
    scale = tl.rsqrt(total / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        y = tl.load(x_ptr + columns, mask=inside).to(tl.float32) * scale
        tl.store(y_ptr + columns, y * tl.load(w_ptr + columns, mask=inside), mask=inside)


def kernel(x, weight, eps=1e-6):
    x, weight = x.contiguous(), weight.contiguous()
    y = torch.empty_like(x)
    _rmsnorm[(x.numel() // x.shape[-1],)](x, weight, y, x.shape[-1], eps, 24, 256)
    return y
