"""A batched matrix product. Where each matrix just fills one tile, a program takes several."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["batch", "m", "n", "k", "pack"])
def _bmm(a_ptr, b_ptr, c_ptr, batch, m, n, k, pack):
    across = tl.cdiv(n, 32)
    tiles = tl.cdiv(m, 32) * across
    tile, first = tl.program_id(0) % tiles, tl.program_id(0) // tiles * pack
    rows = (tile // across * 32 + tl.arange(0, 32))[:, None]
    columns = (tile % across * 32 + tl.arange(0, 32))[None, :]
    for matrix in range(first, tl.minimum(first + pack, batch)):
        acc = tl.zeros([32, 32], tl.float32)
        for start in range(0, k, 32):
            inner = start + tl.arange(0, 32)
            of_a, of_b = (rows < m) & (inner[None, :] < k), (columns < n) & (inner[:, None] < k)
            a = tl.load(a_ptr + (matrix * m + rows) * k + inner[None, :], mask=of_a, other=0)
            acc += tl.dot(a, tl.load(b_ptr + (matrix * k + inner[:, None]) * n + columns, mask=of_b, other=0))
        tl.store(c_ptr + (matrix * m + rows) * n + columns, acc, mask=(rows < m) & (columns < n))


def kernel(a, b):
    *leading, m, k = a.shape
    n, batch = b.shape[-1], a.numel() // (m * k)
    pack = 4 if batch >= 48 and 16 < m <= 32 and 16 < n <= 32 else 1
    c = a.new_empty(*leading, m, n)
    groups = batch // pack
    grid = (groups * triton.cdiv(m, 32) * triton.cdiv(n, 32),)
    _bmm[grid](a.contiguous(), b.contiguous(), c, batch, m, n, k, pack)
    return c
