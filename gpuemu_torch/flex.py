"""FlexAttention, computed densely. This rests on the operator's private arguments: tests/torch is the canary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Unchecked


def flex_attention(query: Any, key: Any, value: Any, score_mod: Any, blocks: Any, *rest: Any) -> Any:
    from torch._higher_order_ops.flex_attention import sdpa_dense
    from torch.nn.attention.flex_attention import create_mask

    held = rest[3] if len(rest) > 3 else ()
    shape = (*query.shape[:-1], key.shape[-2])
    wanted = create_mask(lambda b, h, row, column: blocks[-1](b, h, row, column, *held), *shape, "cpu")
    partial, full = (_covered(blocks[at], blocks[at + 1], blocks[-3:-1], shape) for at in (2, 4))
    # A compiled kernel visits only the listed blocks, where the dense form asks only `mask_mod`.
    if ((full | (partial & wanted)) != wanted).any():
        raise Unchecked("a block mask differs from its mask_mod")
    return sdpa_dense(query, key, value, score_mod, blocks, *rest)


def _covered(counts: Any, indices: Any, block: Sequence[int], shape: Sequence[int]) -> Any:
    """The scores that lie in the first `counts` of each row's `indices`."""
    if counts is None:
        return torch.zeros((), dtype=torch.bool)
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    listed = torch.arange(indices.shape[-1]) < counts[..., None]
    visited = ((indices[..., None] == torch.arange(int(columns[-1]) + 1)) & listed[..., None]).any(-2)
    return visited[..., rows, :][..., columns]
