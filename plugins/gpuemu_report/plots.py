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
_FLOOR, _CEILING = -3, 3  # powers of ten of the budget; scores beyond them are drawn at the edge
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


def worst_score(entry: Entry) -> float | None:
    return max((float(score) for each in entry.scores.values() for score in each["scores"]), default=None)


def times(score: float) -> str:
    return "not finite" if math.isinf(score) else f"{score:,.0f}×" if 100 <= score < 1e6 else f"{score:.3g}×"


def gauge(score: float) -> float:
    """The length of a bar on which the budget lies halfway."""
    return round(max(2.0, _height(score, _CEILING) * GAUGE_WIDTH), 1)


def scatter(entry: Entry) -> Scatter | None:
    if (worst := worst_score(entry)) is None:
        return None
    ceiling = _CEILING if worst > 10 else 1
    decades = max(
        1, math.ceil(math.log10(max(1, *(n for each in entry.scores.values() for n in each["elements"]))))
    )

    def x(elements: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log10(max(elements, 1)) / decades, 1)

    def y(score: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * _height(score, ceiling), 1)

    series, spare = [], itertools.cycle(_OTHER_COLOURS)
    for dtype, each in entry.scores.items():
        points = [(x(n), float(score)) for n, score in zip(each["elements"], each["scores"], strict=True)]
        within = "".join(f"M{at:g} {y(score):g}h0" for at, score in points if score <= 1)
        over = "".join(f"M{at:g} {y(score):g}m-3-3l6 6m0-6l-6 6" for at, score in points if score > 1)
        series.append(Series(dtype, _COLOURS[dtype] if dtype in _COLOURS else next(spare), within, over))
    edges = {_FLOOR: "≤ ", _CEILING: "≥ "}
    return Scatter(
        series,
        [
            (x(10**n), f"{10**n:,}" if n < 4 else "10" + str(n).translate(_SUPERSCRIPTS))
            for n in range(decades + 1)
        ],
        [(y(10.0**n), f"{edges.get(n, '')}{10.0**n:g}×") for n in range(_FLOOR, ceiling + 1)],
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


def _height(score: float, ceiling: int) -> float:
    """From 0 to 1, on a logarithmic scale."""
    return (math.log10(min(max(score, 10.0**_FLOOR), 10.0**ceiling)) - _FLOOR) / (ceiling - _FLOOR)
