"""The other layers of a language model: embedding, fused residual norm, gate and loss."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuemu_core.base.errors import Undefined
from gpuemu_core.model.op import Op
from gpuemu_core.model.structured import Indices
from gpuemu_core.ops.activations import silu, swiglu_vjp
from gpuemu_core.ops.conventions import choose, within
from gpuemu_core.ops.define import Array, Gradients, builtin
from gpuemu_core.ops.normalisations import rmsnorm, rmsnorm_vjp

_USUAL_IGNORE_INDEX = -100


def _embedding(ids: Array, weight: Array, *, padding_idx: int | None = None) -> Array:
    return weight[within("ids", ids, len(weight))]


def _embedding_vjp(
    upstream: tuple[Array], ids: Array, weight: Array, *, padding_idx: int | None = None
) -> Gradients:
    gradient = np.zeros(weight.shape, weight.dtype)
    np.add.at(gradient, within("ids", ids, len(weight)), np.asarray(upstream[0]))
    if padding_idx is not None:
        gradient[padding_idx] = 0
    return {"weight": gradient}


def _add_rmsnorm(x: Array, residual: Array, w: Array, **conventions: float) -> tuple[Array, Array]:
    total = x + residual
    return rmsnorm(total, w, **conventions), total


def _add_rmsnorm_vjp(
    upstream: tuple[Array, Array], x: Array, residual: Array, w: Array, **conventions: float
) -> Gradients:
    inner = rmsnorm_vjp(upstream[:1], x + residual, w, **conventions)
    through = inner["x"] + upstream[1]
    return {"x": through, "residual": through, "w": inner["w"]}


def _silu_and_mul(x: Array) -> Array:
    gate, up = np.split(x, 2, axis=-1)
    return silu(gate) * up


def _silu_and_mul_vjp(upstream: tuple[Array], x: Array) -> Gradients:
    halves = swiglu_vjp(upstream, *np.split(x, 2, axis=-1))
    return {"x": np.concatenate([halves["gate"], halves["up"]], axis=-1)}


def _targets(logits: Array, target: Array, ignore_index: int | None) -> tuple[Array, Array]:
    """Which rows count, and where each row's class is."""
    counted = np.asarray(target) != (_USUAL_IGNORE_INDEX if ignore_index is None else ignore_index)
    return counted, (np.arange(len(logits)), within("target", np.where(counted, target, 0), logits.shape[1]))


def _divisor(reduction: str, counted: Array) -> int:
    if reduction == "mean" and not counted.any():
        raise Undefined("every target is ignored, and libraries give NaN or 0 for the mean of no losses")
    return choose("reduction", reduction, {"mean": int(counted.sum()), "sum": 1, "none": 1})


def _normaliser(logits: Array) -> Array:
    """Kernels form the logsumexp and subtract it, so its rounding belongs in the budget."""
    top = logits.max(axis=-1)
    return np.log(np.exp(logits - top[:, None]).sum(axis=-1)) + top


def _cross_entropy(
    logits: Array, target: Array, *, ignore_index: int | None, reduction: str, label_smoothing: float
) -> Array:
    counted, chosen = _targets(logits, target, ignore_index)
    total = _normaliser(logits)
    losses = total - logits[chosen]
    if label_smoothing:
        uniform = total - logits.sum(axis=-1) / logits.shape[1]
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    # A NaN in an ignored row spreads, as it does in PyTorch's gradient, and so is not judged.
    losses = np.where(counted, losses, 0 * total)
    return losses if reduction == "none" else losses.sum() / _divisor(reduction, counted)


def _cross_entropy_vjp(
    upstream: tuple[Array],
    logits: Array,
    target: Array,
    *,
    ignore_index: int | None,
    reduction: str,
    label_smoothing: float,
) -> Gradients:
    counted, chosen = _targets(logits, target, ignore_index)
    slopes = np.exp(logits - _normaliser(logits)[:, None]) - label_smoothing / logits.shape[1]
    slopes[chosen] -= 1 - label_smoothing
    flowing = upstream[0].reshape(-1, 1) / _divisor(reduction, counted)
    return {"logits": counted[:, None] * slopes * flowing}


def _define_add_rmsnorm(name: str, outputs: str, vjp: Any, summary: str) -> Op:
    return builtin(
        name,
        f"x[..., H], residual[..., H], w[H], *, eps: float = 1e-6, offset: float = 0.0 -> {outputs}",
        _add_rmsnorm,
        vjp,
        summary,
        cost="16 * H",
        domains={"eps": [1e-6, 1e-5, 1e-3]},
        alternatives=({"eps": 1e-5}, {"eps": 1e-8}, {"offset": 1.0}),
    )


_IDS = "ids[..., N]: int64 | int32"
_TABLE: dict[str, Any] = {"rank": 0, "fallback_ranks": (1,), "cost": "8 * (N + V) * H"}

OPS = (
    builtin(
        "embedding",
        f"{_IDS}, weight[V, H], *, padding_idx: int = None -> [..., N, H]",
        _embedding,
        _embedding_vjp,
        "weight[ids]; row padding_idx gets no gradient",
        domains={"ids": Indices("V"), "padding_idx": [0]},
        **_TABLE,
    ),
    builtin(
        "embedding_lookup",
        f"weight[V, H], {_IDS} -> [..., N, H]",
        lambda weight, ids: _embedding(ids, weight),
        lambda upstream, weight, ids: _embedding_vjp(upstream, ids, weight),
        "embedding with the table first",
        domains={"ids": Indices("V")},
        **_TABLE,
    ),
    _define_add_rmsnorm(
        "fused_add_rmsnorm",
        "y[..., H], total[..., H]: T | float32",
        _add_rmsnorm_vjp,
        "rmsnorm(x + residual), and that sum",
    ),
    _define_add_rmsnorm(
        "fused_add_rmsnorm_inplace", "x, residual", None, "fused_add_rmsnorm written over x and residual"
    ),
    builtin(
        "silu_and_mul",
        "x[..., 2 * H] -> [..., H]",
        _silu_and_mul,
        _silu_and_mul_vjp,
        "swiglu of the two halves of the last axis",
        cost="16 * H",
    ),
    builtin(
        "cross_entropy",
        "logits[N, V], target[N]: int64 | int32,"
        " *, ignore_index: int = None, reduction: str = 'mean', label_smoothing: float = 0.0"
        " -> loss[N]: T | float32",
        _cross_entropy,
        _cross_entropy_vjp,
        "−log softmax(logits)[target], averaged over the rows whose target is not ignore_index",
        aliases={"ignore_index": ("ignored_index", "ignore_idx"), "label_smoothing": ("smoothing",)},
        alternatives=({"reduction": "none"}, {"reduction": "sum"}),
        constraints=["V >= 2"],
        cost="4 * N * V",
        domains={
            "target": Indices("V", ignore="ignore_index"),
            "ignore_index": [_USUAL_IGNORE_INDEX, -1, 0],
            "reduction": ["mean", "sum", "none"],
            "label_smoothing": [0.0, 0.1],
        },
    ),
)
