"""Intervals and tests over runs.

The run is the unit, never the request: requests within a run share its queues and its luck, so resampling
them would claim a precision that a second run does not bear out. Everything is on a log scale, where a
change is a ratio, and placements are compared within rounds, which cancels drift.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpuemu_numa.latencies import Percentile

MIN_ROUNDS = 3
Finding = Literal["better", "worse", "same", "unclear"]


@dataclass(frozen=True)
class Interval:
    """A geometric mean with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Change:
    ratio: Interval
    p_value: float
    finding: Finding
    rounds: int
    resolution: float  # the file's finest step, as a share of the latency


def _p_value(t: float, freedom: int) -> float:
    from scipy.special import stdtr  # slow to import

    return 2 * float(stdtr(freedom, -t))


def _half_width(error: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975)) * error


def estimate(runs: Sequence[Percentile]) -> Interval | None:
    if len(runs) < MIN_ROUNDS or not all(run.ms > 0 for run in runs):
        return None
    mean, error = _mean_and_error([math.log(run.ms) for run in runs])
    return _interval(mean, _half_width(error, len(runs) - 1))


def compare(pairs: Sequence[tuple[Percentile, Percentile]], alpha: float, margin: float) -> Change | None:
    """The second of each pair against the first. A change within `margin`, a share, counts as none."""
    if len(pairs) < MIN_ROUNDS or not all(run.ms > 0 for pair in pairs for run in pair):
        return None
    mean, error = _mean_and_error([math.log(after.ms) - math.log(before.ms) for before, after in pairs])
    # Rounding in the file does not average out: at 2 ms in whole milliseconds, every run agrees and
    # a 20% shift is invisible. So one step of doubt is added however many rounds there are.
    resolution = sum(min(run.step_ms / run.ms for run in pair) for pair in pairs) / len(pairs)
    doubt = math.log1p(resolution)
    beyond = abs(mean) - doubt
    p_value = 1.0 if beyond < 1e-12 else _p_value(beyond / error, len(pairs) - 1) if error else 0.0
    ratio = _interval(mean, _half_width(error, len(pairs) - 1) + doubt)
    finding: Finding = "unclear"
    if 1 - margin < ratio.low and ratio.high < 1 + margin:
        finding = "same"
    elif p_value < alpha:
        finding = "better" if mean < 0 else "worse"
    return Change(ratio, p_value, finding, len(pairs), resolution)


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    mean = math.fsum(values) / len(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return mean, math.sqrt(variance / len(values))


def _interval(mean: float, half: float) -> Interval:
    return Interval(*(math.exp(min(700.0, log)) for log in (mean, mean - half, mean + half)))
