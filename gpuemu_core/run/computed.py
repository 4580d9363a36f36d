"""Whether a kernel had computed anything when it raised, read from the variables that it held."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gpuemu_core.adapters import owner_of
from gpuemu_core.base import dtypes
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.run.exceptions import is_kernels, steps_of

_SAMPLE = 256


def held_arrays(
    error: BaseException,
    adapter: Adapter,
    inputs: Collection[np.ndarray],
    result_shapes: Collection[tuple[int, ...]],
) -> dict[str, np.ndarray]:
    """A sample of each variable that holds values which no copy, cast or padding of an input has.

    Integers count only in the shape of an integer result, since checking lengths and indices computes some too.
    """
    given = [values for values in inputs if dtypes.is_float(values.dtype)]
    found = {}
    for name, values in _variables(error, adapter):
        if any(values.shape == x.shape and values.tobytes() == x.tobytes() for x in inputs):
            continue
        # A result that overflowed in one row is still a result.
        spread = values.reshape(-1)[:: max(1, values.size // _SAMPLE) | 1]
        sample = np.append(_sizes(spread), _sizes(values[~np.isfinite(values)][:1]))
        if dtypes.is_float(values.dtype):
            old = [np.zeros(1), *(_sizes(x.astype(values.dtype)) for x in given)]
            is_new = np.isnan(sample).any() > any(np.isnan(x).any() for x in old)
            is_new |= not np.isin(sample[~np.isnan(sample)], np.concatenate(old)).all()
        else:
            is_new = values.dtype.kind in "iu" and values.shape in result_shapes
        if is_new:
            found[name] = sample
    return found


def _variables(error: BaseException, adapter: Adapter) -> Iterator[tuple[str, np.ndarray]]:
    """Those of the kernel, and of the library's assertion that it may have called."""
    frames = itertools.dropwhile(lambda frame: not is_kernels(frame), (s.tb_frame for s in steps_of(error)))
    for depth, frame in enumerate(frames):
        if str(frame.f_globals.get("__name__")).startswith("gpuemu"):
            continue
        for name, value in frame.f_locals.items():
            for position, part in enumerate(_parts(value)):
                # Such as a tracer, which has no values.
                with contextlib.suppress(Exception):
                    owner = adapter if adapter.owns(part) else isinstance(part, np.ndarray) and owner_of(part)
                    if owner and re.search("float|int", str(part.dtype)):
                        yield f"{depth} {name} {position}", owner.to_numpy(part)


def _parts(value: Any) -> list[Any]:
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return list(itertools.islice(parts, _SAMPLE))


def _sizes(values: np.ndarray) -> np.ndarray:
    sizes: np.ndarray = np.abs(dtypes.widen(values)).reshape(-1)
    return sizes
