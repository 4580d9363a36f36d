"""The geometry of the page's plots. Text and colour are left to the templates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_core.sdk.campaigns import Entry

LEFT, RIGHT, TOP, BOTTOM = 62, 428, 10, 170
GAUGE_WIDTH = 120
_CEILING = 3  # powers of ten of the budget; scores beyond it are drawn at the edge
_COLOURS = {"float32": 0, "float16": 1, "bfloat16": 2}
_OTHER_COLOURS = (3, 4, 5)
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Series:
    dtype: str
    colour: int
    within: str  # SVG path data: a dot for each case within its budget
    over: str  # a cross for each of the others


@dataclass(frozen=True)
class Scatter:
    series: Sequence[Series]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    budget_y: float


@dataclass(frozen=True)
class Heatmap:
    rows: int
    columns: int
    paths: Mapping[str, str]  # level to SVG path data
    last_row: int
    last_column: int

    @property
    def height(self) -> int:
        return min(max(self.rows * 12, 36), BOTTOM - TOP)


def figures(entry: Entry) -> Mapping[str, Any]:
    """A run that was not gauged, as none of an earlier release was, has only its scores."""
    return entry.budget_used or entry.scores


def is_ungauged(entry: Entry) -> bool:
    return bool(entry.scores) and not entry.budget_used


def worst_score(entry: Entry) -> float | None:
    return max((float(score) for each in figures(entry).values() for score in each["scores"]), default=None)


def times(score: float) -> str:
    if score <= 1:
        return "under 1%" if score < 0.01 else f"{score:.0%}"
    return "not finite" if math.isinf(score) else f"{score:,.0f}×" if 100 <= score < 1e6 else f"{score:.3g}×"


def gauge(score: float) -> float:
    """The length of a bar on which the budget lies halfway."""
    return round(max(2.0, (min(score, 1) + _decades(score, _CEILING)) * GAUGE_WIDTH / 2), 1)


def scatter(entry: Entry) -> Scatter | None:
    if (worst := worst_score(entry)) is None:
        return None
    # Linear within the budget, so that a quarter of it looks like a quarter, and logarithmic beyond.
    ceiling, within_share = (_CEILING, 0.5) if worst > 10 else (1, 0.75)
    decades = max(
        1, math.ceil(math.log10(max(1, *(n for each in figures(entry).values() for n in each["elements"]))))
    )

    def x(elements: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log10(max(elements, 1)) / decades, 1)

    def y(score: float) -> float:
        height = within_share * min(score, 1) + (1 - within_share) * _decades(score, ceiling)
        return round(BOTTOM - (BOTTOM - TOP) * height, 1)

    series, spare = [], itertools.cycle(_OTHER_COLOURS)
    for dtype, each in figures(entry).items():
        points = [(x(n), float(score)) for n, score in zip(each["elements"], each["scores"], strict=True)]
        within = "".join(f"M{at:g} {y(score):g}h0" for at, score in points if score <= 1)
        over = "".join(f"M{at:g} {y(score):g}m-3-3l6 6m0-6l-6 6" for at, score in points if score > 1)
        series.append(Series(dtype, _COLOURS[dtype] if dtype in _COLOURS else next(spare), within, over))
    beyond = [(y(10**n), f"{'≥ ' * (n == _CEILING)}{10**n}×") for n in range(1, ceiling + 1)]
    return Scatter(
        series,
        [
            (x(10**n), f"{10**n:,}" if n < 4 else "10" + str(n).translate(_SUPERSCRIPTS))
            for n in range(decades + 1)
        ],
        [*((y(share), f"{share:.0%}") for share in (0, 0.5, 1)), *beyond],
        y(1),
    )


def heatmap(error_map: Mapping[str, Any]) -> Heatmap:
    paths: dict[str, str] = {}
    for row, cells in enumerate(error_map["rows"]):
        column = 0
        for level, run in itertools.groupby(cells):
            width = len(list(run))
            paths[level] = paths.get(level, "") + f"M{column} {row}h{width}v1h-{width}z"
            column += width
    *leading, last = error_map["shape"] or [1]
    rows = error_map["rows"]
    return Heatmap(len(rows), len(rows[0]), dict(sorted(paths.items())), math.prod(leading) - 1, last - 1)


def _decades(score: float, ceiling: int) -> float:
    """From 0 at the budget to 1 at the ceiling, on a logarithmic scale."""
    return min(math.log10(max(score, 1)) / ceiling, 1)
