"""Small kernels, and a way to open the sessions that the core opens."""

import contextlib

import torch
import triton
import triton.language as tl

from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import find_session


def session(**settings):
    return find_session(SessionRequest(**settings))


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n, other=0).to(tl.float32)
    tl.store(out + at, values * factor, mask=at < n)


def scale(x, factor=2.0, *, skip=0, dtype=None):
    """`x * factor`, leaving the last `skip` elements unwritten."""
    assert x.is_cuda
    x = x.contiguous()
    out = torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device)
    scale_kernel[(triton.cdiv(x.numel(), 16),)](x, out, x.numel() - skip, factor, BLOCK=16)
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scale(x)

    @staticmethod
    def backward(ctx, gradient):
        return scale(gradient)


@triton.jit
def unsupported_kernel(out):
    tl.store(out, tl.inline_asm_elementwise("frobnicate.b32 $0;", "=r", [], tl.int32, True, 1))


def overrun(x):
    x = x.clone()
    scale_kernel[(1,)](x[-1:], x[-1:], 9, 2.0, BLOCK=16)


def unsupported(x):
    unsupported_kernel[(1,)](torch.empty_like(x))


def swallow(function, *arguments):
    with contextlib.suppress(BaseException):
        function(*arguments)
