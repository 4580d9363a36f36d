"""Right kernels in forms unlike their references', each with a wrong twin, and kernels with a small lean."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.language.extra import libdevice

import gpuemu
from benchmarks.ablation.specimen import HALVES, Specimen

Array = Any
_LENGTHS = {"K": range(1, 65), "L": range(1, 2049)}


def _causal(x: Array, w: Array) -> Array:
    return functional.conv1d(functional.pad(x[:, None], (len(w) - 1, 0)), w.flip(0)[None, None])[:, 0]


def _by_fft(x: Array, w: Array, padding: int = 1) -> Array:
    n = x.shape[-1] + padding * len(w)
    return torch.fft.irfft(torch.fft.rfft(x.float(), n) * torch.fft.rfft(w.float(), n), n)[..., : x.shape[-1]]


def _depthwise(x: Array, w: Array) -> Array:
    padded = np.concatenate([np.zeros_like(x[:, :1]).repeat(len(w) - 1, 1), x], 1)
    return sum(padded[:, len(w) - 1 - tap :][:, : x.shape[1]] * w[tap] for tap in range(len(w)))


def _depthwise_by_fft(x: Array, w: Array) -> Array:
    n = x.shape[1] + len(w)
    spectrum = np.fft.rfft(x.astype(np.float32), n, 1) * np.fft.rfft(w.astype(np.float32), n, 0)
    return np.fft.irfft(spectrum, n, 1)[:, : x.shape[1]].astype(x.dtype)


def _by_fft_2d(x: Array, w: Array) -> Array:
    sizes = [a + b for a, b in zip(x.shape, w.shape, strict=True)]
    whole = torch.fft.irfft2(torch.fft.rfft2(x.float(), sizes) * torch.fft.rfft2(w.float(), sizes), sizes)
    return whole[: x.shape[0], : x.shape[1]].to(x.dtype)


def _causal_2d(x: Array, w: Array) -> Array:
    padded = functional.pad(x, (w.shape[1] - 1, 0, w.shape[0] - 1, 0))
    return functional.conv2d(padded[None, None], w.flip(0, 1)[None, None])[0, 0]


def _on_tensor_cores(x: Array) -> Array:
    """A sum as a product with ones, in tf32's steps: eight terms at a time, and each sum cut towards zero."""
    total = np.zeros(len(x), np.float32)
    for part in x.reshape(len(x), -1, 8).sum(-1, dtype=np.float64).T:
        exact = total + part
        total = exact.astype(np.float32)
        total = np.where(np.abs(total) > np.abs(exact), np.nextafter(total, np.float32(0)), total)
    return total


def transforms() -> Iterator[Specimen]:
    conv = gpuemu.Op("x[B, L], w[K] -> [B, L]", _causal, dims=_LENGTHS)
    gated = gpuemu.Op(conv.signature, lambda x, w: functional.silu(_causal(x, w)), dims=_LENGTHS)
    depthwise = gpuemu.Op("x[B, L, D], w[K, D] -> [B, L, D]", _depthwise, dims={"K": range(1, 9)})
    plane = gpuemu.Op("x[M, N], w[P, Q] -> [M, N]", _causal_2d, dims={"P": range(1, 6), "Q": range(1, 6)})
    on_cpu = {"framework": "torch", "device": "cpu"}
    yield Specimen("fft convolution", lambda x, w: _by_fft(x, w).to(x.dtype), conv, on_cpu)
    yield Specimen(
        "fft convolution, gradient",
        lambda x, w: _by_fft(x, w).to(x.dtype),
        conv,
        {**on_cpu, "grad": True},
        cases=20,
    )
    yield Specimen(
        "fft convolution, then silu", lambda x, w: functional.silu(_by_fft(x, w)).to(x.dtype), gated, on_cpu
    )
    row = gpuemu.Op("x[B, H] -> [B]", lambda x: x.sum(-1), dims={"B": 1, "H": 32768}, dtypes=["float32"])
    yield Specimen("long sum on tensor cores", _on_tensor_cores, row, {"framework": "numpy"})
    yield Specimen("fft convolution, channels last", _depthwise_by_fft, depthwise, {"framework": "numpy"})
    yield Specimen("fft convolution in two dimensions", _by_fft_2d, plane, on_cpu)
    yield Specimen(
        "fft convolution that wraps round", lambda x, w: _by_fft(x, w, 0).to(x.dtype), conv, on_cpu, False, 20
    )
    yield Specimen(
        "fft convolution of bfloat16",
        lambda x, w: _by_fft(x.bfloat16(), w).to(x.dtype),
        conv,
        on_cpu,
        False,
        20,
    )


