"""PyTorch's own kernels (`own`), and model code, most of which rounds after every step. All controls."""

import math

import torch
from torch.nn import functional


def gelu(x, *, variant):
    return functional.gelu(x)


def gelu_tanh(x, *, variant):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def silu(x, *, variant):
    return 0.5 * x * (1 + torch.tanh(0.5 * x)) if variant == "by_tanh" else functional.silu(x)


def relu(x, *, variant):
    return functional.relu(x)


def tanh(x, *, variant):
    return torch.tanh(x)


def sigmoid(x, *, variant):
    return torch.sigmoid(x)


def swiglu(gate, up, *, variant):
    return functional.silu(gate) * up


def softmax(x, *, variant):
    if variant == "own":
        return torch.softmax(x, -1)
    if variant == "by_logsumexp":
        return torch.exp(x - x.logsumexp(-1, keepdim=True))
    weights = torch.exp(x - x.amax(-1, keepdim=True))
    return (weights / weights.sum(-1, keepdim=True, dtype=torch.float32)).to(x.dtype)


def log_softmax(x, *, variant):
    return torch.log_softmax(x, -1)


def logsumexp(x, *, variant):
    # In float16 its own sum overflows: see docs/evidence.md.
    return torch.logsumexp(x.float() if x.dtype == torch.float16 else x, -1).to(x.dtype)


def cross_entropy(x, labels, *, variant):
    return functional.cross_entropy(x, labels, reduction="none")


def layernorm(x, w, b, eps=1e-5, *, variant):
    if variant == "own":
        return functional.layer_norm(x, x.shape[-1:], w, b, eps)
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.float().pow(2).mean(-1, keepdim=True) + eps).to(x.dtype) * w + b


def rmsnorm(x, w, eps=1e-6, *, variant):
    if variant == "own":
        return functional.rms_norm(x, x.shape[-1:], w, eps)
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def row_sum(x, *, variant):
    return x.sum(-1, dtype=torch.float32 if variant == "float32_result" else None)


def cumsum(x, *, variant):
    return x.cumsum(-1, dtype=torch.float32).to(x.dtype)


def variance(x, *, variant):
    return x.var(-1)


def matmul(a, b, *, variant):
    return a.float() @ b.float() if variant == "float32_result" else a @ b


def long_conv(x, w, *, variant):
    padded = x.shape[-1] + len(w)
    spectrum = torch.fft.rfft(x.float(), padded) * torch.fft.rfft(w.float(), padded)
    return torch.fft.irfft(spectrum, padded)[..., : x.shape[-1]].to(x.dtype)


def attention(q, k, v, *, variant):
    if variant == "own":
        # The fused CUDA kernels need aligned memory, gradients included, which a view need not have.
        aligned = (each.clone(memory_format=torch.contiguous_format)[None] for each in (q, k, v))
        return functional.scaled_dot_product_attention(*aligned)[0] * 1
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    return torch.softmax(scores, -1, dtype=torch.float32).to(v.dtype) @ v
