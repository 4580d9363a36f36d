"""A matrix product that splits a long K until the tiles fill the GPU."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m", "n", "k"])
def _partial_products(a_ptr, b_ptr, c_ptr, m, n, k):
    across, split = tl.cdiv(n, 32), tl.program_id(1)
    rows = (tl.program_id(0) // across * 32 + tl.arange(0, 32))[:, None]
    columns = (tl.program_id(0) % across * 32 + tl.arange(0, 32))[None, :]
    acc = tl.zeros([32, 32], tl.float32)
    for start in range(split * 32, k, tl.num_programs(1) * 32):
        inner = start + tl.arange(0, 32)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0)
        b = tl.load(b_ptr + inner[:, None] * n + columns, mask=(columns < n) & (inner[:, None] < k), other=0)
        acc += tl.dot(a, b)
    tl.store(c_ptr + (split * m + rows) * n + columns, acc, mask=(rows < m) & (columns < n))


def kernel(a, b):
    (m, k), (_, n) = a.shape, b.shape
    tiles = triton.cdiv(m, 32) * triton.cdiv(n, 32)
    processors = torch.cuda.get_device_properties(a.device).multi_processor_count
    splits = max(1, min(8, processors // tiles)) if k >= 1024 else 1
    partial = a.new_empty(splits, m, n, dtype=torch.float32)
    _partial_products[(tiles, splits)](a.contiguous(), b.contiguous(), partial, m, n, k)
    while len(partial) > 1:
        half = len(partial) // 2
        partial = partial[:half] + partial[half : 2 * half]
    return partial[0].to(a.dtype)
