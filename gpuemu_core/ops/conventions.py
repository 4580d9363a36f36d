"""Small helpers for references that take a convention by name, or indices from the caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from gpuemu_core.base.errors import Undefined, unknown
from gpuemu_core.ops.define import Array

T = TypeVar("T")


def choose(convention: str, given: str, meanings: Mapping[str, T]) -> T:
    if given not in meanings:
        raise unknown(f"value of {convention}", given, meanings)
    return meanings[given]


def within(name: str, values: Array, bound: int) -> np.ndarray:
    """Indices as int64. numpy would wrap a negative one round, which no kernel is obliged to do."""
    indices = np.asarray(values).astype(np.int64, copy=False)
    if indices.size and not 0 <= indices.min() <= indices.max() < bound:
        worst = indices.min() if indices.min() < 0 else indices.max()
        raise Undefined(f"{name} holds {worst}, which is not from 0 to {bound - 1}")
    return indices
