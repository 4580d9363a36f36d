"""What a call of one of transformers' attention functions should give.

The meaning of its mask depends on the implementation that it was made for.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_torch.layers import formulas

_PAGED = ("cu_seq_lens_q", "cu_seqlens", "read_index", "block_table")
_HIDDEN = -1e4  # An added mask hides a key with its dtype's lowest number, or with this.


class Everywhere:
    """Takes the place of ALL_ATTENTION_FUNCTIONS for a reference, which leaves attention to its stand-in."""

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        return module.gpuemu_attend(module, *args, **kwargs)

    def __getitem__(self, name: str) -> Everywhere:
        return self

    def get_interface(self, name: str, default: Any = None) -> Everywhere:
        return self

    get = get_interface


@dataclass(frozen=True)
class Attend:
    implementation: str
    eager: Function  # the family's own
    queries: int  # in the whole call
    rows: Any  # which of them were kept; None for all

    def __call__(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
    ) -> Any:
        if options.get("dropout"):
            raise Unchecked("random")
        mask = attention_mask
        if mask is not None and not isinstance(mask, torch.Tensor):
            raise Unchecked("its mask is not a tensor")
        if mask is not None and mask.dim() == 2:
            key, value = key[:, :, : mask.shape[1]], value[:, :, : mask.shape[1]]
        if mask is None or mask.dim() == 2:
            mask = self._implied(module, query.shape[2], key.shape[2], mask, options)
        mask = mask[..., : key.shape[2]]
        if not mask.is_floating_point():
            mask = torch.zeros(mask.shape, dtype=query.dtype).masked_fill(mask == 0, -torch.inf)
        # A query that sees no key, as padding does, has no right answer.
        is_blind = (mask <= _HIDDEN).all(-1, keepdim=True)
        mask = mask.masked_fill(is_blind, 0).masked_fill(~is_blind & (mask <= _HIDDEN), -torch.inf)
        if self.implementation == "sdpa":  # It knows nothing of soft caps and sinks.
            known = {name: options.get(name) for name in ("scaling", "position_bias")}
            mixed = formulas.attention(module, query, key, value, mask, **known)[0]
        else:
            mixed = self.eager(module, query, key, value, mask, **options)[0]
        while is_blind.dim() < 4:
            is_blind = is_blind.unsqueeze(0)
        return mixed.masked_fill(is_blind.transpose(1, 2), torch.nan).contiguous(), None

    def _implied(self, module: Any, count: int, keys: int, padding: Any, options: Mapping[str, Any]) -> Any:
        rows, queries = (torch.arange(count), count) if self.rows is None else (self.rows, self.queries)
        allowed = torch.ones(1, 1, count, keys, dtype=torch.bool)
        if self.implementation == "eager":
            return allowed
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        is_sdpa = self.implementation == "sdpa"
        if is_causal and 1 < queries != keys and not is_sdpa and "flash" not in self.implementation:
            raise Unchecked("nothing says where its causal mask starts")
        # SDPA aligns the first query with the first key, and FlashAttention the last with the last.
        places = rows if is_sdpa and queries > 1 else rows + keys - queries
        behind = places[:, None] - torch.arange(keys)
        if is_causal:
            allowed = allowed & (behind >= 0)
        if options.get("sliding_window") and not is_sdpa:
            allowed = allowed & (behind.abs() < options["sliding_window"])
        if padding is not None:
            allowed = allowed & (padding != 0)[:, None, None, :]
            if is_causal or queries == keys:
                allowed = allowed & (padding != 0)[:, None, places, None]
        return allowed


def refuse_packed(implementation: str, mask: Any, arguments: Mapping[str, Any]) -> None:
    """Several sequences in one row, which only the kernel tells apart."""
    if any(arguments.get(name) is not None for name in _PAGED):
        raise Unchecked("paged or packed attention")
    positions = arguments.get("position_ids")
    can_pack = "flash" in implementation and mask is None
    if can_pack and isinstance(positions, torch.Tensor) and bool((positions.diff() != 1).any()):
        raise Unchecked("paged or packed attention")


def keys_in_use(implementation: str, mask: Any, queries: int, keys: int, is_causal: bool) -> int:
    """Most of a static cache is hidden."""
    if mask is None:
        return min(queries, keys) if implementation == "sdpa" and is_causal and queries > 1 else keys
    if not isinstance(mask, torch.Tensor) or mask.dim() != 4 or mask.shape[-1] != keys:
        return keys
    shown = mask > _HIDDEN if mask.is_floating_point() else mask != 0
    return int((shown.flatten(0, 2).any(0) * torch.arange(1, keys + 1, device=mask.device)).max()) or keys
