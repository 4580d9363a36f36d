"""Top-k and argmax. Selecting rounds nothing, so the choice must be exact, but any tie-break is right."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuemu_core.base.errors import Undefined
from gpuemu_core.model.op import Op
from gpuemu_core.ops.define import Array, Gradients, builtin

Arguments = tuple[Any, ...]


def _best(x: Array, k: int, axis: int, largest: bool) -> np.ndarray:
    """The indices of the k best along the axis, best first."""
    keys = np.moveaxis(np.asarray(-x.astype(np.float64) if largest else x), axis, -1)
    if not 0 < k <= keys.shape[-1]:
        raise Undefined(f"k is {k}, but there are {keys.shape[-1]} elements to choose from")
    some = np.argpartition(keys, k - 1, axis=-1)[..., :k]
    order = np.argsort(np.take_along_axis(keys, some, -1), axis=-1)
    return np.moveaxis(np.take_along_axis(some, order, -1), -1, axis)


def _topk(x: Array, k: int, *, axis: int, largest: bool, sorted: bool) -> tuple[Array, Array]:
    indices = _best(x, k, axis, largest)
    return np.take_along_axis(x, indices, axis), indices


def _topk_vjp(
    upstream: tuple[Array], x: Array, k: int, *, axis: int, largest: bool, sorted: bool
) -> Gradients:
    if not sorted:
        raise Undefined("the gradient of an unsorted top-k depends on the order that the kernel chose")
    rows, flowing = np.moveaxis(np.asarray(x), axis, -1), np.moveaxis(np.asarray(upstream[0]), axis, -1)
    indices = _best(rows, k, -1, largest)
    gradient = np.zeros(rows.shape, rows.dtype)
    np.put_along_axis(gradient, indices, flowing, -1)
    gradient[np.isnan(rows).any(axis=-1)] = np.nan  # Libraries rank a NaN differently.
    return {"x": np.moveaxis(gradient, -1, axis)}


def _rows(axis: int, x: Array, *others: Array) -> list[np.ndarray]:
    """One row for each choice. Rows with a NaN are left out: libraries rank it differently."""
    flat = [np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]) for array in (x, *others)]
    ordinary = ~np.isnan(flat[0]).any(axis=-1)
    return flat if ordinary.all() else [array[ordinary] for array in flat]


def _fault_in_choice(x: Array, indices: Array, largest: bool) -> str | None:
    outside = (indices < 0) | (indices >= x.shape[1])
    if outside.any():
        return f"index {indices[outside][0]} is not from 0 to {x.shape[1] - 1}"
    ordered = np.sort(indices, axis=-1)
    if (twice := ordered[:, 1:] == ordered[:, :-1]).any():
        return f"index {ordered[:, 1:][twice][0]} is chosen twice in one row"
    chosen = np.take_along_axis(x, indices, -1)
    last = (chosen.min if largest else chosen.max)(axis=-1, keepdims=True)
    better = x > last if largest else x < last
    np.put_along_axis(better, indices, False, -1)
    if better.any():
        row, column = np.argwhere(better)[0]
        return f"row {row} passes over {x[row, column]:.9g} at index {column} and takes {last[row, 0]:.9g}"
    return None


def _valid_topk(arguments: Arguments, outputs: tuple[Array, Array]) -> str | bool:
    x, _, axis, largest, in_order = arguments
    x, values, indices = _rows(axis, x, *outputs)
    if fault := _fault_in_choice(x, indices, largest):
        return fault
    if (differ := np.take_along_axis(x, indices, -1) != values).any():
        row, place = np.argwhere(differ)[0]
        index = indices[row, place]
        return (
            f"row {row} returns {values[row, place]:.9g} for index {index}, which holds {x[row, index]:.9g}"
        )
    earlier, later = values[:, :-1], values[:, 1:]
    if in_order and (unsorted := earlier < later if largest else earlier > later).any():
        return f"row {np.argwhere(unsorted)[0, 0]} is not sorted"
    return True


def _chosen_values(x: Array, indices: Array, axis: int) -> Array:
    values = np.take_along_axis(x, np.clip(indices, 0, x.shape[axis] - 1), axis)
    return np.where(np.isnan(x).any(axis=axis, keepdims=True), np.nan, np.sort(values, axis=axis))


def _canonical_topk(arguments: Arguments, outputs: tuple[Array, Array]) -> tuple[Array, Array]:
    values = _chosen_values(arguments[0], outputs[1], arguments[2])
    return values, values


def _define_extreme(name: str, largest: bool) -> Op:
    def with_axis(arguments: Arguments, indices: Array) -> tuple[Array, Array, int]:
        x, axis, keepdims = arguments
        return x, indices if keepdims else np.expand_dims(indices, axis), axis

    def valid(arguments: Arguments, output: Array) -> str | bool:
        x, indices, axis = with_axis(arguments, output)
        x, indices = _rows(axis, x, indices)
        return _fault_in_choice(x, indices, largest) or True

    def reference(x: Array, *, axis: int, keepdims: bool) -> Array:
        return (np.argmax if largest else np.argmin)(np.asarray(x), axis=axis, keepdims=keepdims)

    return builtin(
        name,
        "x[..., H], *, axis: int = -1, keepdims: bool = False -> [...]: int64 | int32",
        reference,
        None,
        f"the index of a {'largest' if largest else 'smallest'} element; any one, if several tie",
        cost="4 * H",
        domains={"x": "logits" if largest else "real"},
        alternatives=({"keepdims": True}, {"axis": 0}),
        invariants={name: valid},
        canonicalize=lambda arguments, output: _chosen_values(*with_axis(arguments, output)).reshape(
            output.shape
        ),
    )


OPS = (
    builtin(
        "topk",
        "x[..., H], k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True"
        " -> values[..., k]: T | float32, indices[..., k]: int64 | int32",
        _topk,
        _topk_vjp,
        "the k largest elements in order, and their indices; any of those that tie",
        dims={"k": [1, 2, 3, 4, 5, 8, 16, 32]},
        constraints=["k <= H"],
        cost="8 * H",
        domains={"x": "logits", "largest": [True, False]},
        alternatives=({"sorted": False},),
        invariants={"top-k": _valid_topk},
        canonicalize=_canonical_topk,
    ),
    _define_extreme("argmax", largest=True),
    _define_extreme("argmin", largest=False),
)
