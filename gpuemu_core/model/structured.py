"""Domains for the inputs that describe other inputs: indices, lengths, offsets, block tables and masks."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.rng import Rng
from gpuemu_core.model.domains import Domain, Draw
from gpuemu_core.model.expressions import parse_expression
from gpuemu_core.model.signature import CASE_DTYPE, Param
from gpuemu_core.model.values import holes

# A whole number, or an expression over the op's dimensions such as "V" or "L * S".
Size = int | str

_TILES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Indices(Domain):
    """Whole numbers from 0 to `below` − 1, with both ends and many repeats among them.

    `ignore` is a value to scatter over some places but never all, or the name of the argument that holds it.
    """

    below: Size
    _: KW_ONLY
    ignore: int | str | None = None
    distinct: bool = False  # along the last axis

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.ignore,) if isinstance(self.ignore, str) else ()

    @property
    def dimensions(self) -> frozenset[str]:
        return names_in(self.below)

    @property
    def elementwise(self) -> bool:
        return not self.distinct

    def check(self, param: Param) -> None:
        require_integers(param, "indices", rank=int(self.distinct))

    def draw(self, draw: Draw) -> np.ndarray:
        rng, bound = draw.rng, size_of(self.below, draw)
        if not all(draw.shape):
            return np.zeros(draw.shape, np.int64)
        if bound < (draw.shape[-1] if self.distinct else 1):
            wanted = f"{draw.shape[-1]} distinct indices" if self.distinct else "an index"
            raise UsageError(f"{self.below} is {bound}, which leaves no room for {wanted}; add a constraint")
        _require_fit(bound - 1, draw)
        values = _distinct(rng, bound, draw.shape) if self.distinct else _repeating(draw, bound)
        ignore = draw.inputs[self.ignore] if isinstance(self.ignore, str) else self.ignore
        if ignore is None or not draw.shape:
            return values
        if not isinstance(ignore, int | np.integer):
            raise UsageError(f"ignore= needs {self.ignore!r} to be a whole number")
        _require_fit(int(ignore), draw)
        ignored = rng.uniform(draw.shape) < rng.choice((0.0, 0.2, 0.5, 0.9))
        ignored.reshape(-1)[rng.below(ignored.size)] = False
        return np.where(ignored, ignore, values)


@dataclass(frozen=True)
class Lengths(Domain):
    """Lengths from `shortest` to `longest`: the extremes, those beside a tile's edge, and any between."""

    longest: Size
    _: KW_ONLY
    shortest: Size = 1

    @property
    def dimensions(self) -> frozenset[str]:
        return names_in(self.longest, self.shortest)

    @property
    def elementwise(self) -> bool:
        return True

    def check(self, param: Param) -> None:
        require_integers(param, "lengths")

    def draw(self, draw: Draw) -> np.ndarray:
        rng, shape = draw.rng, draw.shape
        low, high = size_of(self.shortest, draw), size_of(self.longest, draw)
        if low > high:
            raise UsageError(
                f"no length lies from {low} to {self.longest}, which is {high}; add a constraint"
            )
        _require_fit(high, draw)
        anywhere, tile = rng.integers(low, high, shape), rng.choice(_TILES)
        at_edge = (anywhere // tile + 1) * tile + rng.integers(-1, 1, shape)
        at_edge = np.where(at_edge <= high, np.maximum(at_edge, low), anywhere)
        return np.asarray(
            np.choose(rng.integers(0, 5, shape), [low, high, at_edge, at_edge, anywhere, anywhere])
        )


@dataclass(frozen=True)
class CuSeqlens(Domain):
    """Where packed sequences start: 0 first, `total` last, and uneven steps of at least `shortest`.

    `shortest` may name another such input. Each sequence is then at least as long as its twin there.
    """

    total: Size
    _: KW_ONLY
    shortest: int | str = 1

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.shortest,) if isinstance(self.shortest, str) else ()

    @property
    def dimensions(self) -> frozenset[str]:
        return names_in(self.total)

    def check(self, param: Param) -> None:
        require_integers(param, "cu_seqlens")
        if param.leading or len(param.dims or ()) != 1:
            raise UsageError(f"cu_seqlens have one axis, as in '{param.name}[B + 1]: int32'")
        if not isinstance(self.shortest, str) and self.shortest < 0:
            raise UsageError(f"shortest={self.shortest} must not be negative")

    def draw(self, draw: Draw) -> np.ndarray:
        rng, count, total = draw.rng, draw.shape[0] - 1, size_of(self.total, draw)
        if count < 1:
            raise UsageError("cu_seqlens need at least two entries; give them the shape [B + 1]")
        _require_fit(total, draw)
        if isinstance(self.shortest, str):
            least = np.diff(earlier_array(self.shortest, draw, draw.shape).astype(np.int64))
        else:
            least = np.full(count, self.shortest)
        spare = total - int(least.sum())
        if spare < 0:
            raise UsageError(
                f"{count} sequences need {least.sum()} tokens, but {self.total} is {total}; add a constraint"
            )
        cuts = np.sort(rng.integers(0, spare, (count - 1,)))
        if rng.chance(0.3):  # Whole tiles, and sequences as short as they may be.
            cuts -= cuts % rng.choice(_TILES)
        shares = np.diff(cuts, prepend=0, append=spare)
        return np.concatenate([[0], np.cumsum(least + shares)])


