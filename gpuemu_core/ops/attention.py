"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math

import numpy as np

from gpuemu_core.base.errors import Undefined
from gpuemu_core.model.domains import Between
from gpuemu_core.model.op import Op
from gpuemu_core.ops.define import Array, Gradients, smooth
from gpuemu_core.ops.grouped_heads import Attention

# Scores then reach several hundred, which overflows a naive exp, yet rounding does not pick the winner.
QUERY_OR_KEY = Between(peak=12.0)
HEAD_SIZES = [16, 32, 64, 128]
SCALES = [0.05, 0.125, 0.3]
_SCORES_AT_ONCE, _FEWEST_QUERIES = 2**16, 48
_LEAST_FLOAT32_SCORE = -64.0


def _scale(q: Array, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


@functools.lru_cache(maxsize=4)
def _hidden(queries: int, keys: int) -> np.ndarray:
    return ~np.tri(queries, keys, dtype=bool)


def _require_aligned(q: Array, k: Array, causal: bool) -> None:
    if causal and q.shape[-2] != k.shape[-2]:
        raise Undefined("libraries align a causal mask differently when q and k differ in length")


def _attention(q: Array, k: Array, v: Array, *, scale: float | None, causal: bool) -> Array:
    """A few queries at a time and in place, since the oracle's time goes into the square of scores."""
    _require_aligned(q, k, causal)
    q, keys, length = q * _scale(q, scale), k.swapaxes(-1, -2), k.shape[-2]
    step = max(_FEWEST_QUERIES, _SCORES_AT_ONCE // max(1, math.prod(k.shape[:-1])))
    # A NaN in a hidden key or value spreads, as it does in many correct kernels.
    skips_hidden = causal and q.shape[-2] > step and np.isfinite(k).all() and np.isfinite(v).all()
    parts = []
    for start in range(0, max(1, q.shape[-2]), step):
        stop = start + step if skips_hidden else length
        scores = q[..., start : start + step, :] @ keys[..., :stop]
        if causal:
            late = np.asarray(scores)[..., start:]
            np.copyto(late, late * 0 - np.inf, where=_hidden(*late.shape[-2:]))
        scores -= scores.max(axis=-1, keepdims=True, initial=-np.inf)
        if scores.dtype == np.float32:  # Subnormal weights would make the product many times slower.
            np.maximum(scores, _LEAST_FLOAT32_SCORE, out=scores)
        np.exp(scores, out=scores)
        parts.append(scores @ v[..., :stop, :] / scores.sum(axis=-1, keepdims=True))
    return np.concatenate(parts, axis=-2)


def _attention_vjp(
    upstream: tuple[Array], q: Array, k: Array, v: Array, *, scale: float | None, causal: bool
) -> Gradients:
    _require_aligned(q, k, causal)
    found = Attention(scale, causal).backward(*(x[..., None, :, :] for x in (upstream[0], q, k, v)))
    return {name: gradient[..., 0, :, :] for name, gradient in zip("qkv", found, strict=True)}


def _heads_first(*arrays: Array) -> list[Array]:
    return [x.swapaxes(1, 2) for x in arrays]


def _attention_bshd(q: Array, k: Array, v: Array, *, scale: float | None, causal: bool) -> Array:
    return _attention(*_heads_first(q, k, v), scale=scale, causal=causal).swapaxes(1, 2)


def _attention_bshd_vjp(
    upstream: tuple[Array], q: Array, k: Array, v: Array, *, scale: float | None, causal: bool
) -> Gradients:
    flowing, *inputs = _heads_first(upstream[0], q, k, v)
    found = _attention_vjp((flowing,), *inputs, scale=scale, causal=causal)
    return {name: gradient.swapaxes(1, 2) for name, gradient in found.items()}


def _define(name: str, summary: str, *, causal: bool = False) -> Op:
    return smooth(
        name,
        f"q[..., M, D], k[..., N, D], v[..., N, D], *, scale: float = None, causal: bool = {causal} -> [..., M, D]",
        _attention,
        _attention_vjp,
        summary,
        dims={"D": HEAD_SIZES},
        constraints=["M == N"],
        cost="M * N",
        domains={"q": QUERY_OR_KEY, "k": QUERY_OR_KEY, "scale": SCALES, "causal": [not causal]},
        alternatives=({"causal": not causal},),
    )


OPS = (
    _define("attention", "softmax(q·kᵀ·scale)·v; scale None is 1/√D"),
    _define("flash_attention", "the same function as attention"),
    _define("causal_attention", "attention in which a query sees keys up to its own position", causal=True),
    smooth(
        "attention_bshd",
        "q[B, M, H, D], k[B, N, H, D], v[B, N, H, D], *, scale: float = None, causal: bool = False -> [B, M, H, D]",
        _attention_bshd,
        _attention_bshd_vjp,
        "attention with the sequence before the heads",
        dims={"B": range(1, 5), "H": range(1, 9), "D": HEAD_SIZES},
        constraints=["M == N"],
        cost="B * H * M * N",
        domains={"q": QUERY_OR_KEY, "k": QUERY_OR_KEY, "scale": SCALES, "causal": [True]},
        alternatives=({"causal": True},),
    ),
)
