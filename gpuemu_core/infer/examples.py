"""From a reference and one example of its inputs to calls at other sizes, and to an op."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for, owner_of, to_host
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, UsageError, one_line
from gpuemu_core.base.rng import Rng
from gpuemu_core.infer.families import (
    Family,
    Outline,
    Sizes,
    array_names,
    arrays_in,
    is_array,
    strides_of,
    with_arrays,
)
from gpuemu_core.infer.kinds import Kind, OfKind, kinds_of, shaped
from gpuemu_core.infer.signatures import identifiers
from gpuemu_core.infer.sizing import Limit, Size, Sizing
from gpuemu_core.model.calling import flatten
from gpuemu_core.model.domains import Draw
from gpuemu_core.model.op import MAX_DEFAULT_SIZE, Op
from gpuemu_core.model.parameters import POSITIONAL, parameters_of
from gpuemu_core.plugin.adapter import Adapter, Arithmetic
from gpuemu_core.plugin.modules import Mode

_QUICK = Limit(2**16, 2**24, 2**62)
_SMALL_NUMBER = 4  # An integer up to this is an axis or a flag, whatever size it equals.


class Example(Family):
    """Each axis is a number of its own, until the reference shows that it is tied."""

    draws_inputs = False

    def __init__(self, reference: Callable[..., Any], inputs: Any, framework: str | None = None) -> None:
        super().__init__()
        if isinstance(reference, type) or not callable(reference):
            raise UsageError(
                f"the reference must be a function or an instance of a module, not {reference!r}"
            )
        self._reference, self.given = (
            reference,
            list(inputs) if isinstance(inputs, list | tuple) else [inputs],
        )
        if isinstance(inputs, Mapping):
            raise UsageError("give the example as a list of the reference's arguments, in their order")
        if not (arrays := arrays_in(self.given)):
            raise UsageError("the example has no array; give the reference's arguments as a list")
        self.adapter: Adapter = adapter_for(framework) if framework else owner_of(arrays[0])  # type: ignore[assignment]
        self.names = array_names(reference, self.given)
        self.arrays = [to_host(each, name) for each, name in zip(arrays, self.names, strict=True)]
        self.axes = [
            [f"{n}.shape[{at}]" for at in range(x.ndim)] for n, x in zip(self.names, self.arrays, strict=True)
        ]
        self.sizes = dict(
            zip(itertools.chain(*self.axes), itertools.chain(*(x.shape for x in self.arrays)), strict=True)
        )
        self.kinds: Sequence[Kind] = kinds_of(self.arrays, lambda arrays: 0.0)

    def reference(self, sizes: Sizes) -> Callable[..., Any]:
        return self._reference

    def arguments(self, sizes: Sizes, seed: int) -> Sequence[Any]:
        arrays = []
        for at, given in enumerate(arrays_in(self.given)):
            values, strides = self.resized(at, sizes, seed), strides_of(given)
            if strides and all(strides):  # The order of its axes in memory is the example's.
                order = np.argsort([-each for each in strides], kind="stable")
                values = np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))
            arrays.append(values)
        return self._filled(sizes, arrays)

    def blanks(self, sizes: Sizes) -> Sequence[Any]:
        if (modules := self.adapter.modules()) is None:
            return self.arguments(sizes, 0)
        shapes = (tuple(sizes[axis] for axis in axes) for axes in self.axes)
        return self._filled(
            sizes, [modules.blank(s, x.dtype.name) for s, x in zip(shapes, self.arrays, strict=True)]
        )

    def followed(self, value: Any) -> str | None:
        """The axis whose size an integer argument repeats."""
        is_size = type(value) is int and value > _SMALL_NUMBER
        return next((axis for axis, size in self.sizes.items() if is_size and size == value), None)

    def resized(self, at: int, sizes: Sizes, seed: int) -> np.ndarray:
        values, kind = self.arrays[at], self.kinds[at]
        shape = tuple(sizes[axis] for axis in self.axes[at])
        if (sizes == self.sizes and not seed) or not values.size:
            return np.resize(values, shape)
        if kind == "labels" and values.ndim == 1 and np.array_equal(np.sort(values), np.arange(values.size)):
            return np.argsort(np.resize(values, shape), kind="stable").astype(
                values.dtype
            )  # a permutation still
        is_ordered = kind == "labels" and values.ndim == 1 and bool((values[1:] >= values[:-1]).all())
        for axis, (old, new) in enumerate(zip(values.shape, shape, strict=True)):
            # Offsets keep their ends. Other axes keep their start, which keeps a triangle.
            places = np.linspace(0, old - 1, new).astype(int) if is_ordered else np.arange(new) % old
            values = values.take(places, axis)
        if kind == "labels":
            return self._within(self.arrays[at], values, sizes)
        wide = dtypes.widen(values) * (1 - Rng(seed, "example", at).uniform(shape) / 4)
        return dtypes.round_to(shaped(kind, wide), values.dtype.name)

    def _within(self, own: np.ndarray, values: np.ndarray, sizes: Sizes) -> np.ndarray:
        """Indices and lengths follow the axis that may bound them. They grow only if one reaches its end."""
        if own.dtype.kind not in "iu" or (top := int(own.max())) < 1:
            return values
        bounds = [axis for axis, size in self.sizes.items() if top <= size <= 4 * top + 4]
        bounds = [axis for axis in bounds if self.sizes[axis] == top] or bounds
        if not bounds:
            return values
        axis = min(bounds, key=lambda each: sizes[each] / self.sizes[each])
        old, new = self.sizes[axis], sizes[axis]
        if new > old and top != old:
            return values
        scaled = np.maximum(values.astype(np.int64) * new // old, min(1, int(own[own >= 0].min())))
        return np.where(values < 0, values, scaled).astype(own.dtype)

    def _filled(self, sizes: Sizes, arrays: Sequence[Any]) -> Sequence[Any]:
        given = [sizes[axis] if (axis := self.followed(each)) else each for each in self.given]
        return list(with_arrays(given, arrays))


def own_outline(family: Family, what: str = "the reference") -> Outline:
    if isinstance(found := family.attempt(family.sizes), Exception):
        raise BrokenReference(f"{what} raises on its own inputs: {one_line(found)}") from found
    return found


def inferred_kinds(family: Family, sizes: Sizes) -> list[Kind]:
    reference, arguments = family.reference(sizes), family.arguments(sizes, 0)
    modules = family.adapter.modules()
    holder = modules.hold(reference, is_reference=True) if modules else None

    def function(*arrays: Any) -> list[Any]:
        given = with_arrays(arguments, arrays)
        return flatten(
            holder.call(given, {}, {}, (), Mode(dropout=False))[0] if holder else reference(*given)
        )

    def undefined(arrays: Sequence[np.ndarray]) -> float:
        try:
            results = family.adapter.evaluate(function, list(map(dtypes.widen, arrays)), Arithmetic())
        except Exception:  # noqa: BLE001 - such as a loss that insists on probabilities
            return 1.0
        return max(
            (1 - float(np.isfinite(r).mean()) for r in results if r is not None and r.size), default=0.0
        )

    with np.errstate(all="ignore"):
        return kinds_of([to_host(each, "an input") for each in arrays_in(arguments)], undefined)


def infer_op(reference: Callable[..., Any], inputs: Any, framework: str | None = None) -> Op:
    """The op that a reference and one example of its arguments imply. Those are arrays and plain values."""
    example = Example(reference, inputs, framework)
    own = own_outline(example)
    sizing = Sizing(example, own)
    small = sizing.shrunk(_QUICK)
    example.kinds = inferred_kinds(example, small)
    letters = {size: f"N{number}" for number, size in enumerate(sizing.sizes)}
    spelt = {axis: str(size) for axis, size in example.sizes.items()}
    spelt |= {axis: letter for size, letter in letters.items() for axis in size.numbers}
    main = next(filter(dtypes.is_float, own.dtypes), own.dtypes[0])

    def like_the_example(at: int, draw: Draw) -> np.ndarray:
        sizes = {axis: draw.sizes.get(spelt[axis], size) for axis, size in example.sizes.items()}
        return example.resized(at, sizes, draw.rng.below(2**32))

    named = [each.name for each in parameters_of(reference) or () if each.kind in POSITIONAL]
    names = identifiers([*named, *(f"input{at}" for at in range(len(named), len(example.given)))])
    params, domains, arrays = [], dict[str, object](), itertools.count()
    for name, value in zip(names, example.given, strict=False):
        if is_array(value):
            at = next(arrays)
            dtype = "" if own.dtypes[at] == main else f": {own.dtypes[at]}"
            params.append(f"{name}[{', '.join(spelt[axis] for axis in example.axes[at])}]{dtype}")
            domains[name] = OfKind(example.kinds[at], functools.partial(like_the_example, at))
        elif isinstance(value, bool | int | float | str):
            params.append(f"{name}: {type(value).__name__}")
            axis = example.followed(value)
            domains[name] = functools.partial(_size, spelt[axis]) if axis else [value]
        elif value is None:
            params.append(f"{name}: float = None")
        else:
            raise UsageError(
                f"{name} is a {type(value).__name__}; bind it with functools.partial, or use compare"
            )
    return Op(
        f"{', '.join(params)} -> {', '.join(_outputs(sizing, letters))}",
        reference,
        name=getattr(reference, "__name__", type(reference).__name__).replace("<lambda>", "op"),
        dims={letter: _allowed(sizing, size, small) for size, letter in letters.items()},
        dtypes=[main],
        domains=domains,
    )


def _size(spelt: str, draw: Draw) -> int:
    return draw.sizes.get(spelt) or int(spelt)


def _allowed(sizing: Sizing, size: Size, small: Sizes) -> range:
    """From the least that the reference takes, which is found by halving."""
    low, high = 0, -(-small[size.name] // size.step)
    offset = size.own % size.step
    while high - low > 1:
        middle = (low + high) // 2
        takes = sizing.family.outline(size.at(small, middle * size.step + offset))
        low, high = (low, middle) if takes else (middle, high)
    return range(high * size.step + offset, max(size.own, MAX_DEFAULT_SIZE) + 1, size.step)


def _outputs(sizing: Sizing, letters: dict[Size, str]) -> list[str]:
    """An axis that follows one size has its name. The reference has the last word on any other."""
    family, own = sizing.family, sizing.own.outputs or ()
    doubled = {size: family.outline(size.at(family.sizes, 2 * size.own)) for size in letters}
    spelt = []
    for position, shape in enumerate(own):
        axes = []
        for axis, length in enumerate(shape):
            others = {size: (each.outputs or own)[position] for size, each in doubled.items() if each}
            moved = {
                size: other[axis] for size, other in others.items() if other[axis : axis + 1] > (length,)
            }
            same = [size for size, other in moved.items() if (length, other) == (size.own, 2 * size.own)]
            axes.append(letters[same[0]] if len(moved) == len(same) == 1 else f"M{position}_{axis}")
        spelt.append(f"[{', '.join(axes)}]")
    return spelt
