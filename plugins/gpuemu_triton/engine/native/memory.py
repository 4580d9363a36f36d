"""Loads, stores and atomics, element by element. Nothing touches memory before `checks` has passed it.

`runs` does the same for consecutive elements that are plainly fine, and hands all others to this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpuemu_device.formats import FLOATS
from gpuemu_device.llvm.builder import Function, Val, size_of
from gpuemu_device.llvm.floats import decode, encode, round_to
from gpuemu_device.sanitizer.checks import (
    are_elements,
    check_bounds,
    check_overwritten,
    check_races,
    read_taint,
    region_of,
    room,
    write_taint,
)
from gpuemu_device.sanitizer.layout import (
    ADDRESS_MASK,
    LANES,
    TWINNED,
    UNDEFINED,
    Access,
    Frame,
    Machine,
    Region,
    Segment,
)
from gpuemu_device.sanitizer.races import segment
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.engine.native.steps import Step, instruction, open_segment
from gpuemu_triton.ir.model import Type


@dataclass(frozen=True)
class Element:
    """How one type lies in memory and in a register."""

    format: str  # the IR's name
    lane: str

    @property
    def size(self) -> int:
        return Type(self.format).itemsize

    @property
    def raw(self) -> str:
        return f"i{8 * self.size}"

    @property
    def twinned(self) -> bool:
        return self.lane == "double" and self.format in TWINNED

    @property
    def twin_format(self) -> int:
        return TWINNED.index(self.format) + 1 if self.format in TWINNED else -1

    def decode(self, raw: Val) -> Val:
        return (decode(raw, self.format) if self.format in FLOATS else raw).to(self.lane)

    def encode(self, value: Val) -> Val:
        if self.format not in FLOATS:
            return value.to(self.raw)
        if self.twinned:
            return encode(round_to(value.to("float"), self.format), self.format)
        return encode(value if self.format == "f64" else value.to("float"), self.format)


@dataclass(frozen=True)
class Stream:
    """An operand as rows of 2^shift columns. `step` is 1, or 0 if a row holds one value."""

    shift: Val
    start: Val
    row_stride: Val
    step: Val

    def at(self, index: Val, type: str, lanes: int = LANES) -> Val:
        row = index >> self.shift
        column = index - (row << self.shift)
        address = self.start + (row * self.row_stride + column * self.step) * size_of(type)
        value = address.fn.variable(address.load(type).splat(lanes))
        if lanes:
            with address.fn.when(self.step.ne(0)):
                value.set(address.load(type, lanes))
        return value.get()


class Operands:
    """Common to all accesses: site, count, log2(columns), the pointers' bases and offsets, and the mask.

    Lane i points to bases[i] + offsets[i] * size, so most kernels never build their pointers.
    """

    def __init__(self, step: Step, element: Element, offset_type: str) -> None:
        self.step, self.fn, self.element, self.offset_type = step, step.fn, element, offset_type
        self.site, self.count, self.shift = step.word(), step.word(), step.word()
        self.bases, self.offsets, self.mask = self.stream(), self.stream(), self.stream()
        self.tracking = step.machine[Machine.TRACKING].ne(0)

    def stream(self) -> Stream:
        return Stream(self.shift, self.step.register(), self.step.word(), self.step.word())

    def pointers(self, index: Val, lanes: int) -> Val:
        offsets = self.offsets.at(index, self.offset_type, lanes).to("i64", signed=True)
        return self.bases.at(index, "i64", lanes) + offsets * self.element.size

    def active(self, index: Val) -> Val:
        return self.mask.at(index, "i1") & self.step.within(index, self.count)

    @contextmanager
    def each_lane(self, index: Val, lanes: Val, writes: bool) -> Iterator[tuple[Val, Val]]:
        """The active lanes in order, each with its pointer, once that is known to be in bounds."""
        remaining = self.fn.variable(lanes)
        with self.fn.repeat(lambda: remaining.get().ne(0)):
            lane = remaining.get().count_zeros("cttz")
            remaining.set(remaining.get() & (remaining.get() - 1))
            pointer = self.pointers(index + lane, 0)
            self.require(check_bounds, pointer, self.element.size, writes, self.site)
            yield lane, pointer

    def require(self, check: Callable[..., Val], *arguments: Val | int) -> Val:
        answer = check(self.fn, self.step.frame, self.step.machine, *arguments)
        with self.fn.when(answer < 0):
            self.fn.give(0)
        return answer

    def twins(self, pointers: Val, active: Val) -> tuple[Val, Val]:
        """The addresses of the elements' float64 twins, and which lanes have one."""
        regions = region_of(self.step.machine, pointers)

        def field(name: int) -> Val:
            return (regions + 8 * name).load_where(active, "i64")

        index = (pointers - field(Region.BUFFER)) // self.element.size
        kept = field(Region.TWIN_FORMAT).eq(self.element.twin_format)
        return field(Region.TWINS) + index * 8, active & kept

    def decode(self, raw: Val, pointers: Val, active: Val) -> Val:
        value = self.element.decode(raw)
        if not self.element.twinned:
            return value
        addresses, kept = self.twins(pointers, active)
        twins = addresses.load_where(kept, "double")
        return (kept & self.element.encode(twins).eq(raw)).select(twins, value)

    def keep_twins(self, value: Val, pointers: Val, active: Val) -> None:
        if self.element.twinned:
            addresses, kept = self.twins(pointers, active)
            addresses.store_where(kept, value)

    def acquire(self) -> None:
        machine = self.step.machine
        machine[Machine.CLOCK] = self.step.frame[Frame.ACQUIRED] = machine[Machine.CLOCK] + 1


