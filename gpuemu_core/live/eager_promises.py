"""What compiled code owes its eager twin beyond close values: the same dtypes, and NaNs carried through."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.model.verdict import Verdict, failed

Arrays = Mapping[str, np.ndarray]


def unlike_eager(
    inputs: Arrays, outputs: Arrays, native: Arrays, exact: Arrays, numbers: Collection[str]
) -> Verdict | None:
    """`native` and `exact` are the twin's results as it is written, and in float64."""
    # A compiler may well simplify away a NaN that the code itself makes, as in a softmax of a masked row.
    has_nan = any(dtypes.is_float(array.dtype) and np.isnan(array).any() for array in inputs.values())
    for name in (name for name in outputs if name in native and name not in numbers):
        actual, eager = outputs[name], native[name]
        if actual.dtype != eager.dtype:
            return failed("dtype", f"{name} is {actual.dtype}, but {eager.dtype} uncompiled", output=name)
        if has_nan and actual.shape == eager.shape == exact[name].shape:
            lost = int((np.isnan(eager) & np.isnan(exact[name]) & ~np.isnan(actual)).sum())
            if lost:
                message = f"{lost} of {actual.size} elements of {name} lose a NaN that they have uncompiled"
                return failed("mismatch", message, output=name, wrong=lost, total=actual.size)
    return None
