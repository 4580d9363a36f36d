"""One SiLU kernel with a choice of faults, for the wrappers in this folder."""

import torch
import triton
import triton.language as tl


@triton.jit
def silu_kernel(x, y, n, GAIN: tl.constexpr, FAULT: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    if FAULT == "device_assert":
        tl.device_assert(i < n, "past the end")
    if FAULT == "does_not_compile":
        i = tl.no_such_function(i)
    v = (tl.load(x + i) if FAULT == "unmasked" else tl.load(x + i, mask=i < n)).to(tl.float32)
    if FAULT == "unsupported":
        v += tl.inline_asm_elementwise("vmad.u32.u32.u32 $0, $0, $0, $0;", "=r", [], tl.int32, True, 1)
    if FAULT == "hangs":
        while tl.load(x, volatile=True) != 12345.678:
            v += 1
    rounding: tl.constexpr = "rtz" if FAULT == "truncates" else None
    result = (GAIN * v * tl.sigmoid(v)).to(y.dtype.element_ty, fp_downcast_rounding=rounding)
    tl.store(y + i, result, mask=i < n - (FAULT == "leaves_the_last"))
    if FAULT == "races":
        tl.store(y, tl.program_id(0).to(y.dtype.element_ty))


@triton.jit
def rows_kernel(x, y, width):
    column = tl.program_id(0) * 256 + tl.arange(0, 256)
    at = tl.program_id(1).to(tl.int64) * width + column
    v = tl.load(x + at, mask=column < width).to(tl.float32)
    tl.store(y + at, v * tl.sigmoid(v), mask=column < width)


def silu(x, gain=1.0, fault="", **launch):
    x = x.contiguous()
    y = torch.empty_like(x)
    silu_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), gain, fault, **launch)
    return y


def silu_by_rows(x):
    """Right up to 65,535 rows, which is the most that a grid's second axis holds."""
    x = x.contiguous()
    y = torch.empty_like(x)
    rows_kernel[(triton.cdiv(x.shape[1], 256), x.shape[0])](x, y, x.shape[1])
    return y


def in_torch(x):
    return torch.nn.functional.silu(x.float()).to(x.dtype)
