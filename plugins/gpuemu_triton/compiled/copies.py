"""A private copy of a launch's memory, on which it can be run any number of times."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import dtypes
from gpuemu_device.buffers import DEFINED, Buffer, View
from gpuemu_device.sanitizer.regions import Resolver
from gpuemu_ptx.engine.spans import new_span
from gpuemu_triton.compiled.parameters import named_values, named_views
from gpuemu_triton.engine.launch import Descriptor
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.flow import LOADS
from gpuemu_triton.ir.program import Program

MAX_BYTES = 256 << 20
_ALIGNMENT = 256
_MOST_ADDRESSES = 1 << 12
_LOWEST_ADDRESS = 1 << 20
_ADDRESS_TYPES = ("int64", "uint64")


def bytes_of(buffer: Buffer) -> np.ndarray:
    return View(buffer, "uint8", 0, (buffer.nbytes,), (1,)).values()


class TooLarge(Exception):
    """The launch may write more than MAX_BYTES."""


class _Copy:
    """It counts as written: the real launch follows what is undefined."""

    def __init__(self, original: Buffer) -> None:
        start = original.address % _ALIGNMENT
        self._span = new_span(start + original.nbytes, alignment=_ALIGNMENT)
        self.buffer = Buffer(self._span.buffer.address + start, original.nbytes)
        self.content = bytes_of(original).copy()

    def reset(self) -> None:
        buffer = self.buffer
        bytes_of(buffer)[:] = self.content
        buffer.states, buffer.fill = None, DEFINED
        buffer.twins, buffer.inexact, buffer.origin = {}, False, None


class Copies:
    def __init__(self, program: Program, source: Any, arguments: Sequence[Any], resolve: Resolver) -> None:
        views = dict(named_views(source, arguments))
        loaded, stored = _types(program, loads=True), _types(program, loads=False)
        self.has_raw_addresses = None in loaded or None in stored
        self._reached = _reached(source, arguments, resolve) if self.has_raw_addresses else {}
        places = {name: (view, name) for name, view in views.items()}
        raw = dict.fromkeys(self._reached.values())
        places |= {f"the memory at address {at}": (buffer, None) for at, buffer in enumerate(raw, 1)}
        self._buffers = buffers = {
            name: getattr(place, "buffer", place) for name, (place, _) in places.items()
        }
        written = {buffers[name] for name, (_, root) in places.items() if root in stored}
        everything = set(buffers.values())
        chosen = everything if self.has_raw_addresses or _size(everything) <= MAX_BYTES else written
        if _size(chosen) > MAX_BYTES:
            raise TooLarge
        self._copies = {buffer: _Copy(buffer) for buffer in chosen}
        self._written = {self._copies[buffer].buffer for buffer in written}
        for view in views.values() if self._reached else ():
            self._move_addresses(view)
        self.arguments = self._moved(tuple(arguments))
        self.inputs, self._outputs = (
            {
                name: self._moved(typed)
                for name, (place, root) in places.items()
                if buffers[name] in chosen and (typed := _typed(place, types.get(root, set())))
            }
            for types in (loaded, stored)
        )
        self._roots = {name: root for name, (_, root) in places.items()}

    def outputs_apart_from(self, roots: Collection[str | None]) -> dict[str, View]:
        """`roots` are names of arguments, and None for raw addresses."""
        spoilt = {self._buffers[name] for name, root in self._roots.items() if root in roots}
        return {name: view for name, view in self._outputs.items() if self._buffers[name] not in spoilt}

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
            content = self._copies[table.buffer].content
            kept = replace(table, buffer=Buffer(content.ctypes.data, content.nbytes)).values()
            for address in self._reached:
                kept[table.values() == address] = self._moved(address)


def _size(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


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


def _typed(place: View | Buffer, types: set[str]) -> View | None:
    """The memory as the kernel sees it. None if it sees it as several types, or as none."""
    if isinstance(place, View):
        size, is_float = place.itemsize, dtypes.is_float(place.dtype)
        if place.dtype in types or (types == {f"int{8 * size}"} and not is_float):
            return place
        if place.covers_buffer():
            return _typed(place.buffer, types)
        return None
    if len(types) != 1:
        return None
    whole = View(place, *types, 0, (), ())
    return replace(whole, shape=(place.nbytes // whole.itemsize,), strides=(1,))
