"""Generated inputs for a traced layer.

Gaussian rows hide faults: any part of one has the variance of the whole, and no key of a long one matters.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from gpuemu_torch.layers.known import Kind

_BLOCK = 262_147  # A large tensor repeats this many values. It is prime, so no two nearby rows are alike.
# Of the rows from the last, or of an activation's elements: small enough to show an epsilon, large enough to saturate.
_SCALES = {
    Kind.NORM: (2.0**-9, 8.0, 1.0, 2.0**-11, 32.0),
    Kind.ACTIVATION: (1.0, 4.0, 0.25, 1.0, 16.0),
    Kind.MLP: (0.5, 2.0, 0.125),
}
# The deviation of the logarithm of each element's own scale. Real activations have outliers too.
_SPREADS = {Kind.NORM: 0.8, Kind.MLP: 0.5, Kind.ATTENTION_BLOCK: 0.3}


@dataclass(frozen=True)
class Wanted:
    name: str  # of the argument
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any


def generate(form: Wanted, generator: Any, kind: Kind) -> Any:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(form.shape, form.strides, strict=True))
    extent *= 0 not in form.shape
    block, spread = torch.randn(
        2, min(extent, _BLOCK), generator=generator, dtype=torch.float32, device="cpu"
    )
    block = (block + 0.5 * (kind is Kind.NORM)) * (spread.clamp(-3, 3) * _SPREADS.get(kind, 0)).exp()
    tensor = (
        block.to(form.device, form.dtype).repeat(-(-extent // _BLOCK)).as_strided(form.shape, form.strides)
    )
    if not (form.shape and extent) or 0 in form.strides:
        return tensor
    if kind in (Kind.NORM, Kind.MLP):  # The first and last columns each hold about a tenth of a row's energy.
        size = math.sqrt(form.shape[-1] / 8) * math.exp(_SPREADS[kind] ** 2)
        tensor[..., 0], tensor[..., -1] = -size, size
    if kind is Kind.ATTENTION and form.name == "value" and len(form.shape) > 1:
        for end in {0, form.shape[-2] - 1}:  # Each then weighs about as much as all the other keys.
            tensor[..., end, :] *= math.sqrt(form.shape[-2])
    if kind in _SCALES:
        shape = form.shape if kind is Kind.ACTIVATION else (*form.shape[:-1], 1)
        count, scales = (
            math.prod(shape),
            torch.tensor(_SCALES[kind], device="cpu").to(form.device, form.dtype),
        )
        tensor.mul_(scales.repeat(-(-count // len(scales)))[:count].flip(0).view(shape))
    return tensor
