"""Primitives that move elements, and products. Their rules follow XLA's operation semantics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import Undefined
from gpuemu_jax.interpreter.elementwise import Rule, highest, lowest


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = np.transpose(x, np.argsort(broadcast_dimensions)) if x.ndim > 1 else x
    return np.broadcast_to(ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _iota(*, shape: Any, dimension: int, **_: Any) -> Any:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=(dimension,))


def _reshape(x: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    inside = [min(max(int(s), 0), n - size) for s, n, size in zip(starts, x.shape, sizes, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(inside, sizes, strict=True))


def _update_slice(x: Any, update: Any, *starts: Any) -> Any:
    result = x.copy()
    result[_window(x, starts, update.shape)] = update
    return result


def _pad(x: Any, value: Any, *, padding_config: Any) -> Any:
    for axis, (low, high, between) in enumerate(padding_config):
        if low or high or between:
            count = x.shape[axis]
            size = low + count + max(count - 1, 0) * between + high
            places = low + np.arange(count) * (between + 1)
            kept = (places >= 0) & (places < size)
            padded = np.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value, x.dtype)
            np.moveaxis(padded, axis, 0)[places[kept]] = np.moveaxis(x, axis, 0)[kept]
            x = padded
    return x


def _sort(*operands: Any, dimension: int, num_keys: int, **_: Any) -> Any:
    order = np.lexsort(operands[:num_keys][::-1], dimension)
    return [np.take_along_axis(operand, order, dimension) for operand in operands]


def _top_k(x: Any, *, k: int, axis: int = -1, **_: Any) -> Any:
    # Largest first, and of equal values the earliest.
    backwards = np.argsort(np.flip(x, axis), axis, stable=True)
    order = np.take(x.shape[axis] - 1 - np.flip(backwards, axis), np.arange(k), axis)
    return [np.take_along_axis(x, order, axis), order]


def _places(
    shape: Sequence[int],
    indices: Any,
    sizes: Sequence[int],
    window_axes: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batching: Sequence[int],
    index_batching: Sequence[int],
) -> tuple[Any, Any]:
    """For each element that is gathered or scattered: its flat place, and whether its window is in bounds."""
    rank = indices.ndim - 1 + len(window_axes)
    batch_axes = [axis for axis in range(rank) if axis not in window_axes]
    windowed = iter(window_axes)

    def along(axis: int, count: int) -> Any:
        return np.arange(count).reshape([count if other == axis else 1 for other in range(rank)])

    inside = np.expand_dims(np.ones(indices.shape[:-1], bool), tuple(window_axes))
    flat = np.zeros(inside.shape, np.int64)
    for axis, length in enumerate(shape):
        place: Any = 0
        if axis in indexed:
            start = np.expand_dims(indices[..., indexed.index(axis)], tuple(window_axes)).astype(np.int64)
            place = np.clip(start, 0, length - sizes[axis])
            inside = inside & (place == start)
        if axis in batching:
            place = along(batch_axes[index_batching[batching.index(axis)]], length)
        elif axis not in dropped:
            place = place + along(next(windowed), sizes[axis])
        flat = flat * length + place
    return flat, np.broadcast_to(inside, flat.shape)


def _gather(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Any:
    flat, inside = _places(x.shape, indices, slice_sizes, *dimension_numbers)
    found = x.reshape(-1)[flat]
    return np.where(inside, found, np.array(fill_value, x.dtype)) if mode.name == "FILL_OR_DROP" else found


def _scatter(combine: np.ufunc | None) -> Rule:
    def rule(x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any, **_: Any) -> Any:
        window_axes, dropped, _indexed, batching, _index_batching = dimension_numbers
        window = iter(updates.shape[axis] for axis in window_axes)
        sizes = [1 if axis in (*dropped, *batching) else next(window) for axis in range(x.ndim)]
        flat, inside = _places(x.shape, indices, sizes, *dimension_numbers)
        kept = ... if mode.name == "CLIP" else inside
        result = x.flatten()
        if combine is None:
            result[flat[kept]] = updates[kept]
            if not np.array_equal(result[flat[kept]], updates[kept], equal_nan=True):
                raise Undefined("a scatter writes two values to one place, and either may stay")
        else:
            combine.at(result, flat[kept], updates[kept])
        return result.reshape(x.shape)

    return rule


def _accumulating(operands: Sequence[Any], wanted: Any) -> list[Any]:
    """Integers are multiplied in the type of their result."""
    return [
        x.astype(wanted if _is_integer(wanted) else np.float64) if _is_integer(x.dtype) else x
        for x in operands
    ]


def _is_integer(dtype: Any) -> bool:
    return dtype is None or np.dtype(dtype).kind in "iub"


def _dot(x: Any, y: Any, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Any:
    def stacked(operand: Any, summed: Sequence[int], batch: Sequence[int]) -> tuple[Any, list[int]]:
        free = [axis for axis in range(operand.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(operand.shape[axis] for axis in group) for group in (batch, free, summed)]
        return operand.transpose(*batch, *free, *summed).reshape(sizes), [operand.shape[a] for a in free]

    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x, y = _accumulating((x, y), preferred_element_type or np.result_type(x, y))
    (left, rows), (right, columns) = stacked(x, x_summed, x_batch), stacked(y, y_summed, y_batch)
    return (left @ right.mT).reshape([*(x.shape[axis] for axis in x_batch), *rows, *columns])


def _convolve(
    x: Any,
    kernel: Any,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
    **_: Any,
) -> Any:
    x, kernel = _accumulating((x, kernel), preferred_element_type or x.dtype)
    x, kernel = x.transpose(dimension_numbers.lhs_spec), kernel.transpose(dimension_numbers.rhs_spec)
    spaced = [(low, high, step - 1) for (low, high), step in zip(padding, lhs_dilation, strict=True)]
    x = _pad(x, 0, padding_config=[(0, 0, 0), (0, 0, 0), *spaced])
    steps = list(zip(x.shape[2:], kernel.shape[2:], rhs_dilation, window_strides, strict=True))
    sizes = [max((n - (taps - 1) * gap - 1) // stride + 1, 0) for n, taps, gap, stride in steps]
    groups, batch = feature_group_count * batch_group_count, x.shape[0] // batch_group_count
    filters, channels = kernel.shape[0] // groups, kernel.shape[1]
    # Both kinds of group become one axis, after the batch.
    x = np.moveaxis(x.reshape(batch_group_count, batch, *x.shape[1:]), 0, 1)
    x = x.reshape(batch, groups, channels, *x.shape[3:])
    total = np.zeros((batch, groups, filters, math.prod(sizes)), x.dtype)
    for tap in np.ndindex(kernel.shape[2:]):
        window = [
            slice(at * gap, at * gap + size * stride, stride)
            for at, size, (_n, _taps, gap, stride) in zip(tap, sizes, steps, strict=True)
        ]
        seen = x[..., *window].reshape(batch, groups, channels, total.shape[-1])
        total += kernel[..., *tap].reshape(groups, filters, channels) @ seen
    return total.reshape(batch, groups * filters, *sizes).transpose(np.argsort(dimension_numbers.out_spec))


def _pool(combine: np.ufunc, start: Callable[[Any], Any]) -> Rule:
    def rule(
        x: Any,
        *,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any,
        window_dilation: Any,
    ) -> Any:
        spaced = [(low, high, step - 1) for (low, high), step in zip(padding, base_dilation, strict=True)]
        x = _pad(x, start(x.dtype), padding_config=spaced)
        for axis, (taps, gap, stride) in enumerate(
            zip(window_dimensions, window_dilation, window_strides, strict=True)
        ):
            firsts = np.arange(0, x.shape[axis] - (taps - 1) * gap, stride)
            x = functools.reduce(combine, (np.take(x, firsts + tap * gap, axis) for tap in range(taps)))
        return x

    return rule


EXACT: dict[str, Rule] = {
    **dict.fromkeys(
        ("copy", "name", "pvary", "reshard", "sharding_constraint", "stage", "stop_gradient"),
        lambda x, **_: x,
    ),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda *operands, **_: operands),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "gpuemu_tangents": lambda *operands, count, **_: operands[:count],
    "iota": _iota,
    "pad": _pad,
    "reduce_window_max": _pool(np.maximum, lowest),
    "reduce_window_min": _pool(np.minimum, highest),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "scatter": _scatter(None),
    "scatter-max": _scatter(np.maximum),
    "scatter-min": _scatter(np.minimum),
    "slice": _slice,
    "sort": _sort,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: np.squeeze(x, tuple(dimensions)),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "top_k": _top_k,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
}

INEXACT: dict[str, Rule] = {
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "reduce_window_sum": _pool(np.add, lambda dtype: 0),
    "scatter-add": _scatter(np.add),
    "scatter-mul": _scatter(np.multiply),
    "scatter-sub": _scatter(np.subtract),
}
