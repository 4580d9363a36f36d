"""Ops that normalise along an axis."""

from __future__ import annotations

import numpy as np

from gpuemu_core.ops.define import Array, Gradients, builtin, smooth, sum_to_last_axis

_EPSILONS = [1e-6, 1e-5, 1e-3]


def _shifted(x: Array, axis: int) -> tuple[Array, Array]:
    top = x.max(axis=axis, keepdims=True)
    # A maximum of +Inf stays: it turns the row to NaN, as it does in any kernel that subtracts it.
    top = np.where(top == -np.inf, 0, top)
    return x - top, top


def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = np.exp(_shifted(x, axis)[0])
    return weights / weights.sum(axis=axis, keepdims=True)


def log_softmax(x: Array, *, axis: int = -1) -> Array:
    # Many kernels round the logsumexp before they subtract it, so that step belongs in the budget.
    return x - _logsumexp(x, axis=axis, keepdims=True)


def _logsumexp(x: Array, *, axis: int, keepdims: bool) -> Array:
    shifted, top = _shifted(x, axis)
    total = np.log(np.exp(shifted).sum(axis=axis, keepdims=True)) + top
    return total if keepdims else total.squeeze(axis)


def softmax_backward(upstream: Array, probabilities: Array, axis: int = -1) -> Array:
    return probabilities * (upstream - (upstream * probabilities).sum(axis=axis, keepdims=True))


def _softmax_vjp(upstream: tuple[Array], x: Array, *, axis: int) -> Gradients:
    return {"x": softmax_backward(upstream[0], softmax(x, axis=axis), axis)}


def _log_softmax_vjp(upstream: tuple[Array], x: Array, *, axis: int) -> Gradients:
    return {"x": upstream[0] - np.exp(log_softmax(x, axis=axis)) * upstream[0].sum(axis=axis, keepdims=True)}


def _logsumexp_vjp(upstream: tuple[Array], x: Array, *, axis: int, keepdims: bool) -> Gradients:
    # Kernels rebuild the weights from the result that they saved, so its rounding belongs in the budget.
    weights = np.exp(x - _logsumexp(x, axis=axis, keepdims=True))
    return {"x": (upstream[0] if keepdims else np.expand_dims(upstream[0], axis)) * weights}


def _row_mean(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True) / x.shape[-1]


def rmsnorm(x: Array, w: Array = None, *, eps: float, offset: float = 0.0) -> Array:
    normalised = x / np.sqrt(_row_mean(x * x) + eps)
    return normalised if w is None else normalised * (w + offset if offset else w)


def rmsnorm_vjp(upstream: tuple[Array], x: Array, w: Array, *, eps: float, offset: float = 0.0) -> Gradients:
    scale = 1 / np.sqrt(_row_mean(x * x) + eps)
    normalised = x * scale
    flowing = upstream[0] if w is None else upstream[0] * (w + offset)
    return {
        "x": scale * (flowing - normalised * _row_mean(flowing * normalised)),
        "w": sum_to_last_axis(upstream[0] * normalised),
    }


def _layernorm(x: Array, w: Array, b: Array, *, eps: float) -> Array:
    scaled = rmsnorm(x - _row_mean(x), w, eps=eps)
    return scaled if b is None else scaled + b


def _layernorm_vjp(upstream: tuple[Array], x: Array, w: Array, b: Array, *, eps: float) -> Gradients:
    inner = rmsnorm_vjp(upstream, x - _row_mean(x), w, eps=eps)
    return {"x": inner["x"] - _row_mean(inner["x"]), "w": inner["w"], "b": sum_to_last_axis(upstream[0])}


def _l2_divisor(x: Array, axis: int, eps: float, eps_mode: str) -> tuple[Array, Array]:
    """What x is divided by, and that divisor's gradient as a multiple of x."""
    squares = (x * x).sum(axis=axis, keepdims=True)
    if eps_mode == "inside":
        return np.sqrt(squares + eps), 1 / np.sqrt(squares + eps)
    norm = np.sqrt(squares)
    if eps_mode == "outside":
        return norm + eps, np.where(norm > 0, 1 / norm, 0)
    if eps_mode == "clamp":
        return np.maximum(norm, eps), np.where(norm > eps, 1 / norm, 0)
    raise ValueError(f"eps_mode is 'clamp', 'inside' or 'outside', not {eps_mode!r}")


def _l2norm(x: Array, *, axis: int, eps: float, eps_mode: str) -> Array:
    return x / _l2_divisor(x, axis, eps, eps_mode)[0]


def _l2norm_vjp(upstream: tuple[Array], x: Array, *, axis: int, eps: float, eps_mode: str) -> Gradients:
    divisor, slope = _l2_divisor(x, axis, eps, eps_mode)
    along = (upstream[0] * x).sum(axis=axis, keepdims=True)
    return {"x": (upstream[0] - x * slope * along / divisor) / divisor}


_ROWWISE = "x[..., H], *, axis: int = -1 -> [..., H]"
_MASKABLE = {"x": "logits"}

OPS = (
    smooth("softmax", _ROWWISE, softmax, _softmax_vjp, "exp(x) / Σ exp(x)", domains=_MASKABLE),
    smooth("log_softmax", _ROWWISE, log_softmax, _log_softmax_vjp, "x − log Σ exp(x)", domains=_MASKABLE),
    smooth(
        "logsumexp",
        "x[..., H], *, axis: int = -1, keepdims: bool = False -> [...]",
        _logsumexp,
        _logsumexp_vjp,
        "log Σ exp(x)",
        domains=_MASKABLE,
        alternatives=({"keepdims": True},),
    ),
    smooth(
        "layernorm",
        "x[..., H], w[H] = None, b[H] = None, *, eps: float = 1e-5 -> [..., H]",
        _layernorm,
        _layernorm_vjp,
        "(x − mean) / √(variance + eps)·w + b, with the variance over n",
        domains={"eps": _EPSILONS},
        alternatives=({"eps": 1e-6}, {"eps": 1e-12}, {"eps": 1e-3}),
    ),
    smooth(
        "rmsnorm",
        "x[..., H], w[H] = None, *, eps: float = 1e-6, offset: float = 0.0 -> [..., H]",
        rmsnorm,
        rmsnorm_vjp,
        "x / √(mean(x²) + eps)·(w + offset)",
        domains={"eps": _EPSILONS},
        alternatives=({"eps": 1e-5}, {"eps": 1e-8}, {"offset": 1.0}),
    ),
    builtin(
        "l2norm",
        "x[..., H], *, axis: int = -1, eps: float = 1e-12, eps_mode: str = 'clamp' -> [..., H]",
        _l2norm,
        _l2norm_vjp,
        "x / max(‖x‖, eps); eps_mode 'inside' is x / √(Σx² + eps), 'outside' x / (‖x‖ + eps)",
        alternatives=(
            {"eps_mode": "inside"},
            {"eps_mode": "outside"},
            {"eps": 1e-6, "eps_mode": "inside"},
            {"eps": 1e-6, "eps_mode": "outside"},
        ),
    ),
)
