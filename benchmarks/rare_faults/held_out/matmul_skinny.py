"""A linear layer with a path for decoding, where a few rows cannot fill a tensor core."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m", "n", "k"])
def _matmul(a_ptr, b_ptr, c_ptr, m, n, k):
    across = tl.cdiv(n, 32)
    rows = (tl.program_id(0) // across * 32 + tl.arange(0, 32))[:, None]
    columns = (tl.program_id(0) % across * 32 + tl.arange(0, 32))[None, :]
    acc = tl.zeros([32, 32], tl.float32)
    for start in range(0, k, 32):
        inner = start + tl.arange(0, 32)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0)
        b = tl.load(b_ptr + inner[:, None] * n + columns, mask=(columns < n) & (inner[:, None] < k), other=0)
        acc += tl.dot(a, b)
    tl.store(c_ptr + rows * n + columns, acc, mask=(rows < m) & (columns < n))


@triton.jit
def _matvec(a_ptr, b_ptr, c_ptr, n, k):
    row = tl.program_id(1)
    for part in range(3):
        columns = tl.program_id(0) * 96 + part * 32 + tl.arange(0, 32)
        sums = tl.zeros([64, 32], tl.float32)
        for start in range(0, k, 64):
            inner = (start + tl.arange(0, 64))[:, None]
            a = tl.load(a_ptr + row * k + inner, mask=inner < k, other=0).to(tl.float32)
            sums += a * tl.load(b_ptr + inner * n + columns[None, :], mask=inner < k, other=0).to(tl.float32)
        tl.store(c_ptr + columns, tl.sum(sums, 0))


def kernel(a, b):
    (m, k), (_, n) = a.shape, b.shape
    a, b, c = a.contiguous(), b.contiguous(), a.new_empty(m, n)
    if m <= 4 and k >= 256 and n % 96 == 0:
        _matvec[(n // 96, m)](a, b, c, n, k)
    else:
        _matmul[(triton.cdiv(m, 32) * triton.cdiv(n, 32),)](a, b, c, m, n, k)
    return c
