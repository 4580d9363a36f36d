"""Rotary position embeddings."""

from __future__ import annotations

from gpuemu_core.base.errors import Undefined
from gpuemu_core.model.structured import Indices
from gpuemu_core.model.structured_values import Cosines, CosinesThenSines, Sines
from gpuemu_core.ops.conventions import within
from gpuemu_core.ops.define import Array, Gradients, smooth

_DIMS = {"D": [16, 32, 64, 80, 96, 128], "Hq": [1, 2, 3, 4, 6, 8], "Hkv": [1, 2, 3, 4]}


def _rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Features past twice the tables' width pass through."""
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise Undefined(f"tables of {pairs} angles are too wide for {x.shape[-1]} features")
    step, gap = (2, 1) if interleaved else (1, pairs)
    first, second = ((..., slice(start, start + step * pairs, step)) for start in (0, gap))
    out = x.copy()
    out[first], out[second] = x[first] * cos - x[second] * sin, x[second] * cos + x[first] * sin
    return out


def _rope(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    length = x.shape[1]
    if len(cos) < length:
        raise Undefined(f"tables of {len(cos)} positions are too short for {length} tokens")
    return _rotate(x, cos[:length, None], sin[:length, None], interleaved)


def _rope_vjp(upstream: tuple[Array], x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Gradients:
    return {"x": _rope(upstream[0], cos, -sin, interleaved=interleaved)}


def _rope_qk(q: Array, k: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    half = q.shape[-1] // 2
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    return _rotate(q, cos, sin, False), _rotate(k, cos, sin, False)


def _rope_qk_vjp(upstream: tuple[Array, Array], q: Array, k: Array, cos: Array, sin: Array) -> Gradients:
    return dict(zip("qk", _rope_qk(*upstream, cos, -sin), strict=True))


def _rope_cached(positions: Array, q: Array, k: Array, cache: Array, *, is_neox: bool) -> tuple[Array, Array]:
    rows, half = cache[within("positions", positions, len(cache)), None], cache.shape[-1] // 2
    cos, sin = rows[..., :half], rows[..., half:]
    return _rotate(q, cos, sin, not is_neox), _rotate(k, cos, sin, not is_neox)


OPS = (
    smooth(
        "rope",
        "x[B, S, H, D], cos[P, R]: T | float32, sin[P, R]: T | float32, *, interleaved: bool = False"
        " -> [B, S, H, D]",
        _rope,
        _rope_vjp,
        "rotate features i and i + R by their position's angle; interleaved pairs 2i with 2i + 1",
        aliases={"interleaved": ("is_interleaved", "rotary_interleaved")},
        alternatives=({"interleaved": True},),
        dims={"D": _DIMS["D"], "R": [size // 2 for size in _DIMS["D"]], "H": range(1, 34), "B": range(1, 9)},
        constraints=["2 * R == D", "P == S"],
        cost="16 * B * S * H * D",
        domains={"cos": Cosines(), "sin": Sines("cos"), "interleaved": [False, True]},
        no_grad=["cos", "sin"],
    ),
    smooth(
        "rope_qk",
        "q[B, Hq, S, D], k[B, Hkv, S, D], cos[C, S, D]: T | float32, sin[C, S, D]: T | float32"
        " -> q_out[B, Hq, S, D], k_out[B, Hkv, S, D]",
        _rope_qk,
        _rope_qk_vjp,
        "x·cos + rotate_half(x)·sin for q and k, with tables whose halves are equal",
        dims={**_DIMS, "B": range(1, 9), "C": 1},
        constraints=["Hq % Hkv == 0"],
        cost="16 * B * S * Hq * D",
        domains={"cos": Cosines(repeated=True), "sin": Sines("cos", repeated=True)},
        no_grad=["cos", "sin"],
    ),
    smooth(
        "rope_cached",
        "positions[T]: int64 | int32, q[T, Hq, D], k[T, Hkv, D], cos_sin_cache[P, R]: T | float32,"
        " *, is_neox: bool = True -> q, k",
        _rope_cached,
        None,
        "rotate q and k in place by the cache's row for each position: cosines, then sines",
        aliases={"is_neox": ("is_neox_style", "neox")},
        alternatives=({"is_neox": False},),
        dims={**_DIMS, "R": _DIMS["D"]},
        constraints=["R == D", "Hq % Hkv == 0"],
        cost="16 * T * Hq * D + 4 * P * R",
        domains={"positions": Indices("P"), "cos_sin_cache": CosinesThenSines(), "is_neox": [False, True]},
    ),
)
