"""The sanitizer's judgement of a single element's access."""

from __future__ import annotations

from gpuemu_device.buffers import UNWRITTEN
from gpuemu_device.llvm.builder import Function, Val
from gpuemu_device.llvm.jit import routine
from gpuemu_device.sanitizer.layout import (
    ORIGIN_BITS,
    REGION_WORDS,
    TAG_SHIFT,
    UNDEFINED,
    Frame,
    Machine,
    Note,
    Region,
    Status,
)
from gpuemu_device.sanitizer.races import check_granule


def region_of(machine: Val, pointer: Val) -> Val:
    """Region 0 is empty, and takes every pointer whose tag makes no sense."""
    tag = pointer >> TAG_SHIFT
    return (tag < machine[Machine.REGION_COUNT]).select(tag, 0) * (8 * REGION_WORDS) + machine[
        Machine.REGIONS
    ]


def room(fn: Function, region: Val, pointer: Val) -> Val:
    """How many consecutive bytes from `pointer` on belong to the view."""
    offset = fn.variable(pointer - region[Region.START])
    inside = fn.variable(offset.get().below(region[Region.EXTENT]))
    with fn.loop(region[Region.AXES]) as axis:
        pair = region + (axis * 2 + len(Region)) * 8
        inside.set(inside.get() & (offset.get() // pair[0]).below(pair[1]))
        offset.set(offset.get() % pair[0])
    run = region[Region.RUN]
    return (inside.get() & offset.get().below(run)).select(run - offset.get(), 0)


def are_elements(region: Val, offsets: Val, size: int) -> Val:
    """`room(...) >= size` for a vector of offsets inside the view's extent, where doubles are exact."""
    fn = region.fn
    rest, inside = fn.variable(offsets.to("double")), fn.variable(offsets.eq(offsets))
    with fn.loop(region[Region.AXES]) as axis:
        pair = region + (axis * 2 + len(Region)) * 8
        stride = pair[0].to("double")
        steps = (rest.get() / stride).intrinsic("floor")
        inside.set(inside.get() & (steps < pair[1].to("double")))
        rest.set(rest.get() - steps * stride)
    return inside.get() & (rest.get() + size <= region[Region.RUN].to("double"))


@routine(6)
def check_bounds(fn: Function) -> None:
    """Returns 0 if `size` bytes at `pointer` may be touched; otherwise sets the machine's status."""
    frame, machine, pointer, size, writes, site = fn.arguments
    region = region_of(machine, pointer)
    offset, available = pointer - region[Region.BUFFER], region[Region.BYTES]
    _fail_if(
        ~offset.below(available) | (available - offset < size), machine, pointer, Status.OUTSIDE_ALLOCATION
    )
    _fail_if((pointer & (size - 1)).ne(0), machine, pointer, Status.MISALIGNED)
    with fn.when(room(fn, region, pointer) < size):
        _fail_if(writes.ne(0), machine, pointer, Status.OUTSIDE_VIEW)
        _note(frame, machine, site, Note.STRAY, pointer)
    fn.give(0)


@routine(5)
def read_taint(fn: Function) -> None:
    """The taint of a checked read: 0, its site's bit, or -1 if taints are not being tracked yet."""
    frame, machine, pointer, size, site = fn.arguments
    region = region_of(machine, pointer)
    region[Region.READ] = 1
    fill, states = region[Region.FILL], region[Region.STATES]
    worst = fn.variable(states.eq(0).select(fill, 0))
    with fn.loop(states.eq(0).select(0, size)) as byte:
        state = (states + (pointer - region[Region.BUFFER]) + byte).load("i8").to("i64")
        worst.set(worst.get() | state ^ fill)
    with fn.when((worst.get() & (UNWRITTEN | UNDEFINED)).eq(0)):
        fn.give(0)
    _fail_if(machine[Machine.TRACKING].eq(0), machine, pointer, Status.NEEDS_TRACKING)
    _note(frame, machine, site, Note.UNDEFINED, pointer)
    fn.give(fn.word(1) << site % ORIGIN_BITS)


@routine(4)
def write_taint(fn: Function) -> None:
    machine, pointer, size, taint = fn.arguments
    region = region_of(machine, pointer)
    region[Region.WRITTEN] = 1
    region[Region.TAINTS] = region[Region.TAINTS] | taint
    states = region[Region.STATES]
    with fn.loop(states.eq(0).select(0, size)) as byte:
        (states + (pointer - region[Region.BUFFER]) + byte).store((taint ^ region[Region.FILL]).to("i8"))
    fn.give(0)


@routine(6)
def check_races(fn: Function) -> None:
    """Returns 0, or sets the machine's status. `altered` has a 1 for each bit that a write changes."""
    frame, machine, pointer, size, access, altered = fn.arguments
    region = region_of(machine, pointer)
    shift = region[Region.GRANULE]
    granule = fn.word(1) << shift
    with fn.loop(region[Region.WRITERS].eq(0).select(0, size), granule) as byte:
        changes = (altered >> byte * 8 << (fn.word(64) - granule * 8)).ne(0)
        index = (pointer - region[Region.BUFFER] + byte) >> shift
        status = check_granule(fn, frame, machine, region, index, access, changes)
        _fail_if(status.ne(0), machine, pointer, status)
    fn.give(0)


@routine(4)
def check_overwritten(fn: Function) -> None:
    """Another lane of the same store has replaced this one's value. Returns 0, or sets the machine's status."""
    machine, pointer, size, taint = fn.arguments
    region = region_of(machine, pointer)
    offset, states, record = pointer - region[Region.BUFFER], region[Region.STATES], region[Region.CLASHES]
    # Garbage may differ where the true values would not, so it only leaves the element undefined.
    with fn.when(taint.ne(0)):
        fn.give(write_taint(fn, machine, pointer, size, taint))
    with fn.when(states.ne(0)), fn.when((states + offset).load("i8").to("i64").ne(region[Region.FILL])):
        fn.give(0)
    _fail_if(record.eq(0), machine, pointer, Status.RACE_BETWEEN_LANES)
    with fn.loop(size >> region[Region.GRANULE]) as granule:
        (record + (offset >> region[Region.GRANULE]) + granule).store(fn.constant("i8", 1))
    fn.give(0)


def _fail_if(condition: Val, machine: Val, pointer: Val, status: Val | Status) -> None:
    with machine.fn.when(condition):
        machine[Machine.STATUS] = status
        machine[Machine.DETAIL] = pointer
        machine.fn.give(-1)


def _note(frame: Val, machine: Val, site: Val, field: int, pointer: Val) -> None:
    note = machine[Machine.NOTES] + site * (8 * len(Note))
    with machine.fn.when(note[field].eq(0)):
        note[field] = pointer
        note[field + 1] = frame[Frame.PROGRAM]
