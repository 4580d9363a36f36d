"""Copying only those pages of a cache, or rows of a table, that a call's indices name."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpuemu_core.model.expressions import parse_expression
from gpuemu_core.model.op import Op
from gpuemu_core.model.structured import BlockTable, Indices

_LARGE = 2**18
# Pages that no index names, in which a stray write would show.
_BYSTANDERS = 2

_random = random.Random()


@dataclass(frozen=True)
class Paging:
    index: str  # the input that holds the indices
    dimension: str  # the first axis of what they index
    arrays: tuple[str, ...]
    pages: int
    per_page: int  # indices to a page: 1 in a block table, the block size in a slot mapping

    def compact(self, indices: np.ndarray) -> tuple[list[int], np.ndarray]:
        """The pages to keep, and indices into just those. One that is out of range stays so."""
        valid = (indices >= 0) & (indices < self.pages * self.per_page)
        page, slot = np.divmod(np.where(valid, indices, 0).astype(np.int64), self.per_page)
        others = [self.pages - 1, *(_random.randrange(self.pages) for _ in range(_BYSTANDERS - 1))]
        kept = np.union1d(page[valid], others)
        renumbered = np.where(valid, np.searchsorted(kept, page) * self.per_page + slot, indices)
        return kept.tolist(), renumbered.astype(indices.dtype)


def find_paging(op: Op, shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int]) -> Paging | None:
    for index, domain in op.domains.items():
        if isinstance(domain, BlockTable):
            bound = parse_expression(domain.blocks)
        elif isinstance(domain, Indices) and (domain.ignore is None or str(domain.ignore).startswith("-")):
            bound = parse_expression(domain.below)
        else:
            continue
        dimension = bound.text.partition("*")[0].strip()
        holders = [p for p in (*op.inputs, *op.outputs) if any(dimension in a.names for a in p.dims or ())]
        if not all(
            p.name in shapes and not p.leading and p.dims and p.dims[0].text == dimension for p in holders
        ):
            continue
        arrays = tuple(dict.fromkeys(param.name for param in holders))
        if index in shapes and index not in arrays and sum(np.prod(shapes[name]) for name in arrays) > _LARGE:
            return Paging(index, dimension, arrays, sizes[dimension], int(bound(sizes)) // sizes[dimension])
    return None