def load_lanes(fn: Function, element: Element, offset_type: str, volatile: bool) -> None:
    """Load the vector at the index in the fourth argument. Returns 0 if the launch has to stop."""
    step, index, size = Step(fn), fn.arguments[3], element.size
    access = Operands(step, element, offset_type)
    other, target, taints = access.stream(), step.register(), step.register()
    active, pointers = access.active(index), access.pointers(index, LANES)
    with fn.block() as checked:
        region = region_of(step.machine, access.pointers(index + active.bitmask().count_zeros("cttz"), 0))
        with fn.when(_is_plain_gather(region, pointers, active, size)):
            region[Region.READ] = 1
            checked()
        with access.each_lane(index, active.bitmask(), writes=False) as (lane, pointer):
            taint = access.require(read_taint, pointer, size, access.site)
            with fn.when(taint.ne(0)):
                (taints + index + lane).store(taint.to("i8"))
            access.require(check_races, pointer, size, Access.VOLATILE_LOAD if volatile else Access.LOAD, 0)
    value = access.decode((pointers & ADDRESS_MASK).load_where(active, element.raw), pointers, active)
    (target + index * size_of(element.lane)).store(active.select(value, other.at(index, element.lane)))
    fn.give(1)


def _is_plain_gather(region: Val, pointers: Val, active: Val, size: int) -> Val:
    """Whether all lanes are in one view that is defined and that nothing writes."""
    fn, offsets = region.fn, pointers - region[Region.START]
    limit = (region[Region.EXTENT] - (size - 1)).intrinsic("smax", 0)
    fine = fn.variable(offsets.below(limit) & (pointers & (size - 1)).eq(0))
    with fn.when(region[Region.AXES].ne(0)):
        fine.set(fine.get() & are_elements(region, offsets, size))
    shadows = region[Region.STATES] | region[Region.FILL] | region[Region.WRITERS]
    return shadows.eq(0) & ~(~fine.get() & active).any()


def store_lanes(fn: Function, element: Element, offset_type: str) -> None:
    """Store the vector at the index in the fourth argument. Returns 0 if the launch has to stop."""
    access, index = Operands(Step(fn), element, offset_type), fn.arguments[3]
    values, taints = access.stream(), access.stream()
    active, value = access.active(index), values.at(index, element.lane)
    raw = element.encode(value)
    with access.each_lane(index, active.bitmask(), writes=True) as (lane, pointer):
        taint = access.tracking.select(taints.at(index + lane, "i8", 0) & UNDEFINED, 0)
        _write(access, pointer, raw.lane(lane), taint, Access.STORE)
    access.keep_twins(value, access.pointers(index, LANES), active)
    fn.give(1)


def check_lanes_agree(fn: Function, element: Element, offset_type: str) -> None:
    """After a store, each lane must find its own value in memory. Returns 0 if the launch has to stop."""
    access = Operands(Step(fn), element, offset_type)
    values, taints = access.stream(), access.stream()
    with fn.loop(access.count, LANES) as index:
        active, pointers = access.active(index), access.pointers(index, LANES)
        found = (pointers & ADDRESS_MASK).load_where(active, element.raw)
        lost = found.ne(element.encode(values.at(index, element.lane))) & active
        with access.each_lane(index, lost.bitmask(), writes=True) as (lane, pointer):
            taint = access.tracking.select(taints.at(index + lane, "i8", 0) & UNDEFINED, 0)
            answer = check_overwritten(fn, access.step.machine, pointer, element.size, taint)
            with fn.when(answer < 0):
                fn.give(0)
    fn.give(1)


