"""Activations in Triton."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def map_kernel(x_ptr, y_ptr, count, knob, FN: tl.constexpr, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = FN(tl.load(x_ptr + at, mask=at < count).to(tl.float32), knob, VARIANT)
    if VARIANT == "truncating_cast" and y_ptr.dtype.element_ty != tl.float32:
        y = y.to(y_ptr.dtype.element_ty, fp_downcast_rounding="rtz")
    if VARIANT == "unmasked_store":
        tl.store(y_ptr + at, y)
    else:
        tl.store(y_ptr + at, y, mask=at < count)


def _map(function, x, variant, knob=0.0):
    x = x.contiguous()
    y = torch.empty_like(x)
    blocks = max(x.numel() // BLOCK, 1) if variant == "floor_grid" else triton.cdiv(x.numel(), BLOCK)
    map_kernel[(blocks,)](x, y, x.numel(), knob, function, variant, BLOCK)
    return y


@triton.jit
def _gelu_tanh(x, knob, VARIANT: tl.constexpr):
    inner = 0.7978845608028654 * (x + (0.04715 if VARIANT == "cubic_typo" else 0.044715) * x * x * x)
    if VARIANT == "hardware_tanh":
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    else:
        tanh = libdevice.tanh(inner)
    return 0.5 * x * (1 + tanh)


@triton.jit
def _gelu(x, knob, VARIANT: tl.constexpr):
    if VARIANT == "tanh_for_erf":
        y = _gelu_tanh(x, knob, VARIANT)
    else:
        y = (1.0 if VARIANT == "no_half" else 0.5) * x * (1 + tl.erf(x * 0.7071067811865476))
    return y


@triton.jit
def _silu(x, knob, VARIANT: tl.constexpr):
    if VARIANT == "fast_exp":
        y = libdevice.fast_dividef(x, 1 + tl.exp2(-1.442695 * x))
    else:
        y = x * tl.sigmoid((1.702 if VARIANT == "wrong_factor" else 1.0) * x)
    return y * 1.00001 if VARIANT == "slightly_high" else y


@triton.jit
def _relu(x, knob, VARIANT: tl.constexpr):
    return tl.maximum(x, 0.0)


@triton.jit
def _leaky_relu(x, slope, VARIANT: tl.constexpr):
    return tl.where(x > 0, x, (0.1 if VARIANT == "wrong_slope" else slope) * x)


@triton.jit
def _elu(x, alpha, VARIANT: tl.constexpr):
    below = alpha * tl.exp(x) - 1 if VARIANT == "misplaced_alpha" else alpha * (tl.exp(x) - 1)
    return tl.where(x > 0, x, below)


@triton.jit
def _sigmoid(x, knob, VARIANT: tl.constexpr):
    return tl.exp(x) / (1 + tl.exp(x)) if VARIANT == "overflow" else 1 / (1 + tl.exp(-x))


@triton.jit
def _tanh(x, knob, VARIANT: tl.constexpr):
    if VARIANT == "short_series":
        near = tl.minimum(tl.maximum(x, -3.6), 3.6)
        square = near * near
        y = near * (945 + square * (105 + square)) / (945 + square * (420 + 15 * square))
    else:
        y = 2 * tl.sigmoid(2 * x) - 1
    return y


@triton.jit
def _softplus(x, knob, VARIANT: tl.constexpr):
    y = tl.log(1 + tl.exp(x))
    return y if VARIANT == "no_threshold" else tl.where(x > 20, x, y)


def gelu(x, *, variant):
    return _map(_gelu, x, variant)


def gelu_tanh(x, *, variant):
    return _map(_gelu_tanh, x, variant)


def silu(x, *, variant):
    return _map(_silu, x, variant)


def relu(x, *, variant):
    return _map(_relu, x, variant)


def leaky_relu(x, *, variant):
    return _map(_leaky_relu, x, variant, 0.01)


def elu(x, alpha=1.0, *, variant):
    return _map(_elu, x, variant, alpha)


def sigmoid(x, *, variant):
    return _map(_sigmoid, x, variant)


def tanh(x, *, variant):
    return _map(_tanh, x, variant)


def softplus(x, *, variant):
    return _map(_softplus, x, variant)


@triton.jit(do_not_specialize=["count"])
def swiglu_forward(gate_ptr, up_ptr, y_ptr, count, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, mask=at < count).to(tl.float32)
    up = tl.load(up_ptr + at, mask=at < count)
    active = gate * tl.sigmoid(gate)
    if VARIANT == "rounded_gate":
        active = active.to(up.dtype)
    tl.store(y_ptr + at, active * up, mask=at < count)


@triton.jit(do_not_specialize=["count"])
def swiglu_backward(
    dy_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, count, VARIANT: tl.constexpr, BLOCK: tl.constexpr
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dy = tl.load(dy_ptr + at, mask=at < count).to(tl.float32)
    gate = tl.load(gate_ptr + at, mask=at < count).to(tl.float32)
    up = tl.load(up_ptr + at, mask=at < count).to(tl.float32)
    sigma = tl.sigmoid(gate)
    slope = sigma if VARIANT == "product_rule" else sigma * (1 + gate * (1 - sigma))
    tl.store(dgate_ptr + at, dy * up * slope, mask=at < count)
    tl.store(dup_ptr + at, dy * gate * sigma, mask=at < count)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, variant):
        gate, up = gate.contiguous(), up.contiguous()
        y = torch.empty_like(gate)
        swiglu_forward[(triton.cdiv(y.numel(), BLOCK),)](gate, up, y, y.numel(), variant, BLOCK)
        ctx.save_for_backward(gate, up)
        ctx.variant = variant
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        dy = dy.contiguous()
        grid = (triton.cdiv(dy.numel(), BLOCK),)
        swiglu_backward[grid](dy, gate, up, dgate, dup, dy.numel(), ctx.variant, BLOCK)
        return dgate, dup, None


def swiglu(gate, up, *, variant):
    return _SwiGLU.apply(gate, up, variant)
