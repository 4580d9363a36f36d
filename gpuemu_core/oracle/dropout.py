"""Whether a result with dropout is of the kind that the reference's are. No two masks agree element by element."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuemu_core.base import dtypes

DRAWS = 16
# Of the draws' spread, which 16 of them give only roughly; and a share for a kernel's rounding.
_DEVIATIONS, _SLACK = 8, 0.01


def drops_alike(actual: np.ndarray, without: np.ndarray, draws: Sequence[np.ndarray]) -> bool:
    """`draws` are the reference's results with dropout. Each lies some way from `without`, and keeps its scale."""

    def measures(result: np.ndarray) -> tuple[float, float]:
        change = dtypes.widen(result) - without
        size = float(np.square(without).sum()) or 1.0
        return float(np.sqrt(np.square(change).sum() / size)), float((change * without).sum() / size)

    if actual.shape != without.shape:
        return False
    with np.errstate(all="ignore"):
        usual = np.array(list(map(measures, draws)))
        room = _DEVIATIONS * usual.std(0) + _SLACK * usual[:, 0].mean()
        return bool((np.abs(measures(actual) - usual.mean(0)) <= room).all())
