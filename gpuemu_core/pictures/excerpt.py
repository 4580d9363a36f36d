"""What the page's script is given of a picture: the values around the worst element, and a map of all of them."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.text import visible
from gpuemu_core.model.explanation import Picture
from gpuemu_core.oracle.periods import axis_names
from gpuemu_core.pictures.levels import RIGHT, Graded, graded
from gpuemu_core.pictures.overview import overview

_MAP_HEIGHT, _MAP_WIDTH = 32, 128
_FAVOUR = 32  # A drawn axis is cut only when it is so many times longer than each of the others.


def excerpt(picture: Picture, most: int) -> dict[str, Any]:
    """Holds the values of at most `most` elements. The result must have an element."""
    comparison = picture.comparison
    found, shape = graded(comparison), comparison.actual.shape
    rank, wrong = len(shape), found.levels > RIGHT
    names = axis_names(picture.axes, rank)
    tile = picture.tile if len(picture.tile) == rank else [0] * rank
    # The last two axes, of those along which a tile runs if there are such.
    drawn = sorted(sorted(range(rank), key=lambda at: (shape[at] > 1, tile[at] > 1))[-2:])
    window = _window(shape, found.worst or (0,) * rank, drawn, most)
    arrays = {"scores": found.scores, "levels": found.levels} | {
        name: getattr(comparison, name) for name in ("actual", "expected", "budget")
    }
    return {
        "title": visible(picture.title),
        "name": visible(comparison.name),
        "dtype": comparison.actual.dtype.name,
        "wrong": int(np.count_nonzero(wrong)),
        "wrongKept": int(np.count_nonzero(wrong[window])),
        "axes": [
            {
                "name": visible(name),
                "size": size,
                "start": kept.start,
                "stop": kept.stop,
                "tile": int(covered),
            }
            for name, size, kept, covered in zip(names, shape, window, tile, strict=True)
        ],
        "drawn": drawn,
        "worst": found.worst,
        "arrays": {name: _encoded(np.asarray(array[window])) for name, array in arrays.items()},
        "map": _map(found, names),
    }


def _window(
    shape: Sequence[int], centre: Sequence[int], drawn: Sequence[int], most: int
) -> tuple[slice, ...]:
    sizes = list(shape)
    while math.prod(sizes) > most:
        longest = max(range(len(sizes)), key=lambda at: (sizes[at] - 1) * (1 if at in drawn else _FAVOUR))
        sizes[longest] = 1 << (sizes[longest] - 1).bit_length() - 1
    starts = [min(at - at % size, whole - size) for at, size, whole in zip(centre, sizes, shape, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _encoded(values: np.ndarray) -> dict[str, str]:
    """Exactly, as one of JavaScript's typed arrays."""
    if dtypes.is_float(values.dtype):
        kind = "float64" if values.itemsize == 8 else "float32"
    else:
        kind = "uint8" if values.dtype == bool else values.dtype.name
    with np.errstate(invalid="ignore"):
        content = values.astype(np.dtype(kind).newbyteorder("<")).tobytes()
    return {"kind": kind, "bytes": base64.b64encode(content).decode()}


def _map(found: Graded, names: Sequence[str]) -> dict[str, Any]:
    view = overview(found, names, _MAP_HEIGHT, _MAP_WIDTH)
    return {
        "levels": view.grid.levels.tolist(),
        "sparse": view.grid.is_sparse.astype(int).tolist(),
        "steps": [scale.step if scale else 0 for scale in (view.rows, view.columns)],
        "layout": visible("; ".join(view.layout)),
        "worst": view.worst,
    }
