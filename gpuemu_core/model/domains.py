"""Value domains: what an input may hold."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, one_line, unknown
from gpuemu_core.base.rng import Rng
from gpuemu_core.model.signature import Param
from gpuemu_core.model.values import FAMILIES, SIMPLEST_FIRST, holes


@dataclass(frozen=True)
class Draw:
    """What a domain is told when it makes one input. A scalar has shape ()."""

    shape: tuple[int, ...]
    dtype: str
    family: str
    rng: Rng
    sizes: Mapping[str, int]
    inputs: Mapping[str, Any]  # those made so far, which include all that the domain `needs`


class Domain(abc.ABC):
    @abc.abstractmethod
    def draw(self, draw: Draw) -> Any:
        """Values of `draw.shape`. The caller rounds them to the dtype."""

    @property
    def needs(self) -> tuple[str, ...]:
        """Inputs that must be made before this one."""
        return ()

    @property
    def dimensions(self) -> frozenset[str]:
        """The sizes that it reads."""
        return frozenset()

    @property
    def elementwise(self) -> bool:
        """Whether any arrangement of its values is valid too, so that one slice may be broadcast."""
        return False

    def check(self, param: Param) -> None:  # noqa: B027 - most domains suit any input
        """Raise UsageError if the domain cannot serve this input."""


@dataclass(frozen=True)
class Between(Domain):
    """The case's family of values, folded into closed bounds."""

    low: float = -math.inf
    high: float = math.inf
    # Larger families are scaled down to this magnitude, where more would leave nothing to judge.
    peak: float = math.inf

    @property
    def elementwise(self) -> bool:
        return True

    def draw(self, draw: Draw) -> np.ndarray:
        if not dtypes.is_float(draw.dtype):
            return self._whole_numbers(draw)
        values = np.asarray(FAMILIES[draw.family](draw.rng, draw.shape, draw.dtype))
        low, high = inward(self.low, draw.dtype, 1), inward(self.high, draw.dtype, -1)
        if values.size and max(low, -self.peak) < values.min() and values.max() < min(high, self.peak):
            return values
        finite = np.isfinite(values)
        folded = self._fold(np.where(finite, values, 0.0))
        return np.where(finite, np.clip(folded, low, high), values)

    def _fold(self, values: np.ndarray) -> np.ndarray:
        top = float(np.abs(values).max(initial=0))
        if top > self.peak:
            values, top = values * (self.peak / top), self.peak
        if not values.size or (self.low <= values.min() and values.max() <= self.high):
            return values
        if math.isinf(self.high):
            return np.asarray(self.low + np.abs(values))
        if math.isinf(self.low):
            return np.asarray(self.high - np.abs(values))
        if self.low < 0 < self.high:
            return np.asarray(values * min(1.0, self.high / top, -self.low / top))
        spread = np.abs(values) / (1 + np.abs(values))
        return np.asarray(self.low + (self.high - self.low) * spread)

    def _whole_numbers(self, draw: Draw) -> np.ndarray:
        if draw.dtype == "bool":
            return np.asarray(draw.rng.uniform(draw.shape) < draw.rng.choice((0.2, 0.5, 0.9)))
        limits = np.iinfo(dtypes.to_numpy(draw.dtype))
        # Wide types stay small unless asked, so that a reference's own sums do not wrap.
        reach = 255 if limits.bits == 8 else 100
        low = math.ceil(self.low if math.isfinite(self.low) else min(-reach, self.high - reach))
        high = math.floor(self.high if math.isfinite(self.high) else max(reach, low + reach))
        low, high = max(low, limits.min), min(high, limits.max)
        if low > high:
            raise UsageError(f"no {draw.dtype} lies between {self.low} and {self.high}")
        if draw.family in SIMPLEST_FIRST[:-1]:
            simple = FAMILIES[draw.family](draw.rng, draw.shape, draw.dtype).astype(np.int64)
            return np.asarray(np.clip(simple, low, high))
        middle = (low + high) // 2
        halves = {
            "negative": (low, middle),
            "positive": (middle, high),
            "large_mean": (max(low, high - 3), high),
        }
        values = draw.rng.integers(*halves.get(draw.family, (low, high)), draw.shape)
        if draw.family == "spikes":
            return np.where(values > middle, high, low)
        return np.sort(values, axis=-1) if draw.family == "sorted" and draw.shape else values


