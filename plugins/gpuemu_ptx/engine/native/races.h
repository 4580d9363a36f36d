// The checks on one granule. It remembers one writer, and the first reader that no later one is ordered after:
// since threads run in order, a write that races with another reader races with that one too, or comes first.
#pragma once
#include "machine.h"

struct Access {
  Thread* thread;
  const Site* site;
  u64 address;  // generic
  u64 stamp;
  u64 floor;  // stamps below this are ordered before it
};

enum class Write { PLAIN, SAME_BITS, UPDATE };

[[noreturn]] inline void report_race(const Access& access, u64 other) {
  bool is_in_flight = other >> TICK_SHIFT == IN_FLIGHT;
  LaunchWords& launch = *machine.launch;
  launch.other_site = number_of(site_in(other));
  launch.other_thread = thread_in(other);
  launch.other_block = is_in_flight ? access.thread->owner->number : block_at(other >> TICK_SHIFT);
  report(is_in_flight ? Status::NOT_AWAITED : Status::RACE, access.thread, access.site, access.address);
}

INLINE bool follows(const Access& access, u64 other) { return other < access.floor || is_ordered(access.thread, other); }

// Whether both are strong, with scopes that take in each other.
inline bool may_meet(const Access& access, u64 other) {
  u64 mine = access.site->traits, theirs = site_in(other)->traits;
  if (!(mine & theirs & Trait::STRONG)) return false;
  return !((mine | theirs) & Trait::BLOCK_SCOPE) || block_at(other >> TICK_SHIFT) == access.thread->owner->number;
}

INLINE void check_read(const Access& access, u64 writer, u64& reader) {
  if (UNLIKELY(!follows(access, writer))) report_race(access, writer);
  if (reader >> TICK_SHIFT < access.thread->tick && follows(access, reader)) reader = access.stamp;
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
INLINE void check_write(const Access& access, u64& writer, u64* reader, Kind kind) {
  bool keeps_writer = false;
  if (UNLIKELY(!follows(access, writer))) {
    if (may_meet(access, writer)) {
      keeps_writer = kind() == Write::UPDATE && !(access.site->traits & Trait::OBSERVES);
    } else if (kind() == Write::SAME_BITS) {
      if (reader) *reader = 0;  // they read these bits either way
    } else {
      report_race(access, writer);
    }
  }
  if (reader && UNLIKELY(!follows(access, *reader))) report_race(access, *reader);
  if (reader && UNLIKELY(hides_plain_write(access, writer)) && writer > *reader && follows(access, writer)) *reader = writer;
  if (!keeps_writer) writer = access.stamp;
}