def _write(access: Operands, pointer: Val, raw: Val, taint: Val, kind: Val | Access) -> None:
    address, size = pointer & ADDRESS_MASK, access.element.size
    access.require(check_races, pointer, size, kind, address.load(raw.type) ^ raw)
    write_taint(access.fn, access.step.machine, pointer, size, taint)
    with access.fn.when(access.step.machine[Machine.REHEARSING].eq(0)):
        address.store(raw)


@contextmanager
def _plain_run(access: Operands, index: Val) -> Iterator[Val]:
    """Where lane 0 points, if the lanes are consecutive elements of a view that is defined and has no shadows."""
    fn, size, active = access.fn, access.element.size, access.active(index)
    start, lanes = access.pointers(index, 0), active.bitmask()
    region = region_of(access.step.machine, start)
    apart = access.pointers(index, LANES).ne(fn.vector("i64", range(0, LANES * size, size)) + start)
    shadows = region[Region.STATES] | region[Region.FILL] | region[Region.WRITERS]
    is_plain = (shadows | start & (size - 1)).eq(0) & ~access.tracking & ~(apart & active).any()
    reach = (fn.word(64) - lanes.count_zeros("ctlz")) * size
    with fn.when(is_plain & lanes.ne(0)), fn.when(room(fn, region, start) >= reach):
        region[Region.READ] = region[Region.WRITTEN] = 1
        yield start


def _update_run(
    access: Operands, index: Val, start: Val, update: Formula, values: Stream, target: Val
) -> None:
    element, machine, active = access.element, access.step.machine, access.active(index)
    pointers, address = access.pointers(index, LANES), start & ADDRESS_MASK
    old_raw = address.load_where(active, element.raw)
    old = access.decode(old_raw, pointers, active)
    new = update(old, values.at(index, element.lane))
    raw = element.encode(new)
    address.store_where(active, raw)
    access.keep_twins(new, pointers, active)
    machine[Machine.CHANGES] = machine[Machine.CHANGES] + (raw.ne(old_raw) & active).bitmask().intrinsic(
        "ctpop"
    )
    (target + index * size_of(element.lane)).store(active.select(old, 0))


@instruction
def atomic(step: Step, element: Element, offset_type: str, update: Formula | None, replaces: bool) -> None:
    """Writes update(old, value), or with no `update` the value where the old bits are the expected ones.

    Further operands: the values, the expected values, the taint of both, the Access, whether it
    releases, the result and its taint. Tracking must be on already if the memory may be undefined.
    """
    fn, access, machine = step.fn, Operands(step, element, offset_type), step.machine
    values, expected, taints = access.stream(), access.stream(), access.stream()
    kind, releases = step.word(), step.word()
    target, target_taints = step.register(), step.register()
    with fn.when(kind.eq(Access.ACQUIRING_ATOMIC)):
        access.acquire()
    one, changes_before = fn.constant("i1", 1).splat(1), machine[Machine.CHANGES]
    with fn.loop(access.count, LANES) as index:
        (target + index * size_of(element.lane)).store(fn.constant(element.lane, 0).splat(LANES))
        (target_taints + index).store(fn.constant("i8", 0).splat(LANES))
        remaining = fn.variable(access.active(index).bitmask())
        if update:
            with _plain_run(access, index) as start:
                _update_run(access, index, start, update, values, target)
                remaining.set(0)
        with access.each_lane(index, remaining.get(), writes=True) as (lane, pointer):
            at = index + lane
            old_taint = access.require(read_taint, pointer, element.size, access.site).to("i8")
            old_raw = (pointer & ADDRESS_MASK).load(element.raw)
            old = access.decode(old_raw.splat(1), pointer.splat(1), one).lane(0)
            value = values.at(at, element.lane, 0)
            if update:
                new = update(old, value)
            else:
                new = element.encode(expected.at(at, element.lane, 0)).eq(old_raw).select(value, old)
            taint = access.tracking.select(taints.at(at, "i8", 0) & UNDEFINED, 0)
            raw = element.encode(new)
            _write(access, pointer, raw, taint if replaces else taint | old_taint, kind)
            access.keep_twins(new.splat(1), pointer.splat(1), one)
            machine[Machine.CHANGES] = machine[Machine.CHANGES] + raw.ne(old_raw).to("i64")
            (target + at * size_of(element.lane)).store(old)
            (target_taints + at).store(old_taint)
    with fn.when(releases.ne(0) & machine[Machine.CHANGES].ne(changes_before)):
        machine[Machine.CLOCK] = machine[Machine.CLOCK] + 1
        segment(machine, step.frame[Frame.SEGMENT])[Segment.RELEASED] = machine[Machine.CLOCK]
        open_segment(step, parent=step.frame[Frame.SEGMENT])
