"""The records of 64-bit words that Python and the native routines share."""

from __future__ import annotations

from enum import IntEnum

LANES = 16  # elements per vector; every register is padded so that a whole vector past its end is safe
TAG_SHIFT = 48  # a pointer is a real address with its region's number above it
ADDRESS_MASK = (1 << TAG_SHIFT) - 1
MAX_AXES = 8
TWINNED = ("f32", "f16", "bf16")  # a region's TWIN_FORMAT is an index here, plus one

# A taint byte: bits 0 to 5 stand for the loads that read unwritten memory, bit 6 for a lane that a false hint
# has the compiler get wrong, which is as undefined as those, and bit 7 for an int32 wrap.
ORIGIN_BITS = 6
MISLED = 0x40
UNDEFINED = 0x7F
WRAPPED = 0x80

# One launch. Programs are numbered as they start; ORDER is 0, or has each one's place in the grid.
Machine = IntEnum(
    "Machine",
    "PC STATUS FUEL TRACKING REHEARSING NEXT PROGRAMS GRID_X GRID_Y GRID_Z REGIONS REGION_COUNT NOTES "
    "SEGMENTS SEGMENT_BYTES SEGMENT_COUNT SEGMENT_LIMIT CLOCK CHANGES DETAIL RIVAL GAVE_WAY ORDER",
    start=0,
)
# The head of a frame, which holds the registers of one resident program.
Frame = IntEnum("Frame", "PROGRAM X Y Z SIZE_X SIZE_Y SIZE_Z SEGMENT ACQUIRED SPINS", start=0)
# A tensor argument. Addresses are tagged; AXES is followed by (stride, size) pairs, largest first.
# CLASHES is 0, or has a byte for each granule that is set, in place of a fault, where two stores race.
Region = IntEnum(
    "Region",
    "START EXTENT BUFFER BYTES STATES FILL WRITERS READERS CLASHES GRANULE TWINS TWIN_FORMAT "
    "READ WRITTEN READ_BACK TAINTS RUN AXES",
    start=0,
)
REGION_WORDS = len(Region) + 2 * MAX_AXES
# Per load: the first address it read outside its view, and the first that was undefined, with programs.
Note = IntEnum("Note", "STRAY STRAY_PROGRAM UNDEFINED UNDEFINED_PROGRAM", start=0)
# A stretch of one program between two atomics. RELEASED is the clock at its end, or 0. PARENT links
# the segments that have met through some address into one tree, and is 0 at its root. LAG is how far the
# segment's number is ahead of its program's, less one. In a launch with no synchronisation all three are
# always 0, so SEGMENT_BYTES is 0 and one record serves for the whole grid.
Segment = IntEnum("Segment", "LAG RELEASED PARENT", start=0)


class Status(IntEnum):
    DONE = 0
    OUT_OF_FUEL = 1
    WAITING = 2
    NEEDS_TRACKING = 3
    CALL = 4  # the instruction has a handler in Python
    OUTSIDE_ALLOCATION = 5
    OUTSIDE_VIEW = 6
    MISALIGNED = 7
    RACE_WITH_WRITE = 8
    RACE_WITH_READ = 9
    GIVING_WAY = 10
    RACE_BETWEEN_LANES = 11


class Access(IntEnum):
    LOAD = 0
    STORE = 1
    ATOMIC = 2
    VOLATILE_LOAD = 3
    ACQUIRING_ATOMIC = 4  # its result is used, so it can order what follows it
