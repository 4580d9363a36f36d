"""The allocations that one launch reaches, as the runtime's records of them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_device.buffers import DEFINED, Buffer, lazy_zeros
from gpuemu_device.pages import touched
from gpuemu_device.sanitizer.partial import keep_only_stored
from gpuemu_device.streams.footprints import trace_for
from gpuemu_ptx.engine import runtime
from gpuemu_ptx.engine.heap import HEAP
from gpuemu_ptx.engine.spans import Finder, Span

_WIDEST_STORE = 16
_WORTH_A_LOOK = 8  # a launch that stored to less than one part in this many is unlikely to have filled it


@dataclass
class Reached:
    span: Span
    record: Any  # layout.Region
    argument: int | None = None  # the offset in the parameters of the first pointer into it
    pointer: int = 0  # that pointer, or else its start


class Regions:
    def __init__(self, find: Finder, own: Sequence[Span]) -> None:
        """`own` are the module's variables and the like, of which the caller knows nothing."""
        self._find, self._own = find, own
        self._by_buffer: dict[Buffer, Reached] = {}
        self._stray_store = 0  # the narrowest through an unknown pointer
        self._touches: dict[Buffer, np.ndarray] = {}
        self.reached: list[Reached] = []
        self.roots = np.zeros(0, np.uint64)

    def find(self, address: int) -> Span | None:
        for span in self._own:
            if 0 <= address - span.buffer.address < span.buffer.nbytes:
                return span
        return HEAP.find(address) or self._find(address) if address else None

    def bind(self, pointers: Sequence[tuple[int, int | None]], stores: Mapping[int, int]) -> None:
        """`pointers` are the values of the roots, with their offsets among the parameters."""
        found = [
            self.add(value, argument) or self.add(value - bool(value), argument)
            for value, argument in pointers
        ]
        self.roots = np.array([ctypes.addressof(each.record) if each else 0 for each in found], np.uint64)
        for roots, size in stores.items():
            numbers = [number for number in range(roots.bit_length()) if roots >> number & 1]
            targets = [each for number in numbers if (each := found[number])]
            if not targets and (not numbers or any(pointers[number][0] for number in numbers)):
                self._stray_store = min(size, self._stray_store or size)
                targets = self.reached
            for each in targets:
                _expect_store(each.record, size)

    def add(self, address: int, argument: int | None = None) -> Reached | None:
        span = self.find(address)
        if span is None:
            return None
        buffer = span.buffer
        if buffer not in self._by_buffer:
            record = runtime.library().gpuemu_add_region(buffer.address, buffer.nbytes).contents
            record.fill, record.freed, record.read_only = buffer.fill, span.freed, span.read_only
            record.states = 0 if buffer.states is None else buffer.states.ctypes.data
            record.shift = _WIDEST_STORE.bit_length() - 1
            if trace_for(buffer):
                self._touches[buffer] = lazy_zeros(buffer.nbytes, sparse=True)
                record.touched = self._touches[buffer].ctypes.data
            if self._stray_store:
                _expect_store(record, self._stray_store)
            self._by_buffer[buffer] = Reached(
                span, record, argument, buffer.address if argument is None else address
            )
            self.reached.append(self._by_buffer[buffer])
        return self._by_buffer[buffer]

    def holding(self, address: int) -> Reached | None:
        return next(
            (each for each in self.reached if 0 <= address - each.record.base < each.record.bytes), None
        )

    def give_states(self, index: int) -> None:
        each = self.reached[index]
        each.record.states = each.span.buffer.need_states().ctypes.data

    def note_freed(self, span: Span) -> None:
        if each := self._by_buffer.get(span.buffer):
            each.span = span
            runtime.library().gpuemu_free_region(ctypes.addressof(each.record))

    def having(self, word: str) -> Iterator[Reached]:
        """Those of the caller's allocations in whose record this word is set."""
        return (each for each in self.reached if getattr(each.record, word) and each.span.memory is None)

    @property
    def may_store_anywhere(self) -> bool:
        return bool(self._stray_store)

    def forget_unstored(self, share: float, *, atomics: bool) -> None:
        """Only this share of the blocks ran. With atomics, they might have changed even what the others stored."""
        for each in (each for each in self.reached if each.record.may_write):
            if atomics:
                each.span.buffer.forget()
            else:
                keep_only_stored(
                    each.span.buffer, 1 << each.record.shift, _finished_stores(each.record), share
                )

    def settle(self) -> None:
        """An allocation that is now wholly defined needs no states, and so is quick to read."""
        self._report_footprints()
        for each in self.reached:
            buffer = each.span.buffer
            states = buffer.states if each.record.stored_bytes * _WORTH_A_LOOK >= buffer.nbytes else None
            if states is not None and states.min() == states.max() == buffer.fill:
                buffer.states, buffer.fill, buffer.origin = None, DEFINED, None

    def _report_footprints(self) -> None:
        for buffer, marks in self._touches.items():
            if trace := trace_for(buffer):
                trace.add_marks(buffer, touched(marks))


def _finished_stores(record: Any) -> Iterator[tuple[int, np.ndarray]]:
    found = (ctypes.c_uint64 * 3)()
    runtime.library().gpuemu_finished_stores(ctypes.addressof(record), found)
    writers, oldest, newest = found
    if writers:
        shadow = (ctypes.c_uint64 * (record.bytes >> record.shift)).from_address(writers)
        for first, stamps in touched(np.frombuffer(memoryview(shadow), np.uint64)):
            yield first, (stamps >= oldest) & (stamps < newest)


def _expect_store(record: Any, size: int) -> None:
    record.may_write = not record.read_only
    record.shift = min(record.shift, size.bit_length() - 1)
