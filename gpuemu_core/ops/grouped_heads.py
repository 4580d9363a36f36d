"""The arithmetic of attention with fewer key heads than query heads. Arrays are [..., heads, length, D]."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gpuemu_core.base.errors import Undefined
from gpuemu_core.ops.conventions import choose
from gpuemu_core.ops.define import Array


@dataclass(frozen=True)
class Attention:
    """One choice of conventions. Kernels spell "off" as None, 0 or −1."""

    scale: float | None = None
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    align: str = "bottom_right"
    window_counts: str = "all"

    def forward(self, q: Array, k: Array, v: Array, mask: Array = None) -> Array:
        """A query that sees no key gets NaN, and so is not judged: libraries give NaN, 0 or a mean."""
        if not k.shape[-2]:
            return np.full((*q.shape[:-1], v.shape[-1]), np.nan, q.dtype)
        return self._forward(q, k, v, mask)[0]

    def backward(
        self, upstream: Array, q: Array, k: Array, v: Array, mask: Array = None
    ) -> tuple[Array, ...]:
        if not k.shape[-2]:
            return np.full_like(q, np.nan), k, v
        # As flash kernels do it: from a saved output and logsumexp, and scores that are computed again.
        # The two need not round alike, and so the difference comes into the budget.
        output, normaliser = self._forward(q, k, v, mask)
        scores = self._scores(q, k)
        slope = self._scale(q) * (1 - (scores / self._cap) ** 2 if self._cap else 1)
        scores = self._hide(scores, mask)
        scores -= normaliser
        probabilities = np.exp(scores, out=scores)
        centre = (upstream * output).sum(axis=-1, keepdims=True)
        of_scores = upstream @ _per_query_head(v, q).swapaxes(-1, -2)
        of_scores -= centre
        of_scores *= probabilities
        of_scores *= slope
        return (
            of_scores @ _per_query_head(k, q),
            _sum_groups(of_scores.swapaxes(-1, -2) @ q, k),
            _sum_groups(probabilities.swapaxes(-1, -2) @ upstream, v),
        )

    @property
    def _cap(self) -> float:
        return max(self.softcap or 0.0, 0.0)

    def _scale(self, q: Array) -> float:
        return 1 / math.sqrt(q.shape[-1]) if self.scale is None else self.scale

    def _scores(self, q: Array, k: Array) -> Array:
        scores = (q * self._scale(q)) @ _per_query_head(k, q).swapaxes(-1, -2)
        return self._cap * np.tanh(scores / self._cap) if self._cap else scores

    def _forward(self, q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, Array]:
        scores = self._hide(self._scores(q, k), mask)
        top = scores.max(axis=-1, keepdims=True)
        scores -= top
        weights = np.exp(scores, out=scores)
        total = weights.sum(axis=-1, keepdims=True)
        return weights @ _per_query_head(v, q) / total, top + np.log(total)

    def _hide(self, scores: Array, mask: Array) -> Array:
        """In place, since the oracle's time goes into this square."""
        for each in (self._visible(*scores.shape[-2:]), mask):
            if each is not None:
                # Added, not selected: a NaN in a hidden key then spreads, as in many correct kernels.
                scores += each if each.dtype.kind == "f" else np.where(each, 0, -np.inf)
        return scores

    def _visible(self, queries: int, keys: int) -> Array:
        own = choose("window_counts", self.window_counts, {"all": 0, "earlier": 1})
        width = 0 if self.window is None else max(self.window + own, 0)
        if not self.causal:
            if 0 < width < max(queries, keys):
                raise Undefined("libraries differ on what a window hides when attention is not causal")
            return None
        shift = choose("align", self.align, {"bottom_right": keys - queries, "top_left": 0})
        visible = np.tri(queries, keys, shift, dtype=bool)
        return visible & ~np.tri(queries, keys, shift - width, dtype=bool) if width else visible


def _per_query_head(values: Array, q: Array) -> Array:
    group, rest = divmod(q.shape[-3], values.shape[-3])
    if rest:
        raise Undefined(f"{q.shape[-3]} query heads cannot share {values.shape[-3]} key heads evenly")
    return values if group == 1 else values.repeat(group, axis=-3)


def _sum_groups(gradient: Array, like: Array) -> Array:
    group = gradient.shape[-3] // like.shape[-3]
    return gradient.reshape(*like.shape[:-2], group, *like.shape[-2:]).sum(axis=-3)
