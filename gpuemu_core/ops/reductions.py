"""Sums and products."""

from __future__ import annotations

import numpy as np

from gpuemu_core.ops.define import Array, Gradients, smooth


def _sum_vjp(upstream: tuple[Array], x: Array, *, axis: int, keepdims: bool) -> Gradients:
    return {"x": np.broadcast_to(upstream[0] if keepdims else np.expand_dims(upstream[0], axis), x.shape)}


def _cumsum_vjp(upstream: tuple[Array], x: Array, *, axis: int) -> Gradients:
    return {"x": np.flip(np.flip(upstream[0], axis).cumsum(axis=axis), axis)}


def _matmul_vjp(upstream: tuple[Array], a: Array, b: Array) -> Gradients:
    return {"a": upstream[0] @ b.swapaxes(-1, -2), "b": a.swapaxes(-1, -2) @ upstream[0]}


def _matmul(a: Array, b: Array) -> Array:
    return a @ b if a.dtype.kind == "f" else a.astype(np.int64) @ b.astype(np.int64)


OPS = (
    smooth(
        "sum",
        "x[..., H], *, axis: int = -1, keepdims: bool = False -> [...]",
        lambda x, axis, keepdims: x.sum(axis=axis, keepdims=keepdims),
        _sum_vjp,
        "Σ x along the axis",
        alternatives=({"keepdims": True}, {"axis": 0}),
    ),
    smooth(
        "cumsum",
        "x[..., H], *, axis: int = -1 -> [..., H]",
        lambda x, axis: x.cumsum(axis=axis),
        _cumsum_vjp,
        "the running sum along the axis, each element included",
    ),
    smooth(
        "matmul",
        "a[..., M, K], b[..., K, N] -> [..., M, N]",
        _matmul,
        _matmul_vjp,
        "a @ b",
        rank=0,
        fallback_ranks=(1,),
        cost="M * N * K // 16",
    ),
)
