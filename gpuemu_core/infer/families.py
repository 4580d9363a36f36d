"""A reference and its inputs at any size: what a problem file and an example call have in common."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpuemu_core.adapters import owner_of, to_host
from gpuemu_core.base import dtypes
from gpuemu_core.infer.signatures import identifiers
from gpuemu_core.model.calling import flatten
from gpuemu_core.model.layouts import dense_strides
from gpuemu_core.model.parameters import POSITIONAL, parameters_of
from gpuemu_core.plugin.adapter import Adapter, Arithmetic
from gpuemu_core.plugin.modules import Mode, Work

Shape = tuple[int, ...]
Sizes = Mapping[str, int]
_Made = TypeVar("_Made")
_SMALL = 2**22  # elements, up to which a reference that needs data is simply run


@dataclass(frozen=True)
class Outline:
    """A call at some sizes, without its data."""

    inputs: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    state: tuple[Shape, ...]
    outputs: tuple[Shape, ...] | None  # None if only a run on too much data would tell
    constructor: str
    peak: int  # elements in the largest array, weights aside
    steps: int

    @property
    def weights(self) -> int:
        return sum(map(math.prod, self.state))


class Family(abc.ABC):
    sizes: Sizes  # its own. Each is a number that may turn out not to be a size.
    adapter: Adapter
    draws_inputs: bool  # Each seed gives other inputs that are just as much its own.

    def __init__(self) -> None:
        self._outlines: dict[tuple[int, ...], Outline | Exception] = {}
        self._needs_data: bool | None = None

    @abc.abstractmethod
    def reference(self, sizes: Sizes) -> Callable[..., Any]: ...

    @abc.abstractmethod
    def arguments(self, sizes: Sizes, seed: int) -> Sequence[Any]:
        """Arrays of any framework, among whatever else the reference takes."""

    def blanks(self, sizes: Sizes) -> Sequence[Any]:
        """The same, where arrays get no data."""
        return self.arguments(sizes, 0)

    def template(self, sizes: Sizes) -> Sequence[Any]:
        """The same, without data if they can be made so."""
        return self._made(self.blanks, sizes)

    def drawn_weights(self, sizes: Sizes) -> Collection[str] | None:
        """Those that its constructor draws at random. None if it has no constructor."""
        return None

    def constructor(self, sizes: Sizes) -> str:
        """What the constructor is given, as text to compare."""
        return ""

    def outline(self, sizes: Sizes) -> Outline | None:
        """None if the reference does not take these sizes."""
        found = self.attempt(sizes)
        return found if isinstance(found, Outline) else None

    def attempt(self, sizes: Sizes) -> Outline | Exception:
        if self._needs_data is None:
            self._needs_data = False
            self._needs_data = self.adapter.modules() is None or self.outline(self.sizes) is None
            if self._needs_data:
                self._outlines.clear()
        key = tuple(sizes[name] for name in self.sizes)
        if key not in self._outlines:
            try:
                self._outlines[key] = self._trace(sizes)
            except Exception as error:  # noqa: BLE001 - the reference's way to decline
                self._outlines[key] = error
        return self._outlines[key]

    def runs(self, sizes: Sizes) -> bool:
        """With data, on which a framework checks more than it does on shapes alone."""
        try:
            self._run(sizes)
        except Exception:  # noqa: BLE001 - the reference's way to decline
            return False
        return True

    def _made(self, make: Callable[[Sizes], _Made], sizes: Sizes) -> _Made:
        """Without data, unless making it reads values, as a schedule from `linspace(...).tolist()` does."""
        if modules := self.adapter.modules():
            try:
                with modules.without_data():
                    return make(sizes)
            except Exception as error:
                if not modules.wanted_data(error):
                    raise
        return make(sizes)

    def _trace(self, sizes: Sizes) -> Outline:
        modules = self.adapter.modules()
        outputs: Sequence[Any] | None = None
        reference, arguments = self._made(self.reference, sizes), self._made(self.blanks, sizes)
        with modules.without_data() if modules else contextlib.nullcontext(Work()) as work:
            holder = modules.hold(reference, is_reference=True) if modules else None
            work.peak = work.steps = 0
            if not self._needs_data:
                outputs = flatten(
                    holder.call(arguments, {}, {}, (), Mode())[0] if holder else reference(*arguments)
                )
        constructor, arrays = self._made(self.constructor, sizes), arrays_in(arguments)
        inputs = tuple(tuple(each.shape) for each in arrays)
        state = tuple(slot.shape for slot in holder.slots) if holder else ()
        held = sum(map(math.prod, (*inputs, *state)))
        if outputs is None and (held <= _SMALL or not self.draws_inputs):
            outputs = self._run(sizes)
        shapes = None if outputs is None else tuple(tuple(np.shape(each)) for each in outputs)
        if shapes and any(0 in shape for shape in shapes) and sizes != self.sizes:
            raise ValueError("an output is empty")
        peak = max([work.peak, *map(math.prod, (*inputs, *(shapes or ())))])
        kinds = tuple(dtypes.canonical(each.dtype) for each in arrays)
        return Outline(inputs, kinds, state, shapes, constructor, peak, work.steps or held)

    def _run(self, sizes: Sizes) -> Sequence[Any]:
        reference, arguments = self.reference(sizes), self.arguments(sizes, 0)
        modules = self.adapter.modules()
        holder = modules.hold(reference, is_reference=True) if modules else None

        def function(*arrays: Any) -> list[Any]:
            given = with_arrays(arguments, arrays)
            return flatten(holder.call(given, {}, {}, (), Mode())[0] if holder else reference(*given))

        wide = [dtypes.widen(to_host(each, "an input")) for each in arrays_in(arguments)]
        return self.adapter.evaluate(function, wide, Arithmetic())


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic) and owner_of(value) is not None


def strides_of(array: Any) -> tuple[int, ...] | None:
    """In elements. None if it is dense, or in a framework that has no strides."""
    if isinstance(array, np.ndarray):
        strides = tuple(step // array.itemsize for step in array.strides)
    else:
        strides = tuple(array.stride()) if hasattr(array, "stride") else ()
    pairs = zip(array.shape, strides, dense_strides(tuple(array.shape)), strict=False)
    return (
        strides
        if any(size > 1 and own != dense for size, own, dense in pairs) and min(strides) >= 0
        else None
    )


def arrays_in(arguments: Any) -> list[Any]:
    return [leaf for leaf in leaves(arguments) if is_array(leaf)]


def with_arrays(arguments: Any, arrays: Sequence[Any], chosen: Callable[[Any], bool] = is_array) -> Any:
    """The same nested arguments, with these in place of their arrays."""
    return _filled(arguments, iter(arrays), chosen)


def _filled(value: Any, arrays: Iterator[Any], chosen: Callable[[Any], bool]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep the arrays until the collector ran."""
    if isinstance(value, dict):
        return {key: _filled(part, arrays, chosen) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))([_filled(part, arrays, chosen) for part in value])
    return next(arrays) if chosen(value) else value


def array_names(reference: Callable[..., Any], arguments: Sequence[Any]) -> list[str]:
    """After the reference's parameters."""
    own = [each.name for each in parameters_of(reference) or () if each.kind in POSITIONAL]
    names = []
    for at, argument in enumerate(arguments):
        name = own[at] if at < len(own) else f"input{at}"
        names += [name] if is_array(argument) else [f"{name}{n}" for n in range(len(arrays_in(argument)))]
    return identifiers(names)
