"""The records of 64-bit words that Python, compiled kernels and the native runtime share."""

from __future__ import annotations

import ctypes
from enum import IntEnum, IntFlag
from typing import Any

# Generic addresses of what is not global memory. No process maps anything there.
WINDOW_SHIFT = 40
SHARED_WINDOW, LOCAL_WINDOW, CODE_WINDOW = (number << WINDOW_SHIFT for number in (0xF0, 0xF1, 0xF2))
# Each shared or local array has a slot to itself, so that an overrun of one is in no other.
SHARED_SLOT_SHIFT = 20
LOCAL_SLOT_SHIFT = 24
DESCRIBED_BYTES = 1 << 18  # a descriptor of wgmma has only this much of a shared address
SITE_BITS = 16  # a stamp is a tick, a site and a thread
MAX_ROOTS = 64  # `Site.roots` has a bit for each
WARP = 32
MAX_CLUSTER = 16
NO_REGION = 2**64 - 1
ORIGIN_SHIFT = 48  # an origin is a site, plus one, above the generic address that it read
LANE_SLOTS = 64  # of a Lane in native/lanes.h
ENTRY_BYTES = 40  # of an Entry in native/tracing.cpp


class Space(IntEnum):
    GENERIC = 0
    GLOBAL = 1
    SHARED = 2
    LOCAL = 3


class Trait(IntFlag):
    NONE = 0
    WRITES = 1
    STRONG = 2  # an atomic, or another access that is meant to meet those of other threads
    OBSERVES = 4  # what it reads is used, so it can order what follows
    RELEASES = 8
    BLOCK_SCOPE = 16
    ALIGNED = 32  # a barrier that a whole warp must reach together
    ARRIVES_ONLY = 64
    MAY_BE_SKIPPED_TO = 128  # a store that has a source line of its own
    COPIES = 256  # a store of what was loaded, with no arithmetic between
    UNSEEN = 512  # a shared store that can race only with loads whose values are dropped
    ASYNC = 1024  # by cp.async, a bulk copy or wgmma
    DOUBTED = 2048  # a global load that gives an undefined value where it races with an earlier store
    OVERTAKEN = 4096  # one that then gives what was stored


class Mark(IntFlag):
    """On an entry of a traced launch's log."""

    FOLLOWED = 1
    ENDED = 2  # it has its value
    LOCATED = 4  # an access whose address is defined
    ACTIVE = 8
    WRITES = 16


class Meeting(IntEnum):
    """What the lanes of a warp do when they meet."""

    SYNC = 0
    SHUFFLE = 1
    BALLOT = 2
    MATCH = 3
    ADD = 4
    MIN = 5
    MAX = 6
    UMIN = 7
    UMAX = 8
    AND = 9
    OR = 10
    XOR = 11
    EXCHANGE = 12


class Status(IntEnum):
    """Why the runtime came back to Python. It can go on after those before OUT_OF_BOUNDS."""

    DONE = 0
    TICK = 1
    NEEDS_REGION = 2
    NEEDS_STATES = 3
    HOST_CALL = 4
    OUT_OF_BOUNDS = 5
    FREED = 6
    READ_ONLY = 7
    MISALIGNED = 8
    WRAPPED = 9
    RACE = 10
    NOT_AWAITED = 11
    UNDEFINED_ADDRESS = 12
    UNDEFINED_BRANCH = 13
    DIVERGED = 14
    SKIPPED = 15
    NOT_IN_MASK = 16
    STUCK = 17
    DEADLOCK = 18
    STACK_OVERFLOW = 19
    WILD_JUMP = 20
    BAD_BARRIER = 21
    TRAPPED = 22
    OUT_OF_MEMORY = 23
    RACE_WITH_READ = 24  # it can go on after this too
    RACING_REPLICA = 25  # and after this; see replicas.py
    ILLEGAL = 26
    NOT_FENCED = 27
    SUM_IN_FLIGHT = 28
    UNEVEN_PRODUCT = 29
    BLOCK_ABSENT = 30


