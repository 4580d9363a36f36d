"""A matrix product whose loop is peeled into a prologue, a steady state and an epilogue."""

import triton
import triton.language as tl


@triton.jit
def _over(first, last, acc, a_ptr, b_ptr, rows, columns, m, n, k):
    for tile in range(first, last):
        inner = tile * 32 + tl.arange(0, 32)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0)
        b = tl.load(b_ptr + inner[:, None] * n + columns, mask=(columns < n) & (inner[:, None] < k), other=0)
        acc += tl.dot(a, b)
    return acc


@triton.jit(do_not_specialize=["m", "n", "k"])
def _matmul(a_ptr, b_ptr, c_ptr, m, n, k, STAGES: tl.constexpr):
    across, tiles = tl.cdiv(n, 32), tl.cdiv(k, 32)
    rows = (tl.program_id(0) // across * 32 + tl.arange(0, 32))[:, None]
    columns = (tl.program_id(0) % across * 32 + tl.arange(0, 32))[None, :]
    acc = tl.zeros([32, 32], tl.float32)
    if tiles < 2 * STAGES - 1:
        acc = _over(0, tiles, acc, a_ptr, b_ptr, rows, columns, m, n, k)
    else:
        acc = _over(0, STAGES, acc, a_ptr, b_ptr, rows, columns, m, n, k)
        acc = _over(STAGES, tiles - STAGES, acc, a_ptr, b_ptr, rows, columns, m, n, k)
        acc = _over(tiles - STAGES, tiles, acc, a_ptr, b_ptr, rows, columns, m, n, k)
    tl.store(c_ptr + rows * n + columns, acc, mask=(rows < m) & (columns < n))


def kernel(a, b):
    (m, k), (_, n) = a.shape, b.shape
    c = a.new_empty(m, n)
    _matmul[(triton.cdiv(m, 32) * triton.cdiv(n, 32),)](a.contiguous(), b.contiguous(), c, m, n, k, 6)
    return c