@triton.jit
def _rounded(x, like):
    """Triton has exp and its like in float32 only."""
    return x.to(like.dtype)


@triton.jit
def _softmax_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr, PAD: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * n + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < n
    x = tl.load(x_ptr + at, mask=mask, other=PAD)
    top = _rounded(tl.max(x, 0), x)
    total = tl.sum(_rounded(tl.exp((x - top).to(tl.float32)), x), 0)
    level = top + _rounded(tl.log(total.to(tl.float32)), x)
    tl.store(y_ptr + at, _rounded(tl.exp((x - level).to(tl.float32)), x), mask=mask)


@triton.jit
def _silu_kernel(x_ptr, y_ptr, n, STEEPNESS: tl.constexpr, GAIN: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + at, mask=at < n)
    gate = _rounded(libdevice.tanh((x * STEEPNESS).to(tl.float32)), x)
    tl.store(y_ptr + at, x * 0.5 * (1 + gate) * GAIN, mask=at < n)


def _triton_softmax(x: Array, pad: float = -math.inf) -> Array:
    x = x.contiguous()
    y, n = torch.empty_like(x), x.shape[-1]
    _softmax_kernel[(x.numel() // n,)](x, y, n, 4096, pad)
    return y


def _triton_silu(x: Array, steepness: float = 0.5, gain: float = 1.0) -> Array:
    x = x.contiguous()
    y = torch.empty_like(x)
    _silu_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), steepness, gain)
    return y


def _numpy_softmax(x: Array) -> Array:
    top = x.max(-1, keepdims=True)
    total = np.exp(x - top).sum(-1, keepdims=True, dtype=np.float32)
    return np.exp(x - (top + np.log(total).astype(x.dtype)))


def _numpy_silu(x: Array) -> Array:
    half = x * x.dtype.type(0.5)
    return half + half * np.tanh(half)


def _torch_softmax(x: Array) -> Array:
    return torch.exp(x - torch.logsumexp(x, -1, keepdim=True))


def _torch_silu(x: Array) -> Array:
    return 0.5 * x * (1 + torch.tanh(x / 2))


def in_half() -> Iterator[Specimen]:
    numpy = {"dtypes": HALVES, "framework": "numpy"}
    emulated = {"dtypes": HALVES, "framework": "torch", "device": "emulated", "engine": "ttir"}
    on_cpu, short = {**emulated, "device": "cpu"}, {**emulated, "dims": {"H": "1..4096"}}
    own = gpuemu.Op("x[B, H] -> [B, H]", lambda x: torch.softmax(x, -1))
    yield Specimen("softmax by logsumexp, numpy", _numpy_softmax, "softmax", numpy)
    yield Specimen("softmax by logsumexp, torch", _torch_softmax, "softmax", emulated)
    yield Specimen("softmax by logsumexp, gradient", _torch_softmax, "softmax", {**on_cpu, "grad": True})
    yield Specimen("softmax by log_softmax", lambda x: x.log_softmax(-1).exp(), own, on_cpu)
    yield Specimen("softmax by logsumexp, triton", lambda x: _triton_softmax(x), "softmax", short)
    yield Specimen(
        "softmax padded with zeros", lambda x: _triton_softmax(x, 0.0), "softmax", short, False, 20
    )
    yield Specimen("softmax 10% too warm", lambda x: _torch_softmax(x * 0.9), "softmax", on_cpu, False, 20)
    yield Specimen("softmax 5% too large", lambda x: _torch_softmax(x) * 1.05, "softmax", on_cpu, False, 20)
    yield Specimen("silu by tanh, numpy", _numpy_silu, "silu", numpy)
    yield Specimen("silu by tanh, torch", _torch_silu, "silu", {**emulated, "grad": True})
    yield Specimen(
        "swiglu by tanh", lambda gate, up: _torch_silu(gate) * up, "swiglu", {**on_cpu, "grad": True}
    )
    yield Specimen("silu by 1 − sigmoid", lambda x: x * (1 - torch.sigmoid(-x)), "silu", on_cpu)
    yield Specimen("gelu by erf", lambda x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5)), "gelu", on_cpu)
    yield Specimen("silu by tanh, triton", lambda x: _triton_silu(x), "silu", emulated)
    yield Specimen("silu too steep", lambda x: _triton_silu(x, 0.625), "silu", emulated, False, 20)
    yield Specimen("silu cut off at −4", lambda x: _torch_silu(x) * (x > -4), "silu", on_cpu, False, 20)


