// The checks on one granule. It remembers its last writer, and the first reader that later ones do not follow.
// Threads run in order, so with only whole barriers and whole warps' meetings, a write that races with another
// reader races with that one too. Where a kernel can order just some threads, the others are listed as well.
#pragma once
#include "machine.h"

struct Access {
  Thread* thread;
  const Site* site;
  u64 address;  // generic
  u64 stamp;
  u64 floor;  // stamps below this are ordered before it
  ReaderLists* lists;
};

enum class Write { PLAIN, SAME_BITS, UPDATE };

SELDOM inline u64 describe_race(const Access& access, u64 other) {
  bool is_in_flight = other >> TICK_SHIFT == IN_FLIGHT;
  LaunchWords& launch = *machine.launch;
  launch.other_site = number_of(site_in(other));
  launch.other_thread = thread_in(other);
  launch.other_block = is_in_flight ? access.thread->owner->number : block_at(other >> TICK_SHIFT);
  return is_in_flight ? Status::NOT_AWAITED : Status::RACE;
}

[[noreturn]] SELDOM inline void report_race(const Access& access, u64 other) {
  report(describe_race(access, other), access.thread, access.site, access.address);
}

// Between a plain read and a write. Python comes back only if it has found that the write is UNSEEN.
NOT_INLINE inline void race_with_read(const Access& access, u64 other) {
  if (describe_race(access, other) != Status::RACE || access.address < SHARED_WINDOW) report_race(access, other);
  if (!((access.site->traits | site_in(other)->traits) & Trait::UNSEEN))
    ask(Status::RACE_WITH_READ, access.thread, access.site, access.address);
  access.thread->owner->excused = {access.thread, access.site, access.address, other};
}

INLINE bool follows(const Access& access, u64 other) {
  return other < access.floor || is_ordered(access.thread, other) ||
         (other >> TICK_SHIFT == IN_FLIGHT && sees_bulk_store(access.thread, access.address, other));
}

// Whether both are strong, with scopes that take in each other.
inline bool may_meet(const Access& access, u64 other) {
  u64 mine = access.site->traits, theirs = site_in(other)->traits;
  if (!(mine & theirs & Trait::STRONG)) return false;
  return !((mine | theirs) & Trait::BLOCK_SCOPE) || block_at(other >> TICK_SHIFT) == access.thread->owner->number;
}

INLINE bool is_own_tick(const Block* block, u64 tick) {
  return !machine.is_clustered || block_at(tick) == block->number;
}

// A shuffle or vote keeps lanes in step, but the compiler may move a plain write of theirs past it.
INLINE bool is_held_back(const Access& access, u64 writer) {
  const Warp* warp = access.thread->warp;
  const Block* block = access.thread->owner;
  u64 tick = writer >> TICK_SHIFT;
  return tick >= block->barrier_tick && thread_in(writer) / WARP == warp->number &&
         tick > warp->lanes[thread_in(writer) % WARP].shown_tick &&
         !(site_in(writer)->traits & (Trait::STRONG | Trait::ASYNC)) && is_own_tick(block, tick);
}

NOT_INLINE inline void list_reader(const Access& access, u64& first) {
  const Thread* thread = access.thread;
  ReaderLists& lists = *access.lists;
  u64 stamp = access.stamp - thread->index % WARP, length = 0;
  Readers* replaced = nullptr;
  for (u64 at = first; at; at = lists.entries[at].next) {
    Readers& entry = lists.entries[at];
    if (entry.stamp == stamp) return void(entry.lanes |= thread->bit);
    u64 tick = entry.stamp >> TICK_SHIFT;
    bool is_my_warp = thread_in(entry.stamp) == thread_in(stamp) &&
                      (tick >= thread->owner->run_tick || (machine.is_clustered && is_own_tick(thread->owner, tick)));
    if (is_my_warp && (tick < thread->warp->sync_tick || !(entry.lanes &= ~thread->bit))) replaced = &entry;
    ++length;
  }
  if (!replaced && length >= lists.longest) replaced = &lists.entries[first];
  if (replaced) *replaced = {stamp, thread->bit, replaced->next};
  else first = lists.add({stamp, thread->bit, u32(first)});
}

// `others` is null unless readers are listed, and means nothing while `reader` is below the floor.
INLINE void check_read(const Access& access, u64 writer, u64& reader, u64* others) {
  if (UNLIKELY(!follows(access, writer))) race_with_read(access, writer);
  if (reader < access.floor) {
    reader = access.stamp;
    if (others) *others = 0;
  } else if (is_ordered_in_block(access.thread, reader)) {
    reader = access.stamp;
  } else if (others) {
    list_reader(access, *others);
  }
}

NOT_INLINE inline void check_readers(const Access& access, u64 reader, u64 others) {
  if (!is_ordered(access.thread, reader)) race_with_read(access, reader);
  for (; others; others = access.lists->entries[others].next) {
    const Readers& entry = access.lists->entries[others];
    FOR_EACH_BIT (lane, entry.lanes)
      if (!is_ordered(access.thread, entry.stamp + lane)) race_with_read(access, entry.stamp + lane);
  }
}

inline void check_strong_read(const Access& access, u64& writer) {
  if (follows(access, writer)) return;
  if (!may_meet(access, writer)) report_race(access, writer);
  // Having seen the write, this thread is after it.
  if (access.site->traits & Trait::OBSERVES) writer = stamp_of(access.thread, site_in(writer));
}

// `*total = 0; atomicAdd(total, x);` must still race with the atomics of others, so it is kept as the reader.
INLINE bool hides_plain_write(const Access& access, u64 writer) {
  return access.site->traits & Trait::STRONG && writer >= access.floor && !(site_in(writer)->traits & Trait::STRONG);
}

// `kind` is asked only if there is a conflict.
template <typename Kind>
INLINE void check_write(const Access& access, u64& writer, u64* reader, u64* others, Kind kind) {
  bool keeps_writer = false, is_repeat = false;
  if (UNLIKELY(!follows(access, writer))) {
    if (may_meet(access, writer)) keeps_writer = kind() == Write::UPDATE && !(access.site->traits & Trait::OBSERVES);
    else if (!(is_repeat = kind() == Write::SAME_BITS)) report_race(access, writer);
    if (is_repeat) access.thread->shown_tick = access.thread->tick;  // a reader may have written the same itself
  }
  if (reader && *reader >= access.floor) {
    if (!is_repeat) check_readers(access, *reader, others ? *others : 0);  // or they read these bits either way
    // What must follow this write then follows them. Another strong write need not.
    if (is_repeat || !(access.site->traits & Trait::STRONG)) {
      if (others) access.lists->drop(*others);
      *reader = 0;
    }
  }
  if (reader && UNLIKELY(hides_plain_write(access, writer)) && writer > *reader && follows(access, writer)) {
    if (others && *reader < access.floor) *others = 0;
    *reader = writer;
  }
  if (!keeps_writer) writer = access.stamp;
}
