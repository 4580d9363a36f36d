"""Judging sampled tokens: each must be allowed, and together they must be as frequent as they should be.

Ties and rounding leave the kept set open between the tokens that are `sure` and those that are `possible`,
so each event has a range of probabilities. Rows are sampled independently but need not be alike:
Hoeffding's bound (1963, theorem 1) holds for their count, with the mean of their probabilities.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.ops.define import Array

# For one case, over all its events and both directions.
FALSE_ALARM_CHANCE = 1e-10
# This many rows can show that a third of the probability gets every sample. Fewer show too little.
_FEWEST_ROWS = 32
_BINS = 16


@dataclass(frozen=True)
class Filtered:
    """The rows that can be judged. Columns are in falling order of probability."""

    rows: np.ndarray  # their numbers in the batch
    order: np.ndarray  # the token in each column
    weights: np.ndarray  # in proportion to the probabilities
    sure: np.ndarray  # kept under every tie-break and rounding
    possible: np.ndarray  # kept under some
    odds_slack: np.ndarray  # the factor by which rounding may change a ratio of weights
    mass_slack: float  # what rounding may add to a sum of probabilities


def coarsest_unit(values: Array) -> float:
    """The rounding of the narrowest dtype that holds these values, since a kernel may compute in theirs."""
    for name in ("bfloat16", "float16"):
        if np.array_equal(dtypes.widen(dtypes.round_to(values, name)), values, equal_nan=True):
            return dtypes.unit(name)
    return dtypes.FLOAT32_UNIT


def filter_rows(scores: Array, top_k: Array, top_p: Array, unit: float, *, renormalise: bool) -> Filtered:
    """`scores` are log-probabilities up to a constant. `top_k` and `top_p` have one entry for each row."""
    rows = np.flatnonzero(np.isfinite(scores.max(axis=-1, initial=-np.inf)))
    width = scores.shape[1]
    order = np.argsort(-scores[rows], axis=-1)
    ranked = np.take_along_axis(scores[rows], order, -1)
    k = np.where(top_k[rows] > 0, np.minimum(top_k[rows], width), width).astype(np.int64)[:, None]
    p = np.where(top_p[rows] < 1, top_p[rows], np.inf)[:, None]

    def blur(score: Array) -> Array:
        """A score rounds when it is scaled, when the largest is taken from it, and as a probability."""
        size = np.abs(score) + np.abs(score - ranked[:, :1])
        return unit * (2 * np.where(np.isfinite(size), size, 0) + 8)

    odds_slack = np.exp(np.minimum(blur(ranked[:, :1]), 50))
    mass_slack = 4 * unit + dtypes.FLOAT32_UNIT * (16 + width)
    weights = np.exp(ranked - ranked[:, :1])
    before = np.cumsum(weights, axis=-1) - weights

    def rivals(count: Array) -> tuple[Array, Array]:
        """The tokens in any choice of the best `count`, and those in some."""
        last = np.take_along_axis(ranked, count - 1, -1)
        following = np.where(count < width, np.take_along_axis(ranked, count % width, -1), -np.inf)
        return ranked > following + blur(last), (ranked >= last - blur(last)) & (ranked > -np.inf)

    def nucleus(total: Array, side: int) -> Array:
        limit = (p + side * (mass_slack + (odds_slack - 1) * np.maximum(p * (1 - p), 0))) * total
        return np.clip((before <= limit).sum(axis=-1, keepdims=True), 1, k)

    # Some kernels keep exactly k tokens and some keep every tie, which changes what top-p is a share of.
    least = most = weights.sum(axis=-1, keepdims=True)
    if renormalise:
        least = np.take_along_axis(before + weights, k - 1, -1)
        most = (weights * rivals(k)[1]).sum(axis=-1, keepdims=True)
    sure, possible = rivals(nucleus(least, -1))[0], rivals(nucleus(most, 1))[1]
    return Filtered(rows, order, weights, sure, possible, odds_slack, mass_slack)


def check_support(filtered: Filtered, tokens: Array) -> str | bool | None:
    """None if every token was allowed anyway."""
    tokens, width = tokens[filtered.rows], filtered.order.shape[1]
    allowed = ((filtered.order == tokens[:, None]) & filtered.possible).any(axis=-1)
    if allowed.all():
        return None if filtered.possible.all() else True
    at = int(np.argmin(allowed))
    start = f"{int((~allowed).sum())} of {len(tokens)} rows: row {filtered.rows[at]} gives token {tokens[at]}"
    if not 0 <= tokens[at] < width:
        return f"{start}, which is not from 0 to {width - 1}"
    rank = int(np.argmax(filtered.order[at] == tokens[at])) + 1
    return f"{start}, number {rank} by probability, where at most {filtered.possible[at].sum()} may be kept"


def check_frequencies(filtered: Filtered, tokens: Array) -> str | bool | None:
    """None if there are too few rows to tell. The tokens must have passed `check_support`."""
    count = len(filtered.rows)
    if count < _FEWEST_ROWS:
        return None
    column = np.argmax(filtered.order == tokens[filtered.rows, None], axis=-1)
    events = [event for grouping in _groupings(filtered) for event in _events(filtered, column, *grouping)]
    from scipy.special import rel_entr  # On demand: it is slow to load.

    shares, lows, highs = np.array([(seen / count, low, high) for _, seen, low, high in events]).T
    nearest = np.clip(shares, lows, highs)
    surprises = count * (rel_entr(shares, nearest) + rel_entr(1 - shares, 1 - nearest))
    if max(surprises) <= math.log(2 * len(events) / FALSE_ALARM_CHANCE):
        return True
    label, seen, low, high = events[int(np.argmax(surprises))]
    expected = " to ".join(dict.fromkeys(f"{count * share:.0f}" for share in (low, high)))
    return f"{seen} of {count} rows give {label}, where about {expected} should"


def _groupings(filtered: Filtered) -> Iterator[tuple[np.ndarray, list[str], list[str]]]:
    """Ways to bin tokens: each column's bin, names for the bins, and for each run of them from the first."""
    width = filtered.order.shape[1]

    def ranges(starts: np.ndarray, what: str, base: int) -> tuple[list[str], list[str]]:
        ends = [*starts[1:], width]
        own = [f"{what} {start + base} to {end - 1 + base}" for start, end in zip(starts, ends, strict=True)]
        return own, [f"{what} {base} to {end - 1 + base}" for end in ends[:-1]]

    columns = np.arange(width)
    starts = np.unique(np.geomspace(1, width, _BINS).astype(np.int64)) - 1
    yield np.searchsorted(starts, columns, "right")[None] - 1, *ranges(starts, "a token of rank", 1)
    starts = np.unique(np.arange(_BINS) * width // _BINS)
    yield (np.searchsorted(starts, columns, "right") - 1)[filtered.order], *ranges(starts, "a token from", 0)
    # An off-by-one at the edge of the kept set loses this token, whose rank differs from row to row.
    last = columns == filtered.sure.sum(axis=-1, keepdims=True) - 1
    yield (~last).astype(np.int64), ["the least likely token that must be kept", "another token"], []


def _events(
    filtered: Filtered, column: np.ndarray, bins: np.ndarray, names: list[str], runs: list[str]
) -> Iterator[tuple[str, int, float, float]]:
    """Each event's name, how many rows show it, and the range of its mean probability."""
    count, size = len(filtered.rows), len(names)
    cells = np.broadcast_to(bins + size * np.arange(count)[:, None], filtered.weights.shape)
    members = np.concatenate([np.eye(size), np.tri(len(runs), size)]).T

    def masses(kept: np.ndarray) -> tuple[Array, Array]:
        sums = np.bincount(cells.ravel(), (filtered.weights * kept).ravel(), count * size).reshape(
            count, size
        )
        return sums @ members, sums @ (1 - members)

    (sure_in, sure_out), (possible_in, possible_out) = masses(filtered.sure), masses(filtered.possible)
    most = possible_in * filtered.odds_slack
    high = np.where(most > 0, most / (most + sure_out), 0).mean(axis=0) + filtered.mass_slack
    against = possible_out * filtered.odds_slack
    low = np.where(against > 0, sure_in / (sure_in + against), 1).mean(axis=0) - filtered.mass_slack
    seen = np.bincount(cells[np.arange(count), column] % size, minlength=size) @ members
    for at, name in enumerate([*names, *runs]):
        yield name, int(seen[at]), max(float(low[at]), 0.0), min(float(high[at]), 1.0)
