"""Finding out which function of a case a number in the kernel's code is, from the values that it took."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gpuemu_core.fuzz.guidance.variables import AXES, HAS, INNER, IS, ITEMSIZE, RANK, ROWS

_MOST_FACTORS, _MOST_DIMENSIONS = 4, 7
_TILES = tuple(2**power for power in range(1, 15))
# With fewer different values, something in a long list of formulas fits by chance.
_ENOUGH = 3

Formula = tuple[str, np.ndarray]


def fit(
    values: np.ndarray, cases: Mapping[str, np.ndarray], dims: Sequence[str], tiles: Sequence[int]
) -> str | None:
    """The simplest formula that gives `values` from the variables of the same cases."""
    simple = list(_simple(cases, dims))
    kinds = len(np.unique(values))
    # A flag that never changed would fit any other that never did.
    if kinds > 1 or abs(values[0]) > 2 or values[0] % 1:
        for text, column in simple:
            if np.allclose(column, values, rtol=1e-6, atol=0):
                return text
    if kinds == 1:
        return repr(values[0].item())
    for text, column in _flags(cases):
        if np.array_equal(column, values):
            return text
    for text, column in simple if kinds >= _ENOUGH else [(RANK, cases[RANK])]:
        if linear := _linear(text, column, values):
            return linear
    if kinds < _ENOUGH or (values % 1).any():
        return None
    sizes = [each for each in simple if each[1].dtype.kind == "i"]
    return _derived(sizes, [(name, cases[name]) for name in dims], values, [*tiles, *_TILES])


def _simple(cases: Mapping[str, np.ndarray], dims: Sequence[str]) -> Iterator[Formula]:
    own = [name for name in cases if not name.startswith("_") and name not in dims]
    yield from ((name, cases[name]) for name in (*dims, INNER, *AXES, *own) if name in cases)
    for count in range(2, _MOST_FACTORS + 1):
        for names in itertools.combinations(dims[:_MOST_DIMENSIONS], count):
            yield " * ".join(names), np.prod([cases[name] for name in names], axis=0)
    for name in dims:
        if name != ROWS:
            yield f"{INNER} * {name}", cases[INNER] * cases[name]
    yield from ((f"{text} * {ITEMSIZE}", cases[text] * cases[ITEMSIZE]) for text in dims)


def _flags(cases: Mapping[str, np.ndarray]) -> Iterator[Formula]:
    yield ITEMSIZE, cases[ITEMSIZE]
    yield f"16 // {ITEMSIZE}", 16 // cases[ITEMSIZE]
    for name, column in cases.items():
        if name.startswith((IS, HAS)):
            yield name, column
            yield f"1 - {name}", 1 - column
        elif column.dtype.kind == "f":
            yield f"{name} != 0 and {HAS}{name} == 1", (column != 0) & ~np.isnan(column)


def _linear(text: str, column: np.ndarray, values: np.ndarray) -> str | None:
    low, high = np.argmin(column), np.argmax(column)
    if not column[high] > column[low]:
        return None
    slope = float(values[high] - values[low]) / float(column[high] - column[low])
    start = float(values[low] - slope * column[low])
    if not np.allclose(slope * column + start, values, rtol=1e-9, atol=0):
        return None
    scale, offset = (int(number) if number.is_integer() else number for number in (slope, start))
    return f"{scale!r} * {text} + {offset!r}"


def _derived(
    sizes: Sequence[Formula], dims: Sequence[Formula], values: np.ndarray, tiles: Sequence[int]
) -> str | None:
    """Block sizes, counts of blocks, remainders, groups of heads and whole grids."""
    steps = np.array(list(dict.fromkeys(tiles)))[:, None]
    for text, column in sizes:
        rounded = 2 ** np.ceil(np.log2(np.maximum(column, 1))).astype(np.int64)
        low, high = int(values.min()), int(values.max())
        for formula, size in ((f"pow2({text})", rounded), (text, column)):
            if np.array_equal(size, values):
                return formula
            if np.array_equal(np.clip(size, low, high), values):
                return f"min(max({formula}, {low}), {high})"
        blocks = -(-column // steps)
        forms = {"cdiv({0}, {1})": blocks, "({0}) // {1}": column // steps, "({0}) % {1}": column % steps}
        forms |= {"cdiv({0}, {1}) * {1}": blocks * steps, "({0}) // {1} * {1}": column // steps * steps}
        for form, table in forms.items():
            if len(found := np.flatnonzero((table == values).all(axis=1))):
                return form.format(text, steps[found[0], 0])
    steps = np.vstack([[[1]], steps])
    for (one, first), (other, second) in itertools.permutations(dims[:_MOST_DIMENSIONS], 2):
        if np.array_equal(first // np.maximum(second, 1), values):
            return f"{one} // {other}"
        grids = -(-first // steps)[:, None] * -(-second // steps)[None]
        if len(pairs := np.argwhere((grids == values).all(axis=2))):
            return f"cdiv({one}, {steps[pairs[0, 0], 0]}) * cdiv({other}, {steps[pairs[0, 1], 0]})"
    return None