# Why a bulk copy cannot be made.
Illegal = IntEnum(
    "Illegal",
    "BULK_SIZE FOREIGN_MBARRIER NO_TENSOR_MAP INTERLEAVED TENSOR_RANK TENSOR_ADDRESS TENSOR_STRIDE "
    "TENSOR_SIZE INNER_OFFSET NEGATIVE_STORE",
)
Update = IntEnum("Update", "ADD MIN MAX INC DEC AND OR XOR")  # of a bulk reduction
# As `tensormap.replace.elemtype` numbers them.
Element = IntEnum("Element", "U8 U16 U32 S32 U64 S64 F16 F32 F32_FTZ F64 BF16 TF32 TF32_FTZ", start=0)


def _record(name: str, words: str) -> Any:
    fields = [(word, ctypes.c_uint64) for word in words.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


# An instruction that the runtime carries out or may blame. `span` loads from `base` on need no check.
# `node` is its basic block, `roots` the pointers that its address may come from, or 0 if unknown.
# A store's `base` has a bit for each region that it reached, by its index modulo 64.
Site = _record("Site", "base span region traits space kind roots node")
# An allocation. `shift` gives the narrowest store that the launch may make to it.
# `touched` is 0, or has a byte for each of its own, in which accesses set the bits of a `footprints.Touch`.
Region = _record(
    "Region",
    "index base bytes states fill freed read_only may_write shift touched "
    "was_read read_back stored_bytes taint_origin taint_site taint_block taint_thread",
)
SharedArray = _record("SharedArray", "start bytes offset")  # by slot; `offset` is in the shadows
# `value` and `undefined` carry the operand of a call to the runtime, and its result.
Thread = _record(
    "Thread",
    "value value_high undefined undefined_high tick shared x y z index block launch stack_limit members "
    "product_groups awaited_groups",
)
Block = _record("Block", "x y z number rank")
# Blocks are numbered as they start, up to `blocks`. `order` is 0, or has each one's place in the grid.
# In clusters they are numbered by that place. `cluster_size` is 0 for a kernel that knows nothing of clusters.
Launch = _record(
    "Launch",
    "fuel time sites site_count parameters variables entry stack_bytes roots marks "
    "order blocks started grid_x grid_y grid_z block_x block_y block_z capacity cooperative workspace multiprocessors "
    "cluster_x cluster_y cluster_z cluster_size rank_shift is_explicit_cluster "
    "arrays array_count shared_limit shared_bytes dynamic_bytes shared_shift "
    "has_replicas lists_readers never_waits trusts_shared reaches reach_words "
    "site address thread block other_site other_thread other_block origin region start bytes "
    "argument_0 argument_1 argument_2 argument_3 argument_4 result log",
)
# Of a traced launch. `room`, `count` and `may_follow` count entries; `focus` has sorted places in the grid.
Log = _record("Log", "entries room count may_follow follows_all focus focus_count is_cut")
# Of a thread in one. `governor` is the row of the branch that it runs under, `offer` the first of what it brings
# to a meeting or to a copy, and `meeting` the first of its last meeting's.
Tracing = _record("Tracing", "is_in_focus governor offer meeting copy_note copy_element fetched")


def header() -> str:
    """All of the above, for C++."""
    lines = ["#pragma once", "#include <cstdint>"]
    for name, value in globals().items():
        if name.isupper() and isinstance(value, int):
            lines.append(f"constexpr uint64_t {name} = {value}u;")
    for kind in (Space, Trait, Mark, Meeting, Status, Illegal, Update, Element):
        members = ", ".join(f"{name} = {member.value}" for name, member in kind.__members__.items())
        lines.append(f"namespace {kind.__name__} {{ enum : uint64_t {{ {members} }}; }}")
    for record in (Site, Region, SharedArray, Thread, Block, Launch, Log, Tracing):
        words = ", ".join(name for name, _ in record._fields_)
        lines.append(f"struct {record.__name__}Words {{ uint64_t {words}; }};")
    return "\n".join(lines) + "\n"
