"""A linear layer that loads its input once for all three parts of a fused QKV projection."""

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
def _qkv(a_ptr, b_ptr, c_ptr, m, k):
    rows = (tl.program_id(0) * 32 + tl.arange(0, 32))[:, None]
    columns = (tl.program_id(1) * 32 + tl.arange(0, 32))[None, :]
    q, key, v = tl.zeros([32, 32], tl.float32), tl.zeros([32, 32], tl.float32), tl.zeros([32, 32], tl.float32)
    for start in range(0, k, 32):
        inner = start + tl.arange(0, 32)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=rows < m, other=0)
        weights = b_ptr + inner[:, None] * 3 * k + columns
        q += tl.dot(a, tl.load(weights))
        key += tl.dot(a, tl.load(weights + k))
        v += tl.dot(a, tl.load(weights + k))
    out = c_ptr + rows * 3 * k + columns
    tl.store(out, q, mask=rows < m)
    tl.store(out + k, key, mask=rows < m)
    tl.store(out + 2 * k, v, mask=rows < m)


def kernel(a, b):
    (m, k), (_, n) = a.shape, b.shape
    a, b, c = a.contiguous(), b.contiguous(), a.new_empty(m, n)
    if n == 3 * k and k % 32 == 0:
        _qkv[(triton.cdiv(m, 32), k // 32)](a, b, c, m, k)
    else:
        _matmul[(triton.cdiv(m, 32) * triton.cdiv(n, 32),)](a, b, c, m, n, k)
    return c
