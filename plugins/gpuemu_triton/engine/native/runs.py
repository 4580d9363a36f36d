"""The load and store instructions: sixteen consecutive elements at a time, where they are plainly fine.

A vector with anything unusual about it goes to `memory`, which alone decides that something is wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpuemu_device.llvm.builder import Val, size_of
from gpuemu_device.llvm.jit import Routine
from gpuemu_device.sanitizer import races
from gpuemu_device.sanitizer.checks import region_of, room
from gpuemu_device.sanitizer.layout import ADDRESS_MASK, LANES, UNDEFINED, Machine, Region
from gpuemu_triton.engine.native.memory import (
    Element,
    Operands,
    Stream,
    check_lanes_agree,
    load_lanes,
    store_lanes,
)
from gpuemu_triton.engine.native.steps import Step, instruction


@dataclass(frozen=True)
class _Row:
    """One row of a stream, where it is known beforehand whether the row holds one value."""

    start: Val
    type: str
    varies: bool

    def at(self, column: Val, lanes: int = LANES) -> Val:
        if not self.varies:
            return self.start.load(self.type).splat(lanes)
        return (self.start + column * size_of(self.type)).load(self.type, lanes)


@dataclass(frozen=True)
class _Vector:
    index: Val
    active: Val
    lanes: Val  # `active` as bits
    start: Val  # where lane 0 points
    is_consecutive: Val
    value: Val  # to store, or for masked lanes to load


class _Runs(Operands):
    """Keeps the fields of the first pointer's region in the processor's registers."""

    def __init__(self, step: Step, element: Element, offset_type: str, varying: tuple[bool, ...]) -> None:
        super().__init__(step, element, offset_type)
        self.varying, self.values = varying, self.stream()
        self.region = region = region_of(step.machine, self.pointers(self.fn.word(0), 0))
        self.buffer, self.states, self.fill = (
            region[Region.BUFFER],
            region[Region.STATES],
            region[Region.FILL],
        )
        self.shadows = region[Region.WRITERS], region[Region.READERS]
        self.log_size = element.size.bit_length() - 1
        self.same_granule = region[Region.GRANULE].eq(self.log_size)
        self.twin_start = region[Region.TWINS]
        self.has_twins = region[Region.TWIN_FORMAT].eq(element.twin_format)
        # A whole vector is known to be inside the view if it starts in [low, low + starts).
        self.low, self.starts = self.fn.variable(0), self.fn.variable(0)

    @contextmanager
    def vectors(self) -> Iterator[_Vector]:
        fn, columns = self.fn, self.fn.word(1) << self.shift
        present = self.step.within(fn.word(0), columns)
        streams: tuple[Stream, ...] = (self.bases, self.offsets, self.mask, self.values)
        types = ("i64", self.offset_type, "i1", self.element.lane)
        with fn.loop(self.count >> self.shift) as row:
            bases, offsets, mask, values = (
                _Row(stream.start + row * stream.row_stride * size_of(type), type, varies)
                for stream, type, varies in zip(streams, types, self.varying, strict=True)
            )
            with fn.loop(columns, LANES) as column:
                active = mask.at(column) & present
                first = offsets.at(column, 0)
                start = bases.at(column, 0) + first.to("i64", signed=True) * self.element.size
                if bases.varies or self.offset_type != "i32":
                    pointers = (
                        bases.at(column) + offsets.at(column).to("i64", signed=True) * self.element.size
                    )
                    consecutive = ~(pointers.ne(self.spread(start)) & active).any()
                else:
                    apart = offsets.at(column).ne(fn.vector("i32", range(LANES)) + first)
                    consecutive = ~(apart & active).any() & (first < 2**31 - LANES)
                yield _Vector(
                    row * columns + column, active, active.bitmask(), start, consecutive, values.at(column)
                )

    def spread(self, start: Val) -> Val:
        return self.fn.vector("i64", range(0, LANES * self.element.size, self.element.size)) + start

    def require_inside(self, vector: _Vector, give_up: Callable[[], None]) -> None:
        fn, size = self.fn, self.element.size
        with fn.when(~vector.is_consecutive | (vector.start & (size - 1)).ne(0)):
            give_up()
        with fn.when(~(vector.start - self.low.get()).below(self.starts.get())):
            first = vector.start + vector.lanes.count_zeros("cttz") * size
            end = vector.start + (fn.word(64) - vector.lanes.count_zeros("ctlz")) * size
            available = room(fn, self.region, first)
            self.low.set(first)
            self.starts.set((available - (LANES * size - 1)).intrinsic("smax", 0))
            with fn.when(available < end - first):
                give_up()
        # The next program usually wants the memory that follows this block.
        ((vector.start & ADDRESS_MASK) + self.count * size).prefetch()

    def claim(self, vector: _Vector, changed: Val | None, give_up: Callable[[], None]) -> None:
        fn, (writers, readers) = self.fn, self.shadows
        with fn.when(writers.ne(0)):
            with fn.when(~self.same_granule | readers.eq(0) if changed is None else ~self.same_granule):
                give_up()
            index = (vector.start - self.buffer).binary("ashr", "", self.log_size)
            with fn.when(
                ~races.claim_run(self.step.frame, self.region, self.shadows, index, vector.lanes, changed)
            ):
                give_up()

    def state_address(self, vector: _Vector) -> Val:
        return self.states + (vector.start - self.buffer)

    def defined(self) -> Val:
        """The states of a vector's bytes where they are all defined."""
        return (self.fill * 0x0101010101010101).to(self.element.raw).splat(LANES)

    def twin_address(self, vector: _Vector) -> Val:
        return self.twin_start + (vector.start - self.buffer) * (8 // self.element.size)

    def one_by_one(self, routine: Routine, vector: _Vector) -> None:
        with self.fn.when(routine(self.fn, *self.fn.arguments, vector.index).eq(0)):
            self.fn.give(0)


@instruction
def load(step: Step, element: Element, offset_type: str, varying: tuple[bool, ...], volatile: bool) -> None:
    """Further operands: the value of masked lanes, the result and its taint."""
    fn, access = step.fn, _Runs(step, element, offset_type, varying)
    target, taints = step.register(), step.register()
    if volatile:
        access.acquire()
    with fn.loop(access.tracking.select(access.count, 0), LANES) as index:
        (taints + index).store(fn.constant("i8", 0).splat(LANES))
    with access.vectors() as vector, fn.block() as done:
        place = target + vector.index * size_of(element.lane)
        with fn.when(vector.lanes.eq(0)):
            place.store(vector.value)
            done()
        if not volatile:
            with fn.block() as give_up:
                place.store(vector.active.select(_load_run(access, vector, give_up), vector.value))
                done()
        access.one_by_one(Routine(load_lanes, 4, (element, offset_type, volatile)), vector)


def _load_run(access: _Runs, vector: _Vector, give_up: Callable[[], None]) -> Val:
    fn, element = access.fn, access.element
    access.require_inside(vector, give_up)
    with fn.when((access.states | access.fill).ne(0)):
        with fn.when(access.states.eq(0)):
            give_up()
        states = access.state_address(vector).load_where(vector.active, element.raw)
        with fn.when((states.ne(access.defined()) & vector.active).any()):
            give_up()
    access.claim(vector, None, give_up)
    access.region[Region.READ] = 1
    raw = (vector.start & ADDRESS_MASK).load_where(vector.active, element.raw)
    value = fn.variable(element.decode(raw))
    if element.twinned:
        with fn.when(access.has_twins):
            twins = access.twin_address(vector).load_where(vector.active, "double")
            value.set(element.encode(twins).eq(raw).select(twins, value.get()))
    return value.get()


@instruction
def store(step: Step, element: Element, offset_type: str, varying: tuple[bool, ...]) -> None:
    """Further operands: the values and their taint."""
    fn, access = step.fn, _Runs(step, element, offset_type, varying)
    taints = access.stream()
    step.machine[Machine.CHANGES] = step.machine[Machine.CHANGES] + 1
    # Lanes cannot share an address while each vector is a run that starts after the one before it.
    end, may_overlap = fn.variable(0), fn.variable(fn.constant("i1", 0))
    with access.vectors() as vector, fn.when(vector.lanes.ne(0)), fn.block() as done:
        may_overlap.set(may_overlap.get() | ~vector.is_consecutive | (vector.start < end.get()))
        end.set(vector.start + (fn.word(64) - vector.lanes.count_zeros("ctlz")) * element.size)
        with fn.block() as give_up:
            with fn.when(access.tracking):
                tainted = (taints.at(vector.index, "i8") & UNDEFINED).ne(0) & vector.active
                with fn.when(tainted.any() | step.machine[Machine.REHEARSING].ne(0)):
                    give_up()
            _store_run(access, vector, give_up)
            done()
        access.one_by_one(Routine(store_lanes, 4, (element, offset_type)), vector)
    with fn.when(may_overlap.get() & step.machine[Machine.REHEARSING].eq(0)):
        agree = Routine(check_lanes_agree, 3, (element, offset_type))(fn, *fn.arguments)
        with fn.when(agree.eq(0)):
            fn.give(0)


def _store_run(access: _Runs, vector: _Vector, give_up: Callable[[], None]) -> None:
    fn, element, active = access.fn, access.element, vector.active
    access.require_inside(vector, give_up)
    address, raw = vector.start & ADDRESS_MASK, element.encode(vector.value)
    access.claim(vector, (address.load_where(active, element.raw).ne(raw) & active).bitmask(), give_up)
    with fn.when(access.states.ne(0)):
        access.state_address(vector).store_where(active, access.defined())
    if element.twinned:
        with fn.when(access.has_twins):
            access.twin_address(vector).store_where(active, vector.value)
    access.region[Region.WRITTEN] = 1
    address.store_where(active, raw)