@dataclass(frozen=True)
class MaxSeqlen(Domain):
    """The length of the longest sequence in a `CuSeqlens` input."""

    of: str

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.of,)

    def check(self, param: Param) -> None:
        require_integers(param, "lengths")

    def draw(self, draw: Draw) -> np.ndarray:
        return np.full(draw.shape, np.diff(earlier_array(self.of, draw)).max(initial=0))


@dataclass(frozen=True)
class BlockTable(Domain):
    """For each sequence, its blocks in a cache of `blocks`: out of order, and at times with a shared prefix.

    Entries past the sequence's length hold `padding`.
    """

    blocks: Size
    _: KW_ONLY
    lengths: str
    block_size: Size
    padding: int = 0

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.lengths,)

    @property
    def dimensions(self) -> frozenset[str]:
        return names_in(self.blocks, self.block_size)

    def check(self, param: Param) -> None:
        require_integers(param, "block numbers")
        if param.leading or len(param.dims or ()) != 2:
            raise UsageError(f"a block table has two axes, as in '{param.name}[B, L]: int32'")

    def draw(self, draw: Draw) -> np.ndarray:
        blocks, size = size_of(self.blocks, draw), size_of(self.block_size, draw)
        lengths = earlier_array(self.lengths, draw, draw.shape[:1]).astype(np.int64)
        if lengths.max(initial=0) > draw.shape[1] * size:
            raise UsageError(f"{draw.shape[1]} blocks of {size} cannot hold a length of {lengths.max()}")
        used = np.arange(draw.shape[1]) * size < lengths[:, None]
        if used.sum() > blocks:
            raise UsageError(
                f"the sequences need {used.sum()} blocks, but {self.blocks} is {blocks}; add a constraint"
            )
        _require_fit(blocks - 1, draw)
        _require_fit(self.padding, draw)
        table = np.full(draw.shape, self.padding)
        table[used] = draw.rng.permutation(blocks)[: used.sum()]
        if len(table) > 1 and draw.rng.chance(0.25):
            # Prefix caching shares only blocks that are full.
            shared = max(0, min(lengths[0], lengths[-1]) - 1) // size
            table[-1, :shared] = table[0, :shared]
        return table