@dataclass(frozen=True)
class Logits(Domain):
    """Any real values, and −Inf masks that leave something in every row."""

    def draw(self, draw: Draw) -> np.ndarray:
        if draw.family != "masked" or draw.dtype == "float8_e4m3fn":
            return Between().draw(draw)
        return np.where(holes(draw.rng, draw.shape), -math.inf, 2 * draw.rng.gaussian(draw.shape))

    @property
    def elementwise(self) -> bool:
        return True


@dataclass(frozen=True)
class Probabilities(Domain):
    """Rows that sum to one, as nearly as the dtype allows."""

    def draw(self, draw: Draw) -> np.ndarray:
        values = np.nan_to_num(np.abs(Between(peak=16).draw(draw)), nan=0.0, posinf=0.0)
        # Whole numbers add exactly in any order, which keeps the bytes the same everywhere.
        weights = np.floor(values * values * 4096) + 1
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))

    def check(self, param: Param) -> None:
        if not param.dims:
            raise UsageError("probabilities need a named last axis")


@dataclass(frozen=True)
class OneOf(Domain):
    options: tuple[Any, ...]

    @property
    def elementwise(self) -> bool:
        return True

    def draw(self, draw: Draw) -> Any:
        if not draw.shape:
            return draw.rng.choice(self.options)
        return np.asarray(self.options)[draw.rng.integers(0, len(self.options) - 1, draw.shape)]


@dataclass(frozen=True)
class Custom(Domain):
    function: Callable[[Draw], Any]

    def draw(self, draw: Draw) -> Any:
        try:
            return self.function(draw)
        except Exception as error:
            raise UsageError(f"its domain function raised {one_line(error)}") from error


NAMED: dict[str, Domain] = {
    "real": Between(),
    "positive": Between(low=2.0**-14),  # float16's smallest normal number
    "nonnegative": Between(low=0.0),
    "unit": Between(0.0, 1.0),
    "logits": Logits(),
    "probabilities": Probabilities(),
}


def as_domain(given: object) -> Domain:
    """A name, a (low, high) pair, a range, a list of choices, a function of a Draw, or one fixed value."""
    match given:
        case Domain():
            return given
        case str():
            if given.lower() not in NAMED:
                raise unknown("domain", given, NAMED)
            return NAMED[given.lower()]
        case tuple((int() | float() | None as low, int() | float() | None as high)):
            bounds = Between(-math.inf if low is None else low, math.inf if high is None else high)
            if not bounds.low <= bounds.high:
                raise UsageError(f"the bounds {given} are not in order")
            return bounds
        case range() if given and given.step == 1:
            return Between(given[0], given[-1])
        case Sequence() if 0 < len(given) <= 1 << 16:
            return OneOf(tuple(given))
        case int() | float():
            return OneOf((given,))
        case _ if callable(given):
            return Custom(given)
    raise UsageError(f"{given!r} is not a domain; give a name, a (low, high) pair, a list or a function")


def inward(bound: float, dtype: str, direction: int) -> float:
    """The nearest value of the dtype that is not outside the bound, so that rounding cannot cross it."""
    if math.isinf(bound):
        return bound
    rounded = dtypes.round_to(np.array(float(bound)), dtype)
    if (float(rounded) - bound) * direction < 0:
        rounded = np.nextafter(rounded, dtypes.round_to(np.array(direction * dtypes.largest(dtype)), dtype))
    return float(rounded)
