"""The grouped product of a mixture of experts. torch's own stops at float32, and takes every expert at once."""

from __future__ import annotations

import itertools
from typing import Any

import torch


def grouped_product(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """What lies beyond the last group is never written, so it is NaN."""
    if bias is not None:
        raise NotImplementedError("a grouped product with a bias")
    if offs is None:
        return torch.stack([a[at] @ b[at] for at in range(len(a))])
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = torch.full((a.shape[-2], b.shape[-1]), torch.nan)
    for at, group in enumerate(groups):
        if group.stop > group.start and a.dim() == 2:
            result[group] = a[group] @ b[at]
        elif group.stop > group.start:
            result[:, group] = a[at] @ b[:, group]
    return result