@dataclass(frozen=True)
class Mask(Domain):
    """Which places along the last axis count. Often whole leading blocks do not, but never a whole row.

    Booleans and integers are true where a place counts, or where it does not if `inverted`. A float mask
    is one to add: 0 and −Inf.
    """

    _: KW_ONLY
    inverted: bool = False

    def check(self, param: Param) -> None:
        if not param.dims:
            raise UsageError("a mask needs a named last axis")

    def draw(self, draw: Draw) -> np.ndarray:
        hidden = _hidden(draw.rng, draw.shape)
        if dtypes.is_float(draw.dtype):
            return np.where(hidden, -math.inf, 0.0)
        return hidden if self.inverted else ~hidden


def names_in(*sizes: Size) -> frozenset[str]:
    return frozenset(name for size in sizes for name in parse_expression(size).names)


def size_of(size: Size, draw: Draw) -> int:
    return int(parse_expression(size)(draw.sizes))


def earlier_array(name: str, draw: Draw, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """An input that the domain `needs`."""
    values: Any = draw.inputs[name]
    if not isinstance(values, np.ndarray):
        raise UsageError(f"its domain needs {name!r} to be an array, not {values!r}")
    if shape is not None and values.shape != shape:
        raise UsageError(f"its domain needs {name!r} to have shape {list(shape)}, not {list(values.shape)}")
    return values


def require_integers(param: Param, what: str, rank: int = 0) -> None:
    dtype = param.dtypes[0] if param.is_array else str(param.scalar_type)
    if dtype == CASE_DTYPE or "int" not in dtype:
        example = f"{param.name}[...]: int32" if param.is_array else f"{param.name}: int"
        raise UsageError(f"{what} are whole numbers; give it an integer type, as in '{example}'")
    if len(param.dims or ()) < rank:
        raise UsageError(f"distinct {what} need a named last axis")


def _require_fit(value: int, draw: Draw) -> None:
    limits = np.iinfo(dtypes.to_numpy(draw.dtype))
    if not limits.min <= value <= limits.max:
        raise UsageError(f"{draw.dtype} cannot hold {value}")


def _repeating(draw: Draw, bound: int) -> np.ndarray:
    rng, shape = draw.rng, draw.shape
    if draw.family in ("zeros", "ones", "counting"):
        start = 0 if draw.family == "zeros" else 1
        return (start + np.arange(math.prod(shape)).reshape(shape) * (draw.family == "counting")) % bound
    values = rng.integers(0, bound - 1, shape)
    if rng.chance(0.3):  # A few hot rows, on which a scatter collides.
        values = np.asarray(values.reshape(-1)[rng.integers(0, min(values.size, 3) - 1, shape)])
    place = rng.uniform(shape)
    return np.where(place < 0.1, 0, np.where(place > 0.85, bound - 1, values))


def _distinct(rng: Rng, bound: int, shape: tuple[int, ...]) -> np.ndarray:
    # Sorted draws with repeats become distinct when each is moved up by its position.
    count = shape[-1]
    rising = np.sort(rng.integers(0, bound - count, shape), axis=-1) + np.arange(count)
    return np.take_along_axis(rising, np.argsort(rng.uniform(shape), axis=-1, kind="stable"), axis=-1)


def _hidden(rng: Rng, shape: tuple[int, ...]) -> np.ndarray:
    if not all(shape):
        return np.zeros(shape, bool)
    width, pattern = shape[-1], rng.choice(("left_padding", "left_padding", "band", "per_row"))
    columns = np.arange(width)
    if pattern == "per_row":
        return holes(rng, shape)
    if pattern == "band" and len(shape) > 1:
        centre = (np.arange(shape[-2])[:, None] + 1) * (width - 1) // shape[-2]
        return np.broadcast_to(
            (columns > centre) | (columns < centre - rng.below(width // 4 + 1)), shape
        ).copy()
    # One start for each entry of the batch, so that every row of a tile loses the same blocks.
    batch = shape[:1] + (1,) * (len(shape) - 1) if len(shape) > 1 else (1,)
    starts = np.maximum(rng.integers(0, width - 1, batch), rng.integers(0, width - 1, batch))
    return np.broadcast_to(columns < starts, shape).copy()
