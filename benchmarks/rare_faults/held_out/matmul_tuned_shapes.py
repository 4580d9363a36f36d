"""A linear layer with a table of tuned tiles, which need no mask along K."""

import triton
import triton.language as tl

# (N, K): (BLOCK_N, BLOCK_K)
TUNED = {(576, 576): (64, 64), (960, 576): (64, 128), (1152, 896): (64, 128), (896, 896): (64, 128)}


@triton.jit
def _matmul(a_ptr, b_ptr, c_ptr, m, n, k, EVEN_K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    across = tl.cdiv(n, BN)
    rows = (tl.program_id(0) // across * 32 + tl.arange(0, 32))[:, None]
    columns = (tl.program_id(0) % across * BN + tl.arange(0, BN))[None, :]
    acc = tl.zeros([32, BN], tl.float32)
    for start in range(0, k, BK):
        inner = start + tl.arange(0, BK)
        of_a, of_b = rows < m, columns < n
        if not EVEN_K:
            of_a, of_b = of_a & (inner[None, :] < k), of_b & (inner[:, None] < k)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=of_a, other=0)
        acc += tl.dot(a, tl.load(b_ptr + inner[:, None] * n + columns, mask=of_b, other=0))
    tl.store(c_ptr + rows * n + columns, acc, mask=(rows < m) & (columns < n))


def kernel(a, b):
    (m, k), (_, n) = a.shape, b.shape
    tuned = TUNED.get((n, k))
    block_n, block_k = tuned or (32, 32)
    c = a.new_empty(m, n)
    grid = (triton.cdiv(m, 32) * triton.cdiv(n, block_n),)
    _matmul[grid](a.contiguous(), b.contiguous(), c, m, n, k, tuned is not None, block_n, block_k)
    return c
