"""A logsumexp that shares a row among programs, as flash decoding does, and merges their results."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width", "length"])
def _partial(x_ptr, out_ptr, width, length, BLOCK: tl.constexpr):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * length
    end = tl.minimum(first + length, width)
    # The first element starts the running maximum.
    x = tl.load(x_ptr + row * width + first)
    top, total = x.to(tl.float32), 1.0
    for start in range(first + 1, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.load(x_ptr + row * width + columns, mask=columns < end, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(block))
        base = tl.where(new_top == -float("inf"), 0, new_top)
        total = total * tl.exp(top - base) + tl.sum(tl.exp(block - base))
        top = new_top
    tl.store(out_ptr + row * tl.num_programs(1) + tl.program_id(1), top + tl.log(total))


def kernel(x):
    x, width = x.contiguous(), x.shape[-1]
    splits = max(1, min(64, width // 48))
    partial = torch.empty(*x.shape[:-1], splits, dtype=torch.float32, device=x.device)
    _partial[(x.numel() // width, splits)](x, partial, width, triton.cdiv(width, splits), 64)
    return partial.logsumexp(-1).to(x.dtype)
