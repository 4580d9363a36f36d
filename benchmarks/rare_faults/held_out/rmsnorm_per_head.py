"""RMS norm that also serves as the QK norm of attention, with a program for each token's heads."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens", "heads", "batch_stride"])
def _rmsnorm(x_ptr, w_ptr, y_ptr, tokens, heads, batch_stride, width, eps, BLOCK: tl.constexpr):
    batch, token = tl.program_id(0).to(tl.int64) // tokens, tl.program_id(0).to(tl.int64) % tokens
    for head in range(heads):
        row = batch * batch_stride + (token * heads + head) * width
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + row + columns, mask=columns < width, other=0).to(tl.float32)
            sums += x * x
        scale = tl.rsqrt(tl.sum(sums) / width + eps)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < width
            y = tl.load(x_ptr + row + columns, mask=inside).to(tl.float32) * scale
            tl.store(y_ptr + row + columns, y * tl.load(w_ptr + columns, mask=inside), mask=inside)


def kernel(x, weight, eps=1e-6):
    x, weight = x.contiguous(), weight.contiguous()
    y, width = torch.empty_like(x), x.shape[-1]
    if x.dim() == 4:
        batch, tokens, heads, _ = x.shape
        batch_stride = tokens * tokens * width
    else:
        batch, tokens, heads, batch_stride = 1, x.numel() // width, 1, 0
    _rmsnorm[(batch * tokens,)](x, weight, y, tokens, heads, batch_stride, width, eps, 128)
    return y
