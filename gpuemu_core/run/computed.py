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
    """For each variable, a sample of the values that no copy, cast or padding of an input has.

    Integers count only in the shape of an integer result, since checking lengths and indices computes some too.
    """
    given = [values for values in inputs if dtypes.is_float(values.dtype)]
    found = {}
    for name, values in _variables(error, adapter):
        if any(values.shape == x.shape and values.tobytes() == x.tobytes() for x in inputs):
            continue
        sample = _sizes(values.reshape(-1)[:: max(1, values.size // _SAMPLE) | 1])
        if not dtypes.is_float(values.dtype):
            found |= {name: sample} if values.dtype.kind in "iu" and values.shape in result_shapes else {}
            continue
        # A result that overflowed in one row is still a result.
        new = np.setdiff1d(np.append(sample, _sizes(values[~np.isfinite(values)][:1])), [0.0])
        for x in given:
            new = new[~np.isin(new, _sizes(x.astype(values.dtype)))]
        if new.size:
            found[name] = new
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
    """Magnitudes, with −1 for NaN so that it equals itself."""
    sizes = np.abs(dtypes.widen(values)).reshape(-1)
    return np.where(np.isnan(sizes), -1.0, sizes)
