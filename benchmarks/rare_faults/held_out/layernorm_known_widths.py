"""Layer norm that drops its masks at the widths of the GPT-2 family."""

import torch
import triton
import triton.language as tl

UNMASKED_WIDTHS = frozenset({768, 1024, 1280, 1600, 2048, 4096})


@triton.jit
def _block(ptr, columns, width, MASKED: tl.constexpr):
    if MASKED:
        return tl.load(ptr + columns, mask=columns < width, other=0).to(tl.float32)
    else:
        return tl.load(ptr + columns).to(tl.float32)


@triton.jit
def _layernorm(x_ptr, w_ptr, b_ptr, y_ptr, width, eps, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * width
    y_ptr += tl.program_id(0).to(tl.int64) * width
    lanes = tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        sums += _block(x_ptr, start + lanes, width, MASKED)
    mean = tl.sum(sums) / width
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        centred = tl.where(start + lanes < width, _block(x_ptr, start + lanes, width, MASKED) - mean, 0)
        sums += centred * centred
    scale = tl.rsqrt(tl.sum(sums) / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + lanes
        y = (_block(x_ptr, columns, width, MASKED) - mean) * scale * _block(w_ptr, columns, width, MASKED)
        tl.store(y_ptr + columns, y + _block(b_ptr, columns, width, MASKED), mask=columns < width)


def kernel(x, weight, bias, eps=1e-5):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    width = x.shape[-1]
    y = torch.empty_like(x)
    _layernorm[(x.numel() // width,)](x, weight, bias, y, width, eps, width not in UNMASKED_WIDTHS, 256)
    return y
