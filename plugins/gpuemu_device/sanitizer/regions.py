"""The tensors that one launch may touch, as the table that the native checks read."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_device.buffers import DEFINED, TAINTED, UNWRITTEN, Buffer, View, lazy_zeros
from gpuemu_device.formats import FLOATS, numpy_dtype
from gpuemu_device.sanitizer.layout import ADDRESS_MASK, MAX_AXES, REGION_WORDS, TAG_SHIFT, TWINNED, Region
from gpuemu_device.sanitizer.partial import keep_only_stored
from gpuemu_device.sanitizer.races import Shadow
from gpuemu_device.streams.footprints import Touch, trace_for

Resolver = Callable[[int], Buffer | None]
MAX_REGIONS = (1 << 15) - 1
_FILLED_BY_A_PROGRAM = 16 << 20  # bytes; a larger output is probably sparse, and is not scanned
_TWIN_FORMATS = {FLOATS[format].dtype: index + 1 for index, format in enumerate(TWINNED)}


@dataclass(frozen=True)
class Use:
    """What a kernel may do through one pointer argument."""

    loads: bool = False
    stores: bool = False
    atomics: bool = False
    acquires: bool = False
    smallest: int = 8  # bytes in its narrowest access

    def __or__(self, other: Use) -> Use:
        if self is _UNUSED and other.smallest <= self.smallest:
            return other
        return Use(
            self.loads or other.loads,
            self.stores or other.stores,
            self.atomics or other.atomics,
            self.acquires or other.acquires,
            min(self.smallest, other.smallest),
        )

    @property
    def writes(self) -> bool:
        return self.stores or self.atomics


_UNUSED = Use()


@dataclass(frozen=True)
class Entry:
    name: str
    view: View
    slot: int | None  # the kernel's parameter; None if it was reached through a raw address


class Regions:
    def __init__(
        self,
        arguments: Sequence[Entry],
        uses: Mapping[int | None, Use],
        programs: int,
        resolve: Resolver | None,
        *,
        exact: bool,
    ) -> None:
        """`uses` is by slot; None is through raw addresses."""
        self.resolve, self.exact = resolve, exact
        self.entries: list[Entry] = []  # entry i has tag i + 1
        self.table = np.zeros((1 + len(arguments), REGION_WORDS), np.int64)
        self.tracking = False
        self._shadows: dict[Buffer, list[Shadow]] = {}
        self._held: list[np.ndarray] = []
        self._clashes: dict[Buffer, tuple[np.ndarray, Mapping[str, Any]]] = {}
        self._reached: dict[tuple[Buffer, str], int] = {}
        self._uses: dict[Buffer, Use] = defaultdict(lambda: uses.get(None, _UNUSED))
        for entry in arguments:
            self._uses[entry.view.buffer] |= uses.get(entry.slot, _UNUSED)
        self._deferred = {
            entry.view.buffer for entry in arguments if self._is_fresh_output(entry.view, programs)
        }
        self.pointers = {entry.slot: self._add(entry) for entry in arguments}

    def field(self, name: Region) -> list[tuple[Entry, int]]:
        """The entries where this field is not zero."""
        column = self.table[1:, name].tolist()
        return [(entry, value) for entry, value in zip(self.entries, column, strict=False) if value]

    def entry_of(self, pointer: int) -> Entry | None:
        tag = pointer >> TAG_SHIFT
        return self.entries[tag - 1] if 1 <= tag <= len(self.entries) else None

    def start_of(self, entry: Entry) -> int:
        """The tagged address of its first element."""
        return int(self.table[self.entries.index(entry) + 1, Region.START])

    def start_tracking(self) -> None:
        """Taints may now be stored, so every buffer that can be written needs states."""
        self.tracking = True
        self.settle()
        for row, entry in zip(self.table[1:], self.entries, strict=False):
            row[Region.FILL], row[Region.STATES] = entry.view.buffer.fill, self._states(entry.view.buffer)

    def rehearsal(self, pointer: int, size: int) -> Regions:
        """The same tensors with no shadows, except that the element at `pointer` counts as unwritten."""
        twin, buffer = copy.copy(self), self.entries[(pointer >> TAG_SHIFT) - 1].view.buffer
        twin.table, twin.tracking = self.table.copy(), True
        twin.table[:, [Region.STATES, Region.FILL, Region.WRITERS, Region.TWIN_FORMAT, Region.TAINTS]] = 0
        states = lazy_zeros(buffer.nbytes, sparse=True)
        states[(pointer & ADDRESS_MASK) - buffer.address :][:size] = UNWRITTEN
        twin.table[self._tags(buffer), Region.STATES] = self._hold(states)
        return twin

    def forget_readers(self, buffer: Buffer) -> None:
        self.table[self._tags(buffer), Region.READERS] = 0

    def tolerate_clashes(self, buffer: Buffer, origin: Mapping[str, Any]) -> bool:
        """Let stores to a buffer race from now on, unless the launch could see the outcome."""
        use = self._uses[buffer]
        if use.loads or use.atomics or buffer in self._clashes:
            return False
        record = lazy_zeros(self._shadows[buffer][0].granules, sparse=True)
        self._clashes[buffer] = record, origin
        self.table[self._tags(buffer), Region.CLASHES] = record.ctypes.data
        return True

    def taint_clashes(self) -> None:
        """What racing stores leave is as undefined as what nobody wrote."""
        for buffer, (record, origin) in self._clashes.items():
            granule = self._uses[buffer].smallest
            places = np.flatnonzero(record)[:, None] * granule + np.arange(granule)
            buffer.need_states()[places] = TAINTED ^ buffer.fill
            buffer.origin = origin

    def _tags(self, buffer: Buffer) -> list[int]:
        return [tag for tag, entry in enumerate(self.entries, 1) if entry.view.buffer is buffer]

    def atomics_may_meet_undefined(self) -> bool:
        return any(use.atomics and not buffer.defined for buffer, use in self._uses.items())

    def tag(self, address: int, dtype: np.dtype[Any], name: str | None = None) -> int:
        """A raw address as a pointer into its allocation; one that has none stays as it is, and faults."""
        buffer = self._find(address) or self._find(address - 1)
        if buffer is None:
            return address & ADDRESS_MASK
        if (buffer, dtype.name) not in self._reached:
            if len(self.entries) == MAX_REGIONS:
                raise Unsupported(f"the emulator follows raw addresses into at most {MAX_REGIONS} tensors")
            known = (entry.name for entry in self.entries if entry.view.buffer is buffer)
            name = next(known, name or f"the tensor at {buffer.address:#x}")
            view = View(buffer, dtype.name, 0, (buffer.nbytes // dtype.itemsize,), (1,))
            start = self._add(Entry(name, view, None))
            self._reached[buffer, dtype.name] = start - buffer.address
        return address + self._reached[buffer, dtype.name]

    def _find(self, address: int) -> Buffer | None:
        found = self.resolve(address) if self.resolve and 0 < address <= ADDRESS_MASK else None
        return found or next((b for b in self._uses if 0 <= address - b.address < b.nbytes), None)

    def _add(self, entry: Entry) -> int:
        self.entries.append(entry)
        tag, view, buffer = len(self.entries), entry.view, entry.view.buffer
        if tag == len(self.table):
            self.table = np.concatenate([self.table, np.zeros_like(self.table)])
        use, size, row = self._uses[buffer], view.itemsize, [0] * REGION_WORDS
        row[Region.BUFFER] = buffer.address + (tag << TAG_SHIFT)
        row[Region.BYTES] = buffer.nbytes
        row[Region.START] = row[Region.BUFFER] + view.offset * size
        row[Region.EXTENT], row[Region.RUN], axes = _outline(view)
        if axes:
            row[Region.AXES] = len(axes)
            row[len(Region) : len(Region) + 2 * len(axes)] = [word for axis in axes for word in axis]
        row[Region.FILL], row[Region.STATES] = buffer.fill, self._states(buffer)
        row[Region.GRANULE] = use.smallest.bit_length() - 1
        row[Region.WRITERS], row[Region.READERS] = self._race_shadows(buffer, use)
        if self.exact and view.dtype in _TWIN_FORMATS and (use.writes or view.dtype in buffer.twins):
            row[Region.TWINS] = buffer.need_twins(numpy_dtype(view.dtype)).ctypes.data
            row[Region.TWIN_FORMAT] = _TWIN_FORMATS[view.dtype]
        self.table[tag] = row
        return row[Region.START]

    def _states(self, buffer: Buffer) -> int:
        if (
            buffer not in self._deferred
            and self._uses[buffer].writes
            and (self.tracking or not buffer.defined)
        ):
            buffer.need_states()
        return 0 if buffer.states is None else self._hold(buffer.states)

    def _race_shadows(self, buffer: Buffer, use: Use) -> list[int]:
        """Of writers and of readers. Memory that is only read, or only updated atomically, cannot race."""
        if buffer not in self._shadows:
            needed = (use.stores or (use.atomics and (use.loads or use.acquires))) * (1 + use.loads)
            if trace_for(buffer):  # another stream may race with any access
                needed = 1 + use.loads
            self._shadows[buffer] = [Shadow(buffer.nbytes // use.smallest) for _ in range(needed)]
        return [*(shadow.address for shadow in self._shadows[buffer]), 0, 0][:2]

    def _is_fresh_output(self, view: View, programs: int) -> bool:
        """An unwritten tensor that the launch only stores to, and may well fill."""
        buffer, use = view.buffer, self._uses[view.buffer]
        if buffer.defined or buffer.states is not None or not use.stores or use.loads or use.atomics:
            return False
        return view.covers_buffer() and buffer.nbytes <= programs * _FILLED_BY_A_PROGRAM

    def settle(self) -> None:
        """Work out the states of fresh outputs from their writers' stamps; most turn out to need none."""
        while self._deferred:
            buffer = self._deferred.pop()
            writers, granule = self._shadows[buffer][0], self._uses[buffer].smallest
            if writers.count() * granule == buffer.nbytes:
                buffer.fill = DEFINED
                continue
            for first, stamped in writers.stamped():
                states = np.repeat(stamped * np.uint8(buffer.fill), granule)
                buffer.need_states()[first * granule :][: len(states)] = states

    def report_footprints(self, *, sampled: bool) -> None:
        for buffer, shadows in self._shadows.items():
            if trace := trace_for(buffer):
                use = self._uses[buffer]
                touches = Touch.ATOMIC if use.atomics else Touch.WRITE, Touch.READ
                for touch, shadow in zip(touches, shadows, strict=False):
                    trace.add(buffer, touch, use.smallest, shadow.stamped(sparse=sampled))

    def forget_unstored(self, share: float) -> None:
        """Only this share of the programs ran. With atomics, they might have changed even what the others stored."""
        atomics = any(use.atomics or use.acquires for use in self._uses.values())
        for buffer, use in self._uses.items():
            if use.writes and atomics:
                buffer.forget()
            elif use.writes:
                keep_only_stored(buffer, use.smallest, self._shadows[buffer][0].stamped(sparse=True), share)

    def _hold(self, array: np.ndarray) -> int:
        self._held.append(array)
        return int(array.ctypes.data)


def _outline(view: View) -> tuple[int, int, list[tuple[int, int]]]:
    """In bytes: the view's extent, its innermost run, and the (stride, size) of the axes around that."""
    if 0 in view.shape:
        return 0, 0, []
    axes, size = view.axes(), view.itemsize
    extent, nested = 1, True
    for count, stride in axes:
        nested = nested and stride >= extent
        extent += (count - 1) * stride
    if (
        view.offset < 0
        or min(view.strides, default=0) < 0
        or (view.offset + extent) * size > view.buffer.nbytes
    ):
        raise Unsupported(
            f"a tensor of shape {view.shape} and strides {view.strides} does not fit its storage"
        )
    if not nested or len(axes) > MAX_AXES:  # axes that interleave: only the extent is checked
        return extent * size, extent * size, []
    run = axes.pop(0)[0] if axes and axes[0][1] == 1 else 1
    return extent * size, run * size, [(stride * size, count) for count, stride in reversed(axes)]
