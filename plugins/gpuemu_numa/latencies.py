"""A load's latency file, read as a distribution in milliseconds."""

from __future__ import annotations

import bisect
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.sdk.basics import Amount, UsageError, located, read_text
from gpuemu_numa import hdr, tables
from gpuemu_numa.units import MILLISECONDS, UNITS, unit_in, unit_named

MAX_BYTES = 64 << 20
PER_MILLE = {"p50": 500, "p99": 990, "p99.9": 999}
# With fewer samples above it than this, a percentile is little more than the maximum.
_SAMPLES_ABOVE = 5
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_GROUPED = re.compile(r"\+?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPED_BY_POINTS = re.compile(r"\+?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
_SPACING = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")


@dataclass(frozen=True)
class Percentile:
    ms: Amount
    step_ms: Amount  # the finest difference that the file shows near this value


@dataclass(frozen=True)
class Latencies:
    samples: int
    percentiles: dict[str, Percentile]  # only those that have enough samples


def samples_needed(name: str) -> int:
    return _SAMPLES_ABOVE * 1000 // (1000 - PER_MILLE[name])


def read_latencies(path: Path, unit: str | None = None, column: str | None = None) -> Latencies:
    return summarise(read_counts(path, unit, column))


def read_counts(path: Path, unit: str | None = None, column: str | None = None) -> Counter[float]:
    """How often each latency occurs, in milliseconds."""
    unit = None if unit is None else unit_named(unit)
    text = _COLOURS.sub("", read_text(path, MAX_BYTES))
    with located(path):
        if hdr.is_log(text):
            if unit is None:
                raise UsageError("an HdrHistogram log does not state its unit; pass --unit ns, us, ms or s")
            logged = hdr.read_log(unicodedata.normalize("NFKC", tables.without_pasted(text)), column)
            counts = Counter({v * MILLISECONDS[unit]: n for v, n in logged.items()})
        else:
            counts = _milliseconds(tables.read_column(text, column), unit)
        if not counts:
            raise UsageError("it holds no latencies")
    return counts


def summarise(counts: Mapping[float, int]) -> Latencies:
    """Nearest-rank percentiles, so that samples and their histogram give the same answer."""
    values = sorted(counts)
    ranks = list(itertools.accumulate(counts[value] for value in values))
    percentiles = {}
    for name, share in PER_MILLE.items():
        if ranks[-1] >= samples_needed(name):
            index = bisect.bisect_left(ranks, -(-ranks[-1] * share // 1000))
            near = values[max(0, index - 20) : index + 21]
            step = min((high - low for low, high in itertools.pairwise(near)), default=values[index])
            percentiles[name] = Percentile(values[index], step)
    return Latencies(ranks[-1], percentiles)


def _milliseconds(column: tables.Column, unit: str | None) -> Counter[float]:
    stated = unit_in(column.name)
    if unit and stated and unit != stated:
        raise UsageError(f"the header {column.name!r} says {stated}, but --unit says {unit}")
    if (known := unit or stated) and (plain := _plain_numbers(column.counts, MILLISECONDS[known])):
        return plain
    parts = {}
    for cell in column.counts:
        match = tables.NUMBER.fullmatch(cell)
        if not match or (match["unit"] and match["unit"].lower() not in UNITS):
            what = f"{cell[:40]!r} is not a latency" if cell else "the latency is missing"
            raise UsageError(f"{column.place(cell)}: {what}; a run's samples are never dropped in silence")
        parts[cell] = _SPACING.sub("", match["number"]), UNITS.get((match["unit"] or "").lower())
    decimal_comma = _has_decimal_comma({number: cell for cell, (number, _) in parts.items()}, column)
    counts: Counter[float] = Counter()
    for cell, (number, suffix) in parts.items():
        scale = suffix or unit or stated
        if scale is None:
            raise UsageError("it does not state its unit; pass --unit ns, us, ms or s")
        value = _value(number, decimal_comma) * MILLISECONDS[scale]
        if not 0 <= value < math.inf:
            raise UsageError(f"{column.place(cell)}: {cell[:40]!r} is not a latency of zero or more")
        counts[value] += column.counts[cell]
    return counts


def _plain_numbers(cells: Mapping[str, int], scale: float) -> Counter[float] | None:
    """The usual file, quickly. None leaves other spellings, and all complaints, to the careful reading."""
    counts: dict[float, int] = {}
    try:
        for cell, count in cells.items():
            if not 0 <= (value := float(cell) * scale) < math.inf:
                return None
            counts[value] = counts.get(value, 0) + count
    except ValueError:
        return None
    return Counter(counts)


def _has_decimal_comma(cells: Mapping[str, str], column: tables.Column) -> bool:
    """Decided once for the whole column, by the values that can be read only one way."""
    with_comma = [number for number in cells if "," in number]
    if any(not _GROUPED.fullmatch(number) for number in with_comma):
        return True
    if with_comma and not any("." in number or number.count(",") > 1 for number in cells):
        cell = cells[with_comma[0]]
        raise UsageError(
            f"{column.place(cell)}: the comma in {cell!r} could mark decimals or thousands; "
            "write a decimal point and no thousands separator"
        )
    return any(number.count(".") > 1 and _GROUPED_BY_POINTS.fullmatch(number) for number in cells)


def _value(number: str, decimal_comma: bool) -> float:
    if not decimal_comma:
        number = number.replace(",", "")
    elif "." not in number or _GROUPED_BY_POINTS.fullmatch(number):
        number = number.replace(".", "").replace(",", ".")
    else:
        return math.nan  # a decimal point among decimal commas
    try:
        return float(number)
    except ValueError:
        return math.nan
