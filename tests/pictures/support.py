import numpy as np

from gpuemu_core.model.explanation import Picture
from gpuemu_core.model.verdict import Comparison

BUDGET = 0.125


def picture(shape, *errors, axes=(), tile=(), title="as found"):
    """Ones, but for each (region, multiple of the budget) in `errors`."""
    actual = np.ones(shape, np.float32)
    for region, score in errors:
        actual[region] = 1 + score * BUDGET
    return Picture(title, Comparison("y", actual, np.ones(shape), np.full(shape, BUDGET)), axes, tile)
