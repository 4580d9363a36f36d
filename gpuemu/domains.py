"""Structured inputs for an Op's `domains=`. docs/inference-ops.md describes them."""

from gpuemu_core.model.structured import BlockTable, CuSeqlens, Indices, Lengths, Mask, MaxSeqlen
from gpuemu_core.model.structured_values import Cosines, Padded, PagedCache, Sines

__all__ = [
    "BlockTable",
    "Cosines",
    "CuSeqlens",
    "Indices",
    "Lengths",
    "Mask",
    "MaxSeqlen",
    "Padded",
    "PagedCache",
    "Sines",
]
