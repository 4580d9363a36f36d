"""Sampling one token for each row, after temperature, top-k and top-p."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.model.domains import Domain, Draw, Logits, OneOf, Probabilities
from gpuemu_core.model.op import Op
from gpuemu_core.ops.conventions import choose
from gpuemu_core.ops.define import Array, builtin
from gpuemu_core.ops.sampling_checks import check_frequencies, check_support, coarsest_unit, filter_rows

_TOP_K = (1, 2, 3, 5, 8, 20, 50)
_TOP_P = (0.3, 0.5, 0.8, 0.9, 0.95, 1.0)
_TEMPERATURES = (0.5, 0.7, 1.0, 1.5)
# Large batches give the frequencies their power; small ones leave room for a real vocabulary.
_BATCHES = [1, 32, 130, 1024, 2048, 4096, 8192]


@dataclass(frozen=True)
class _RepeatedRows(Domain):
    """Often a few rows many times over, so that a bias for or against one token adds up."""

    rows: Domain

    def draw(self, draw: Draw) -> Array:
        count = min(draw.rng.choice((1, 3, draw.shape[0])), draw.shape[0])
        distinct = self.rows.draw(replace(draw, shape=(count, *draw.shape[1:])))
        return distinct[np.arange(draw.shape[0]) % max(count, 1)]


@dataclass(frozen=True)
class _TopK(Domain):
    @property
    def elementwise(self) -> bool:
        return True

    def draw(self, draw: Draw) -> Array:
        return np.minimum(OneOf((*_TOP_K, draw.sizes["V"])).draw(draw), draw.sizes["V"])


def _judge(values: Array, scores: Array, top_k: Array, top_p: Array, filters: str, tokens: Array) -> Any:
    def per_row(given: Array, off: float) -> Array:
        return np.broadcast_to(off if given is None else given, len(scores))

    renormalise = choose("filters", filters, {"top_k_first": True, "joint": False})
    filtered = filter_rows(
        scores, per_row(top_k, 0), per_row(top_p, 1.0), coarsest_unit(values), renormalise=renormalise
    )
    support = check_support(filtered, tokens)
    return support if isinstance(support, str) else check_frequencies(filtered, tokens) or support


def _from_logits(arguments: tuple[Any, ...], tokens: Array) -> Any:
    logits, top_k, top_p, temperature, _, filters = arguments
    if temperature <= 0:
        return _judge(logits, logits, 1, None, filters, tokens)
    return _judge(logits, logits / temperature, top_k, top_p, filters, tokens)


def _from_probabilities(arguments: tuple[Any, ...], tokens: Array) -> Any:
    probabilities, top_k, top_p, _, filters = arguments
    return _judge(probabilities, np.log(probabilities), top_k, top_p, filters, tokens)


def _define(name: str, inputs: str, check: Callable[..., Any], summary: str, **domains: object) -> Op:
    return builtin(
        name,
        f"{inputs}, seed: int = None, filters: str = 'top_k_first' -> tokens[B]: int64 | int32",
        None,
        None,
        summary,
        aliases={"top_k": ("k", "topk"), "top_p": ("p", "topp"), "temperature": ("temp",)},
        alternatives=({"filters": "joint"},),
        dims={"B": _BATCHES},
        constraints=["V >= 2"],
        cost="4 * B * V",
        domains={"top_k": _TopK(), "top_p": list(_TOP_P), "seed": range(2**31), **domains},
        invariants={"sampling": check},
    )


_LOGITS = {"logits": _RepeatedRows(Logits()), "temperature": list(_TEMPERATURES)}
_FILTERS = "*, top_k: int = None, top_p: float = None"

OPS = (
    _define(
        "sampling",
        f"logits[B, V], {_FILTERS}, temperature: float = 1.0",
        _from_logits,
        "a token from softmax(logits / temperature), cut to the top k and then to the top p",
        **_LOGITS,
    ),
    _define(
        "sampling_per_row",
        "logits[B, V], top_k[B]: int32 | int64, top_p[B]: float32, *, temperature: float = 1.0",
        _from_logits,
        "sampling with a k and a p for each row",
        **_LOGITS,
    ),
    _define(
        "sampling_from_probs",
        f"probs[B, V], {_FILTERS}",
        _from_probabilities,
        "sampling from probabilities",
        probs=_RepeatedRows(Probabilities()),
    ),
)
