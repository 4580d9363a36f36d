"""How large a case is beside the dealt ones, for which the timeout is meant."""

from __future__ import annotations

import math
from collections.abc import Mapping

from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import LEADING

# The most that a dealt case has: elements, an op's own `cost`, and the product of all sizes.
DEALT_ELEMENTS, _COST, _MULTIPLIES = 2**20, 2**22, 2**24


def load(op: Op, sizes: Mapping[str, int]) -> float:
    """As a multiple of the largest dealt case."""
    batch = math.prod(size for name, size in sizes.items() if name.startswith(LEADING))
    work = batch * int(op.cost(sizes)) / _COST if op.cost else math.prod(sizes.values()) / _MULTIPLIES
    return max(op.elements(sizes) / DEALT_ELEMENTS, work)