def wide_results() -> Iterator[Specimen]:
    on_cpu, wide = {"dtypes": HALVES, "framework": "torch", "device": "cpu"}, torch.float32
    mean = gpuemu.Op("x[B, H] -> [B]", lambda x: x.mean(-1))
    dot = gpuemu.Op("x[B, H], y[B, H] -> [B]", lambda x, y: (x * y).sum(-1))
    yield Specimen("float32 sum", lambda x: x.sum(-1, dtype=wide), "sum", {**on_cpu, "grad": True})
    yield Specimen("half sum, widened", lambda x: x.sum(-1).float(), "sum", {**on_cpu, "device": "emulated"})
    yield Specimen("float32 mean", lambda x: x.mean(-1, dtype=wide), mean, on_cpu)
    yield Specimen("float32 cumsum", lambda x: x.cumsum(-1, dtype=wide), "cumsum", on_cpu)
    yield Specimen("float32 matmul", lambda a, b: a.float() @ b.float(), "matmul", on_cpu)
    yield Specimen("float32 sum of half products", lambda x, y: (x * y).sum(-1, dtype=wide), dot, on_cpu)
    yield Specimen(
        "float32 sum without its first term",
        lambda x: x[..., 1:].sum(-1, dtype=wide),
        "sum",
        on_cpu,
        False,
        20,
    )
    yield Specimen("softmax with no last cast", lambda x: x.float().softmax(-1), "softmax", on_cpu, False, 20)


def leaning() -> Iterator[Specimen]:
    on_cpu = {"dtypes": "float32", "framework": "torch", "device": "cpu"}
    functions: dict[str, Callable[..., Array]] = {
        "silu": lambda x: functional.silu(x),
        "gelu": lambda x: functional.gelu(x),
        "tanh": lambda x: torch.tanh(x),
        "softmax": lambda x: torch.softmax(x, -1),
        "rmsnorm": lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-6),
    }
    for name, function in functions.items():
        yield Specimen(f"{name} 1e-5 too large", _scaled(function, 1 + 1e-5), name, on_cpu, False, 20)
    yield Specimen("matmul 1e-5 too small", lambda a, b: a @ b * (1 - 1e-5), "matmul", on_cpu, False, 20)
    emulated = {**on_cpu, "device": "emulated", "engine": "ttir"}
    yield Specimen(
        "triton silu 1e-5 too large", lambda x: _triton_silu(x, gain=1 + 1e-5), "silu", emulated, False, 20
    )
    yield Specimen(
        "silu with log2(e) to five decimals", lambda x: x / (1 + torch.exp2(x * -1.44269)), "silu", on_cpu
    )
    yield Specimen("gelu with 0.70711", lambda x: 0.5 * x * (1 + torch.erf(x * 0.70711)), "gelu", on_cpu)
    yield Specimen("tanh by exp", lambda x: 1 - 2 / (torch.exp(2 * x) + 1), "tanh", on_cpu)
    yield Specimen("float32 softmax by logsumexp", _torch_softmax, "softmax", on_cpu)


def _scaled(function: Callable[[Array], Array], factor: float) -> Callable[[Array], Array]:
    return lambda x: function(x) * factor


def specimens() -> Iterator[Specimen]:
    for group in (transforms, in_half, wide_results, leaning):
        yield from group()
