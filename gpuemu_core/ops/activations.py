"""Elementwise ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuemu_core.model.op import Op
from gpuemu_core.ops.define import Array, Gradients, builtin, smooth

_GELU_TANH_SCALE, _GELU_TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def _silu_slope(x: Array) -> Array:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _uses_tanh(approximate: str | bool) -> bool:
    if approximate not in ("none", "erf", "tanh", True, False):
        raise ValueError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return approximate in ("tanh", True)


def _normal_cdf(x: Array) -> Array:
    from scipy.special import ndtr  # It is slow to load, and every command lists the ops.

    return np.asarray(ndtr(np.asarray(x, np.float64)), dtype=x.dtype)


def _gelu_tanh(x: Array) -> Array:
    return np.tanh(_GELU_TANH_SCALE * (x + _GELU_TANH_CUBIC * x * x * x))


def _gelu(x: Array, *, approximate: str | bool) -> Array:
    return 0.5 * x * (1 + _gelu_tanh(x)) if _uses_tanh(approximate) else x * _normal_cdf(x)


def _gelu_slope(x: Array, *, approximate: str | bool) -> Array:
    if not _uses_tanh(approximate):
        return _normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    tanh = _gelu_tanh(x)
    return 0.5 * (1 + tanh + x * (1 - tanh * tanh) * _GELU_TANH_SCALE * (1 + 3 * _GELU_TANH_CUBIC * x * x))


def swiglu_vjp(upstream: tuple[Array], gate: Array, up: Array) -> Gradients:
    return {"gate": upstream[0] * up * _silu_slope(gate), "up": upstream[0] * silu(gate)}


def _unary(
    name: str,
    function: Callable[..., Array],
    slope: Callable[..., Array],
    summary: str,
    conventions: str = "",
    **options: Any,
) -> Op:
    def vjp(upstream: tuple[Array], x: Array, **chosen: Any) -> Gradients:
        return {"x": upstream[0] * slope(x, **chosen)}

    signature = f"x[..., H]{', *, ' * bool(conventions)}{conventions} -> [..., H]"
    return builtin(name, signature, function, vjp, summary, fallback_ranks=(0, 2), **options)


OPS = (
    _unary(
        "gelu",
        _gelu,
        _gelu_slope,
        "x·Φ(x), by erf",
        "approximate: str = 'none'",
        alternatives=({"approximate": "tanh"},),
        is_smooth=True,
    ),
    _unary(
        "gelu_tanh",
        _gelu,
        _gelu_slope,
        "GELU by its tanh approximation",
        "approximate: str = 'tanh'",
        alternatives=({"approximate": "none"},),
        is_smooth=True,
    ),
    _unary("silu", silu, _silu_slope, "x·sigmoid(x)", is_smooth=True),
    smooth(
        "swiglu",
        "gate[..., H], up[..., H] -> [..., H]",
        lambda gate, up: silu(gate) * up,
        swiglu_vjp,
        "silu(gate)·up",
    ),
    _unary("relu", lambda x: np.maximum(x, 0), lambda x: x > 0, "max(x, 0)"),
    _unary(
        "leaky_relu",
        lambda x, negative_slope: np.where(x > 0, x, negative_slope * x),
        lambda x, negative_slope: np.where(x > 0, 1, negative_slope),
        "x if x > 0, else negative_slope·x",
        "negative_slope: float = 0.01",
        domains={"negative_slope": [0.01, 0.1, 0.2, 0.3]},
        alternatives=({"negative_slope": 0.1}, {"negative_slope": 0.2}),
    ),
    _unary(
        "elu",
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
        "x if x > 0, else alpha·(exp(x) − 1)",
        "alpha: float = 1.0",
        domains={"alpha": [0.5, 1.0, 1.5]},
    ),
    _unary("sigmoid", sigmoid, lambda x: sigmoid(x) * (1 - sigmoid(x)), "1 / (1 + exp(−x))", is_smooth=True),
    _unary("tanh", np.tanh, lambda x: 1 - np.tanh(x) ** 2, "tanh(x)", is_smooth=True),
)
