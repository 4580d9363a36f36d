"""Whether a kernel drew the dropout masks that its reference was given.

A pass shows that it did. A right kernel may also draw its own way, so anything else stands only on proof.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from gpuemu_core.plugin.live import Draws

Arrays = Mapping[str, np.ndarray]

# If the kernel drew some other mask, it is about as far from the reference's as from any. With so many elements,
# it is not by chance less than half as far as from each of three more.
_FEWEST_DRAWS, _TRIALS, _MARGIN = 256, 3, 2


def are_the_kernels(draws: Draws, actual: Arrays, expected: Callable[[], Arrays]) -> bool:
    """`actual` has the names of the results that `expected` gives."""
    sizes = draws.sizes
    if not sizes or min(sizes) < _FEWEST_DRAWS:
        return not sizes
    near = _distance(actual, expected())
    try:
        for draws.redrawn in [*range(len(sizes))] * _TRIALS:
            if not _distance(actual, expected()) > _MARGIN * near:
                return False
    finally:
        draws.redrawn = None
    return True


def _distance(actual: Arrays, expected: Arrays) -> float:
    pairs = [(x.astype(np.float64), expected[name]) for name, x in actual.items() if name in expected]
    with np.errstate(all="ignore"):
        gaps = [np.square(x - right) for x, right in pairs if x.shape == right.shape]
    return float(np.sqrt(sum(gap.sum(where=np.isfinite(gap)) for gap in gaps)))
