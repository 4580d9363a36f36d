"""A private copy of a launch's memory, on which it can be run any number of times."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpuemu_core.sdk.basics import dtypes
from gpuemu_device.buffers import DEFINED, Buffer, View, lazy_zeros
from gpuemu_device.formats import numpy_dtype
from gpuemu_device.sanitizer.regions import Resolver
from gpuemu_triton.compiled.parameters import named_values, named_views
from gpuemu_triton.engine.launch import Descriptor
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.flow import LOADS
from gpuemu_triton.ir.program import Program

MAX_BYTES = 256 << 20
_COPIED_WHOLE = 4 << 20
_ALIGNMENT = 256
_MOST_ADDRESSES = 1 << 12
_LOWEST_ADDRESS = 1 << 20
_ADDRESS_TYPES = ("int64", "uint64")


def _whole(buffer: Buffer, dtype: str = "uint8") -> View:
    return View(buffer, dtype, 0, (buffer.nbytes // numpy_dtype(dtype).itemsize,), (1,))


class TooLarge(Exception):
    """The launch may write more than MAX_BYTES."""


class _Copy:
    """It counts as written: the real launch follows what is undefined."""

    def __init__(self, original: Buffer, parts: Sequence[View]) -> None:
        self._memory = lazy_zeros(original.nbytes + _ALIGNMENT)
        start = self._memory.ctypes.data
        self.buffer = Buffer(start + (original.address - start) % _ALIGNMENT, original.nbytes)
        self._parts = [replace(part, buffer=self.buffer).values() for part in parts]
        self._saved = [part.values() for part in parts]
        self.reset()

    def save(self) -> None:
        self._saved = [part.copy() for part in self._parts]

    def reset(self) -> None:
        buffer = self.buffer
        for part, saved in zip(self._parts, self._saved, strict=True):
            part[...] = saved
        buffer.states, buffer.fill = None, DEFINED
        buffer.twins, buffer.inexact, buffer.origin = {}, False, None


class _Place(NamedTuple):
    name: str
    root: str | None  # the argument, or None for what is reached by a raw address
    view: View


class Copies:
    def __init__(self, program: Program, source: Any, arguments: Sequence[Any], resolve: Resolver) -> None:
        loaded, self._stored = _types(program, loads=True), _types(program, loads=False)
        self.has_raw_addresses = None in loaded or None in self._stored
        self._reached = _reached(source, arguments, resolve) if self.has_raw_addresses else {}
        given = [_Place(name, name, view) for name, view in named_views(source, arguments)]
        raw = enumerate(dict.fromkeys(self._reached.values()), 1)
        self._places = [*given, *(_Place(f"allocation {number}", None, _whole(each)) for number, each in raw)]
        written = {place.view.buffer for place in self._places if place.root in self._stored}
        parts = {place.view.buffer: _parts(place.view.buffer, self._places) for place in self._places}
        if not self.has_raw_addresses and _size(parts.values()) > MAX_BYTES:
            parts = {buffer: parts[buffer] for buffer in written}
        if _size(parts.values()) > MAX_BYTES:
            raise TooLarge
        self._copies = {buffer: _Copy(buffer, views) for buffer, views in parts.items()}
        self._written = {self._copies[buffer].buffer for buffer in written}
        for place in given if self._reached else ():
            self._move_addresses(place.view)
        for copy in self._copies.values():
            copy.save()
        self.arguments = self._moved(tuple(arguments))
        self.inputs = self._views(loaded, parts)

    def outputs_apart_from(self, roots: Collection[str | None]) -> dict[str, View]:
        spoilt = {place.view.buffer for place in self._places if place.root in roots}
        return self._views(self._stored, self._copies.keys() - spoilt)

    def _views(self, types: Mapping[str | None, set[str]], among: Collection[Buffer]) -> dict[str, View]:
        return {
            name: self._moved(typed)
            for name, root, view in self._places
            if view.buffer in among and (typed := _typed(view, types.get(root, set())))
        }

    def reset(self) -> None:
        for copy in self._copies.values():
            copy.reset()

    def resolve(self, address: int) -> Buffer | None:
        buffers = (copy.buffer for copy in self._copies.values())
        return next((each for each in buffers if 0 <= address - each.address < each.nbytes), None)

    def may_write(self, buffer: Buffer) -> bool:
        return buffer in self._written

    def _moved(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._moved, value))
        if isinstance(value, Descriptor):
            return replace(value, base=self._moved(value.base))
        if isinstance(value, View) and value.buffer in self._copies:
            return replace(value, buffer=self._copies[value.buffer].buffer)
        if type(value) is int and (buffer := self._reached.get(value)):
            return value - buffer.address + self._copies[buffer].buffer.address
        return value

    def _move_addresses(self, table: View) -> None:
        if table.dtype in _ADDRESS_TYPES:
            kept = self._moved(table).values()
            for address in self._reached:
                kept[table.values() == address] = self._moved(address)


def _parts(buffer: Buffer, places: Iterable[_Place]) -> list[View]:
    """Of a large allocation only the arguments' elements are copied, and both engines find zeros around them."""
    if buffer.nbytes <= _COPIED_WHOLE:
        return [_whole(buffer)]
    return list(dict.fromkeys(place.view for place in places if place.view.buffer is buffer))


def _size(parts: Iterable[Sequence[View]]) -> int:
    return sum(math.prod(view.shape) * view.itemsize for views in parts for view in views)


def _types(program: Program, *, loads: bool) -> dict[str | None, set[str]]:
    """The dtypes in which each argument is read, or written. None stands for raw addresses."""
    found: dict[str | None, set[str]] = defaultdict(set)
    for op, roots in program.flow.roots.items():
        for root in roots if (op.name in LOADS) == loads else ():
            name = None if root is None else program.slot_names[root]
            found[name].add(storage_dtype(op.operands[0].type.pointee).name)
    return dict(found)


def _reached(source: Any, arguments: Sequence[Any], resolve: Resolver) -> dict[int, Buffer]:
    """The allocations whose addresses are among the arguments, or in their elements."""
    numbers: set[int] = set()
    for _, _, value in named_values(source, arguments):
        if type(value) is int:
            numbers.add(value)
        elif isinstance(value, View) and value.dtype in _ADDRESS_TYPES and value.buffer.nbytes <= MAX_BYTES:
            values = value.values()
            numbers.update(np.unique(values[values >= _LOWEST_ADDRESS])[:_MOST_ADDRESSES].tolist())
    return {
        number: found
        for number in sorted(numbers)
        if number >= _LOWEST_ADDRESS and (found := resolve(number))
    }


def _typed(view: View, types: set[str]) -> View | None:
    """The memory as the kernel sees it. None if it sees it as several types, or as none."""
    if view.dtype in types or (types == {f"int{8 * view.itemsize}"} and not dtypes.is_float(view.dtype)):
        return view
    return _whole(view.buffer, min(types)) if len(types) == 1 and view.covers_buffer() else None
