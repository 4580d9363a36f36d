"""Who last read and wrote each element in this launch, and whether two programs' accesses are ordered.

A shadow has one word per line of 16 granules: a stamp, which granules it covers, and which of those
it changed. A line that two stamps share is split: it then holds the address of 16 marks.
A stamp is a segment's number and, below it, a bit for atomics. A mark is a stamp and a changed bit.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuemu_device.buffers import lazy_zeros
from gpuemu_device.llvm.builder import Function, Operand, Val
from gpuemu_device.llvm.jit import routine
from gpuemu_device.pages import touched
from gpuemu_device.sanitizer.layout import Access, Frame, Machine, Region, Segment, Status

LINE = 16
SPLIT_BYTES = 4 * LINE
MAX_SEGMENTS = 1 << 29
_NEXT_SPLIT = -1  # the word before a shadow that points to room for the next split line
_PIECE = 1 << 15
_SPLIT = 1 << 63
_COVERED = (1 << LINE) - 1


def segment(machine: Val, number: Val) -> Val:
    return machine[Machine.SEGMENTS] + number * machine[Machine.SEGMENT_BYTES]


def _program(machine: Val, number: Val) -> Val:
    return number - 1 - segment(machine, number)[Segment.LAG]


class Shadow:
    """A race shadow's memory, which costs half a byte a granule until lines are split."""

    def __init__(self, granules: int) -> None:
        self.granules = granules
        self._words = lazy_zeros(granules // LINE + 2, np.int64)
        self._marks = lazy_zeros(len(self._words) * LINE, np.uint32, sparse=True).reshape(-1, LINE)
        self._words[0] = self._first_split = self._marks.ctypes.data
        self.address = self._words.ctypes.data + 8

    def _splits(self) -> np.ndarray:
        return self._marks[: (self._words[0] - self._first_split) // SPLIT_BYTES]

    def count(self) -> int:
        """How many granules bear a stamp."""
        splits = self._splits()
        total = np.count_nonzero(splits)
        for _, lines in self._pieces():
            whole = np.maximum(lines, 0) if len(splits) else lines
            total += np.add.reduce(np.bitwise_count(whole.astype(np.uint16)))
        return int(total)

    def stamped(self, *, sparse: bool = False) -> Iterator[tuple[int, np.ndarray]]:
        """In pieces: a first granule, and whether it and each that follows bears a stamp.

        `sparse` is quick on a huge shadow, and may miss some.
        """
        for first, lines in touched(self._words[1:]) if sparse else self._pieces():
            if lines.any():
                flags = np.unpackbits(lines.astype("<u2").view(np.uint8), bitorder="little").reshape(-1, LINE)
                split = lines < 0
                flags[split] = (
                    self._splits()[((lines[split] & (_SPLIT - 1)) - self._first_split) // SPLIT_BYTES] != 0
                )
                yield first * LINE, flags.ravel()[: self.granules - first * LINE]

    def _pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        lines = self._words[1:]
        return ((first, lines[first : first + _PIECE]) for first in range(0, len(lines), _PIECE))


def own_stamp(frame: Val) -> Val:
    return frame[Frame.SEGMENT] << 1


def claim_run(
    frame: Val, region: Val, shadows: tuple[Val, Val], index: Val, lanes: Val, changed: Val | None
) -> Val:
    """Stamp up to 16 granules from `index` as read (`changed` is None) or as written.

    False if they bear another stamp that needs a closer look. `index` may be negative under idle lanes.
    """
    fn, stamp, (writers, readers) = frame.fn, own_stamp(frame), shadows
    claimed = fn.variable(fn.constant("i1", 0))
    with fn.block() as give_up:
        for half in (0, 1):
            part = lanes << (index & (LINE - 1)) >> LINE * half & _COVERED
            place = (index.binary("ashr", "", 4) + half) * 8
            with fn.when(part.ne(0)):
                with fn.when((_others(writers + place, stamp) & part).ne(0)):
                    give_up()
                if changed is None:
                    own = _others(writers + place, 0) & part
                    region[Region.READ_BACK] = region[Region.READ_BACK] | own
                    shared = _others(readers + place, stamp) & part
                    with fn.when(shared.ne(0) & frame[Frame.ACQUIRED].ne(0)):
                        give_up()
                    with fn.when((shared | own).ne(part)):
                        _put(readers, readers + place, part ^ (shared | own), fn.word(0), stamp)
                else:
                    with fn.when(readers.ne(0)), fn.when((_others(readers + place, stamp) & part).ne(0)):
                        give_up()
                    altered = changed << (index & (LINE - 1)) >> LINE * half & _COVERED
                    _put(writers, writers + place, part, altered, stamp)
        claimed.set(1)
    return claimed.get()


def _others(line: Val, stamp: Operand) -> Val:
    """The granules that bear some other stamp."""
    fn, entry = line.fn, line[0]
    found = fn.variable((entry >> 32).eq(stamp).select(0, entry & _COVERED))
    with fn.when(entry < 0):
        marks = (entry ^ _SPLIT).load("i32", LINE)
        found.set((marks.ne(0) & (marks >> 1).ne(fn.word(stamp).to("i32"))).bitmask())
    return found.get()


def _put(shadow: Val, line: Val, lanes: Val, changed: Val, stamp: Val) -> None:
    fn, entry = line.fn, line[0]
    with fn.block() as done:
        with fn.when(entry.eq(0) | (entry >> 32).eq(stamp)):
            line[0] = entry | stamp << 32 | changed << LINE | lanes
            done()
        _put_split(fn, shadow, line, lanes, changed, stamp)


@routine(5)
def _put_split(fn: Function) -> None:
    shadow, line, lanes, changed, stamp = fn.arguments

    def spread(bits: Val) -> Val:
        return bits.to("i32") >> fn.vector("i32", range(LINE)) & 1

    with fn.when(line[0] >= 0):
        entry, marks = line[0], shadow[_NEXT_SPLIT]
        shadow[_NEXT_SPLIT] = marks + SPLIT_BYTES
        marks.store(spread(entry) * (spread(entry >> LINE) | (entry >> 32 << 1).to("i32")))
        line[0] = marks | _SPLIT
    marks = line[0] ^ _SPLIT
    old = marks.load("i32", LINE)
    marks.store(spread(lanes).ne(0).select(old & 1 | spread(changed) | (stamp << 1).to("i32"), old))
    fn.give(0)


def _mark(fn: Function, shadow: Val, index: Val) -> Val:
    entry, lane = (shadow + (index >> 4) * 8)[0], index & (LINE - 1)
    mark = fn.variable((entry >> lane & 1) * (entry >> 32 << 1 | entry >> (lane + LINE) & 1))
    with fn.when(entry < 0):
        mark.set(((entry ^ _SPLIT) + lane * 4).load("i32").to("i64"))
    return mark.get()


def _set_mark(fn: Function, shadow: Val, index: Val, mark: Val) -> None:
    lane = index & (LINE - 1)
    _put(shadow, shadow + (index >> 4) * 8, fn.word(1) << lane, (mark & 1) << lane, mark >> 1)


@routine(2)
def _root(fn: Function) -> None:
    machine, number = fn.arguments
    current = fn.variable(number)
    with fn.repeat(lambda: segment(machine, current.get())[Segment.PARENT].ne(0)):
        child = segment(machine, current.get())
        current.set(child[Segment.PARENT])
        grandparent = segment(machine, current.get())[Segment.PARENT]
        child[Segment.PARENT] = grandparent.eq(0).select(current.get(), grandparent)
    fn.give(current.get())


def _meet(machine: Val, first: Val, second: Val) -> None:
    a, b = (_root(machine.fn, machine, number) for number in (first, second))
    with machine.fn.when(a.ne(b)):
        segment(machine, a.intrinsic("umax", b))[Segment.PARENT] = a.intrinsic("umin", b)


@routine(6)
def check_granule(fn: Function) -> None:
    """Record one access; returns 0, or the Status of a race. `changes`: a write alters the memory."""
    frame, machine, region, index, access, changes = fn.arguments
    writers, readers = region[Region.WRITERS], region[Region.READERS]

    # Once segments run out, stamps no longer tell programs apart; the launch warns of that.
    distinct = machine[Machine.SEGMENT_COUNT] + 1 < machine[Machine.SEGMENT_LIMIT]

    def unordered(mark: Val) -> Val:
        """Ordered: the other released before this program acquired, and atomics connect the two."""
        released = segment(machine, mark >> 2)[Segment.RELEASED]
        answer = fn.variable(distinct & mark.ne(0) & _program(machine, mark >> 2).ne(frame[Frame.PROGRAM]))
        with fn.when(answer.get() & released.ne(0) & (released <= frame[Frame.ACQUIRED])):
            answer.set(_root(fn, machine, mark >> 2).ne(_root(fn, machine, frame[Frame.SEGMENT])))
        return answer.get()

    def race_if(condition: Val, mark: Val, status: Status) -> None:
        with fn.when(condition):
            machine[Machine.RIVAL] = _program(machine, mark >> 2)
            fn.give(status)

    written, own = _mark(fn, writers, index), own_stamp(frame) << 1
    rival, was_changed, was_atomic = unordered(written), (written & 1).ne(0), (written & 2).ne(0)
    with fn.when(written.ne(0) & access.ne(Access.STORE)):
        region[Region.READ_BACK] = 1
    with fn.when(written.ne(0) & (access >= Access.ATOMIC) & machine[Machine.SEGMENT_BYTES].ne(0)):
        _meet(machine, written >> 2, frame[Frame.SEGMENT])
    with fn.when(access >= Access.VOLATILE_LOAD):
        # Seeing a flag that a plain store set orders what its program did before.
        with fn.when(rival & segment(machine, written >> 2)[Segment.RELEASED].eq(0)):
            segment(machine, written >> 2)[Segment.RELEASED] = frame[Frame.ACQUIRED]
        with fn.when(access.eq(Access.ACQUIRING_ATOMIC) & changes.ne(0)):
            _set_mark(fn, writers, index, own | 3)
        fn.give(0)
    read = fn.variable(0)
    with fn.when(readers.ne(0)):
        read.set(_mark(fn, readers, index))
    with fn.when(access.eq(Access.LOAD)):
        race_if(rival & was_changed & readers.ne(0), written, Status.RACE_WITH_WRITE)
        # Of several unordered readers keep the first: it is a rival to every later writer but itself.
        # Reading one's own store needs no mark, as a rival would race with the write.
        with fn.when(readers.ne(0) & ~unordered(read.get()) & (written >> 1).ne(own >> 1)):
            _set_mark(fn, readers, index, own)
        fn.give(0)
    atomic = access.eq(Access.ATOMIC)
    clashes, record = rival & changes.ne(0) & ~(atomic & was_atomic), region[Region.CLASHES]
    race_if(clashes & record.eq(0), written, Status.RACE_WITH_WRITE)
    with fn.when(clashes):
        (record + index).store(fn.constant("i8", 1))
    # Storing what is there already still races if the reader itself replaced the value that it read.
    replaced = was_changed & (written >> 2).eq(read.get() >> 2)
    race_if(unordered(read.get()) & (changes.ne(0) | replaced), read.get(), Status.RACE_WITH_READ)
    # An atomic leaves a plain store's mark, which other programs' atomics can still race with.
    with fn.when(~atomic | written.eq(0) | was_atomic):
        _set_mark(fn, writers, index, own | atomic.to("i64") << 1 | changes)
    fn.give(0)
