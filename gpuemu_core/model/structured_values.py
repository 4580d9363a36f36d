"""Domains for floats with a structure: caches that are partly unused, rotary tables and quantised values."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.domains import Between, Domain, Draw, as_domain
from gpuemu_core.model.signature import CASE_DTYPE, Param
from gpuemu_core.model.structured import earlier_array


@dataclass(frozen=True)
class _PartlyUsed(Domain):
    _: KW_ONLY
    lengths: str
    axis: int = 1
    values: object = "real"  # the domain of the slots in use
    unused: float = math.nan

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.lengths, *as_domain(self.values).needs)

    @property
    def dimensions(self) -> frozenset[str]:
        return as_domain(self.values).dimensions

    def check(self, param: Param) -> None:
        rank = len(param.dims or ())
        if param.leading or not (isinstance(self.axis, int) and 0 < abs(self.axis) < rank):
            raise UsageError(f"axis={self.axis!r} must be one of its named axes, other than the first")
        if not math.isfinite(self.unused):
            _require_floats(param, f"unused slots hold {self.unused}; choose another value with unused=, or")
        as_domain(self.values).check(param)

    def _fill(self, draw: Draw, used: np.ndarray) -> np.ndarray:
        """`used` covers the first axis and `axis`."""
        others = [axis for axis in range(1, len(draw.shape)) if axis != self.axis % len(draw.shape)]
        return np.where(np.expand_dims(used, others), as_domain(self.values).draw(draw), self.unused)


@dataclass(frozen=True)
class Padded(_PartlyUsed):
    """A batch in which entry b uses the first `lengths[b]` places along `axis`. The rest hold NaN."""

    def draw(self, draw: Draw) -> np.ndarray:
        lengths = earlier_array(self.lengths, draw, draw.shape[:1])
        if lengths.max(initial=0) > draw.shape[self.axis]:
            raise UsageError(f"an axis of {draw.shape[self.axis]} cannot hold a length of {lengths.max()}")
        return self._fill(draw, np.arange(draw.shape[self.axis]) < lengths[:, None])


@dataclass(frozen=True)
class PagedCache(_PartlyUsed):
    """Blocks along the first axis and their slots along `axis`. Slots that no sequence uses hold NaN."""

    _: KW_ONLY
    table: str

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.table, *super().needs)

    def draw(self, draw: Draw) -> np.ndarray:
        table, size = earlier_array(self.table, draw), draw.shape[self.axis]
        if table.ndim != 2:
            raise UsageError(f"its domain needs {self.table!r} to be a block table, with two axes")
        lengths = earlier_array(self.lengths, draw, table.shape[:1])
        sequence, position = np.nonzero(np.arange(table.shape[1] * size) < lengths[:, None])
        blocks = table[sequence, position // size]
        if blocks.size and not 0 <= blocks.min() <= blocks.max() < draw.shape[0]:
            raise UsageError(f"{self.table!r} names blocks outside the {draw.shape[0]} that it has")
        used = np.zeros((draw.shape[0], size), bool)
        used[blocks, position % size] = True
        return self._fill(draw, used)


@dataclass(frozen=True)
class Cosines(Domain):
    """A rotary table. Its angles are random, so that no position or frequency can stand for another.

    With `repeated`, the second half of the last axis is a copy of the first.
    """

    _: KW_ONLY
    repeated: bool = False

    def check(self, param: Param) -> None:
        _require_floats(param, "a rotary table holds fractions;")

    def draw(self, draw: Draw) -> np.ndarray:
        if self.repeated:
            return np.tile(_cosines(draw, _half(draw.shape)), 2)
        return _cosines(draw, draw.shape)


@dataclass(frozen=True)
class Sines(Domain):
    """The sines that go with a `Cosines` input."""

    of: str
    _: KW_ONLY
    repeated: bool = False

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.of,)

    def check(self, param: Param) -> None:
        _require_floats(param, "a rotary table holds fractions;")

    def draw(self, draw: Draw) -> np.ndarray:
        cosines = dtypes.widen(earlier_array(self.of, draw, draw.shape))
        if self.repeated:
            return np.tile(_sines(draw, cosines[..., : _half(draw.shape)[-1]]), 2)
        return _sines(draw, cosines)


@dataclass(frozen=True)
class CosinesThenSines(Domain):
    def draw(self, draw: Draw) -> np.ndarray:
        cosines = _cosines(draw, _half(draw.shape))
        return np.concatenate([cosines, _sines(draw, cosines)], axis=-1)


@dataclass(frozen=True)
class Quantised(Domain):
    """The case's family of values, stretched as a quantiser does until the largest fills the dtype."""

    @property
    def elementwise(self) -> bool:
        return True

    def draw(self, draw: Draw) -> np.ndarray:
        values = Between().draw(draw)
        top = np.abs(values).max(initial=0, where=np.isfinite(values))
        if not dtypes.is_float(draw.dtype) or not top or draw.family in ("ones", "counting"):
            return values
        return np.asarray(values * (dtypes.largest(draw.dtype) / top))


@dataclass(frozen=True)
class Scales(Domain):
    """Dequantisation factors that differ by up to 32 times, and keep a product of 8-bit values near 1."""

    @property
    def elementwise(self) -> bool:
        return True

    def draw(self, draw: Draw) -> np.ndarray:
        exponents = draw.rng.integers(-11, -7, draw.shape).astype(np.int32)
        return np.asarray(np.ldexp(1 + draw.rng.uniform(draw.shape), exponents))


def _require_floats(param: Param, reason: str) -> None:
    if not param.is_array or not (param.dtypes[0] == CASE_DTYPE or dtypes.is_float(param.dtypes[0])):
        raise UsageError(f"{reason} make it an array of floats")


def _half(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not shape or shape[-1] % 2:
        raise UsageError(f"its last axis must be even, but it has shape {list(shape)}; add a constraint")
    return (*shape[:-1], shape[-1] // 2)


def _cosines(draw: Draw, shape: tuple[int, ...]) -> np.ndarray:
    # From the tangent of half the angle, since `cos` differs between CPUs.
    tangents = draw.rng.uniform(shape)
    return np.asarray(_signs(draw, shape) * (1 - tangents * tangents) / (1 + tangents * tangents))


def _sines(draw: Draw, cosines: np.ndarray) -> np.ndarray:
    return np.asarray(_signs(draw, cosines.shape) * np.sqrt(np.maximum(0, 1 - cosines * cosines)))


def _signs(draw: Draw, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(2 * draw.rng.integers(0, 1, shape) - 1)
