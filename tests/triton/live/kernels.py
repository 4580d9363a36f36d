"""Kernels for live checks, and a launch of each that is right on any hardware."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from gpuemu_core.base.rng import Rng


def fresh(kernel):
    """The decorator stays on a kernel, so each test takes a new one."""
    return triton.jit(kernel.fn)


def randn(*shape, dtype=torch.float32):
    """The same bits on every machine, so that results recorded on a GPU can be replayed."""
    return torch.from_numpy(Rng(sum(shape), "live").gaussian(shape)).float().to(dtype).to("cuda")


@triton.jit
def add(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    total = tl.load(x_ptr + at, mask=inside) + tl.load(y_ptr + at, mask=inside)
    tl.store(out_ptr + at, total, mask=inside if MASKED else None)


@triton.jit
def softmax(out_ptr, in_ptr, stride, n, BLOCK: tl.constexpr, PADDING: tl.constexpr = float("-inf")):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(in_ptr + row * stride + at, mask=at < n, other=PADDING).to(tl.float32)
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(out_ptr + row * n + at, powers / tl.sum(powers, 0), mask=at < n)


@triton.jit
def rmsnorm(X, Rstd, Y, W, n, epsilon, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * n + at, mask=at < n, other=0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 0) / n + epsilon)
    tl.store(Rstd + row, rstd)
    tl.store(Y + row * n + at, x * rstd * tl.load(W + at, mask=at < n), mask=at < n)


@triton.jit
def scale_in_place(x_ptr, factor, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + at, tl.load(x_ptr + at, mask=at < n) * factor, mask=at < n)


@triton.jit
def total(x_ptr, out_ptr, n, BLOCK: tl.constexpr, ATOMIC: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x_ptr + at, mask=at < n, other=0), 0)
    if ATOMIC:
        tl.atomic_add(out_ptr, part)
    else:
        tl.store(out_ptr, tl.load(out_ptr) + part)


@triton.jit
def tickets(counter_ptr, out_ptr):
    tl.store(out_ptr + tl.atomic_add(counter_ptr, 1), tl.program_id(0))


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, K, N, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, K, BLOCK):
        a = tl.load(a_ptr + rows * K + k + at[None, :])
        sums = tl.dot(a, tl.load(b_ptr + (k + at[:, None]) * N + columns), sums)
    tl.store(c_ptr + rows * N + columns, sums)


@triton.jit
def attention(q_ptr, k_ptr, v_ptr, out_ptr, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)[:, None] * D + tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + tl.program_id(0) * BLOCK * D + tile)
    peak, weight = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, n, BLOCK):
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + start * D + tile))) * scale
        higher = tl.maximum(peak, tl.max(scores, 1))
        powers, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        sums = tl.dot(powers.to(q.dtype), tl.load(v_ptr + start * D + tile), sums * fade[:, None])
        peak, weight = higher, weight * fade + tl.sum(powers, 1)
    tl.store(out_ptr + tl.program_id(0) * BLOCK * D + tile, sums / weight[:, None])


@triton.jit
def quantise(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at).to(tl.float32)
    if out_ptr.dtype.element_ty.is_int():
        tl.store(out_ptr + at, libdevice.rint(x / (tl.max(tl.abs(x), 0) / 127)))
    else:
        tl.store(out_ptr + at, x / (tl.max(tl.abs(x), 0) / 448))


@triton.jit
def rotary_table(out_ptr, BLOCK: tl.constexpr):
    """No input to probe, and angles in the thousands."""
    at = tl.arange(0, BLOCK)
    angle = tl.program_id(0) * tl.exp(at * (-9.21 / BLOCK))
    tl.store(out_ptr + tl.program_id(0) * BLOCK + at, tl.sin(angle))


@triton.jit
def variance(x_ptr, out_ptr, BLOCK: tl.constexpr):
    """It cancels badly, so the order of its sums shows."""
    x = tl.load(x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    mean = tl.sum(x, 0) / BLOCK
    tl.store(out_ptr + tl.program_id(0), tl.sum(x * x, 0) / BLOCK - mean * mean)


@triton.jit
def running_sum(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.cumsum(tl.load(x_ptr + at), 0))


@triton.jit
def noisy_gelu(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at).to(tl.float32) + tl.randn(7, at)
    tl.store(out_ptr + at, tl.where(tl.rand(8, at) > 0.1, x * tl.sigmoid(1.702 * x), 0))


@triton.jit
def through_table(table_ptr, out_ptr):
    tl.store(out_ptr, tl.load(tl.load(table_ptr).to(tl.pointer_type(tl.float32))))


def _empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device="cuda")


def _attention(k, dtype, n):
    q, keys, values = (randn(n + more, 64, dtype=dtype)[:n].clone() for more in range(3))
    k[(n // 64,)](q, keys, values, torch.empty_like(q), n, 0.125, 64, 64)


def _matmul(k, dtype, n):
    k[(n // 64, 2)](
        randn(n, 4 * n, dtype=dtype), randn(4 * n, 128, dtype=dtype), _empty(n, 128), 4 * n, 128, 64
    )


# Name: the kernel, and its launch given the kernel, a dtype and a number of rows.
CORRECT = {
    "softmax": (
        softmax,
        lambda k, t, n: k[(n,)](_empty(n, 781, dtype=t), randn(n, 781, dtype=t) * 9, 781, 781, 1024),
    ),
    "rmsnorm": (
        rmsnorm,
        lambda k, t, n: k[(n,)](
            randn(n, 999, dtype=t), _empty(n), _empty(n, 999, dtype=t), randn(999, dtype=t), 999, 1e-5, 1024
        ),
    ),
    "atomic sum": (total, lambda k, t, n: k[(n,)](randn(n * 256, dtype=t), randn(1, dtype=t), n * 256, 256)),
    "matmul": (matmul, _matmul),
    "attention": (attention, _attention),
    "int8": (
        quantise,
        lambda k, t, n: k[(n,)](randn(n, 512, dtype=t), _empty(n, 512, dtype=torch.int8), 512),
    ),
    "fp8": (
        quantise,
        lambda k, t, n: k[(n,)](randn(n, 512, dtype=t), _empty(n, 512, dtype=torch.float8_e4m3fn), 512),
    ),
    "rotary table": (rotary_table, lambda k, t, n: k[(4 * n,)](_empty(4 * n, 64, dtype=t), 64)),
    "variance": (variance, lambda k, t, n: k[(n,)](randn(n, 1024) + 30, _empty(n, dtype=t), 1024)),
    "running sum": (
        running_sum,
        lambda k, t, n: k[(n,)](randn(n, 1024, dtype=t), _empty(n, 1024, dtype=t), 1024),
    ),
    "noisy gelu": (
        noisy_gelu,
        lambda k, t, n: k[(n,)](randn(n, 512, dtype=t) * 5, _empty(n, 512, dtype=t), 512),
    ),
}
