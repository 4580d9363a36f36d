"""The corpus's ops that are not built in, declared as a user would, with references in torch."""

import torch
from torch.nn import functional

import gpuemu


def _below(size):
    return lambda draw: draw.rng.integers(0, draw.sizes[size] - 1, draw.shape)


def _rotate(x, positions):
    half = x.shape[1] // 2
    angle = positions[:, None] * 10000.0 ** (-torch.arange(half) / half)
    left, right = x[:, :half], x[:, half:]
    return torch.cat([left * angle.cos() - right * angle.sin(), right * angle.cos() + left * angle.sin()], 1)


def _convolve(x, w):
    padded = functional.pad(x, (w.shape[1] - 1, 0))
    return sum(padded[:, tap : tap + x.shape[1]] * w[:, tap, None] for tap in range(w.shape[1]))


def _filter(x, w):
    return functional.conv1d(functional.pad(x[:, None], (len(w) - 1, 0)), w.flip(0)[None, None])[:, 0]


softplus = gpuemu.Op("x[B, H] -> [B, H]", lambda x: functional.softplus(x), name="softplus")
variance = gpuemu.Op("x[B, H] -> [B]", lambda x: x.var(-1), name="variance", dims={"H": range(2, 65538)})
argmax = gpuemu.Op("x[B, H] -> [B]: int64", lambda x: x.argmax(-1), name="argmax")
cross_entropy = gpuemu.Op(
    "x[B, H], labels[B]: int64 -> [B]",
    lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
    name="cross_entropy",
    domains={"labels": _below("H")},
)
rotary = gpuemu.Op(
    "x[B, D], positions[B]: int32 -> [B, D]",
    _rotate,
    name="rotary",
    dims={"D": [16, 32, 64, 80, 128]},
    domains={"positions": range(8192)},
)
conv1d = gpuemu.Op("x[B, H], w[B, W] -> [B, H]", _convolve, name="conv1d", dims={"W": [2, 3, 4]})
long_conv = gpuemu.Op(
    "x[B, H], w[W] -> [B, H]", _filter, name="long_conv", dims={"W": range(1, 65), "H": range(1, 2049)}
)
embedding = gpuemu.Op(
    "table[V, H], ids[B]: int64 -> [B, H]",
    lambda table, ids: table[ids],
    name="embedding",
    domains={"ids": _below("V")},
)
quantise = gpuemu.Op(
    "x[B, H], step: float -> [B, H]: int8",
    lambda x, step: (x / step).round().clamp(-127, 127).to(torch.int8),
    name="quantise",
    domains={"step": [0.03, 0.1, 0.3]},
)
