// Where threads wait for each other: the barriers of a block, and the shuffles and votes of a warp.
#include <algorithm>

#include "fibres.h"
#include "races.h"

namespace {
bool reaches(const Site* from, const Site* to) {
  const u64* row = reinterpret_cast<const u64*>(machine.launch->reaches) + from->node * machine.launch->reach_words;
  return row[to->node / 64] >> to->node % 64 & 1;
}

bool comes_after(const Site* later, const Site* earlier) { return reaches(earlier, later) && !reaches(later, earlier); }

// A thread may return before a barrier. It may not go around one, and carry on with the code behind it.
void check_not_skipped(const Thread* waiter, const Warp* warp, u32 lanes) {
  FOR_EACH_BIT (lane, lanes & warp->left_after_storing) {
    const Thread* other = warp->lanes + lane;
    if (other->last_store->traits & Trait::MAY_BE_SKIPPED_TO && comes_after(other->last_store, waiter->waiting_at))
      report_pair(Status::SKIPPED, waiter, waiter->waiting_at, other, other->last_store);
  }
}

// Warps.

u32 combine(u64 kind, u32 a, u32 b) {
  switch (kind) {
    case Meeting::ADD:
      return a + b;
    case Meeting::MIN:
      return std::min<int32_t>(a, b);
    case Meeting::MAX:
      return std::max<int32_t>(a, b);
    case Meeting::UMIN:
      return std::min(a, b);
    case Meeting::UMAX:
      return std::max(a, b);
    case Meeting::AND:
      return a & b;
    case Meeting::OR:
      return a | b;
    default:
      return a ^ b;
  }
}

// Each lane has its source in `value_high`.
void shuffle(Thread* lanes, u32 members) {
  u32 values[WARP], undefined[WARP];
  FOR_EACH_BIT (lane, members) values[lane] = lanes[lane].value, undefined[lane] = lanes[lane].undefined;
  FOR_EACH_BIT (lane, members) {
    Thread* thread = lanes + lane;
    u32 source = thread->value_high;
    bool is_there = members >> source & 1;
    thread->value = is_there ? values[source] : 0;
    thread->undefined = is_there ? undefined[source] : ~0u;
    if (UNLIKELY(thread->undefined))
      note_origin(thread, is_there ? lanes[source].origin : origin_at(thread->waiting_at, source));
  }
}

void exchange(Thread* lanes, u32 members) {
  static Lane absent;
  Lane* all[WARP];
  if (~members) memset(absent.undefined, 0xFF, sizeof absent.undefined);
  u64 origin = 0;
  for (u32 lane = 0; lane < WARP; ++lane) all[lane] = members >> lane & 1 ? lanes[lane].lane : &absent;
  FOR_EACH_BIT (lane, members) origin = origin ? origin : lanes[lane].origin;
  const Thread& first = lanes[__builtin_ctz(members)];
  if (~members && !origin) origin = origin_at(first.waiting_at, __builtin_ctz(~members));
  reinterpret_cast<WarpRoutine>(first.value)(reinterpret_cast<const void*>(first.value_high), all);
  if (origin)
    FOR_EACH_BIT (lane, members)
      if (!lanes[lane].origin) note_origin(lanes + lane, origin);
}

void summarise(u64 kind, Thread* lanes, u32 members) {
  u64 values[WARP], origin = 0;
  u32 result = 0, undefined = 0;
  FOR_EACH_BIT (lane, members) {
    const Thread& thread = lanes[lane];
    values[lane] = thread.value;
    if (kind == Meeting::BALLOT) result |= thread.value << lane;
    else result = lane == u32(__builtin_ctz(members)) ? thread.value : combine(kind, result, thread.value);
    if (thread.undefined) undefined |= kind == Meeting::BALLOT ? thread.bit : ~0u, origin = thread.origin;
  }
  FOR_EACH_BIT (lane, members) {
    if (kind == Meeting::MATCH) {
      result = 0;
      FOR_EACH_BIT (other, members) result |= u32(values[other] == values[lane]) << other;
    }
    lanes[lane].value = result;
    lanes[lane].undefined = undefined;
    lanes[lane].members = members;
    if (undefined) note_origin(lanes + lane, origin);
  }
}

bool joins(const Thread* thread, const Thread* other) {
  const Site *mine = thread->waiting_at, *theirs = other->waiting_at;
  return thread->mask == other->mask &&
         (mine == theirs || (mine->kind == theirs->kind && mine->kind != Meeting::EXCHANGE));
}

// The lanes are converged here, so every meeting counts as a __syncwarp, but for `is_held_back` in races.h.
void try_to_meet(Thread* thread) {
  Warp* warp = thread->warp;
  u32 members = thread->mask & warp->live;
  if (members & ~warp->meeting) return;
  FOR_EACH_BIT (lane, members)
    if (!joins(thread, warp->lanes + lane)) return;
  check_not_skipped(thread, warp, thread->mask);
  u64 kind = thread->waiting_at->kind;
  if (kind != Meeting::SYNC && is_traced()) trace_meeting(warp->lanes, members);
  if (kind == Meeting::SHUFFLE) shuffle(warp->lanes, members);
  else if (kind == Meeting::EXCHANGE) exchange(warp->lanes, members);
  else if (kind != Meeting::SYNC) summarise(kind, warp->lanes, members);
  order_lanes(warp, thread->mask);
  FOR_EACH_BIT (lane, members) warp->lanes[lane].move_to(now);
  warp->meeting &= ~members;
  warp->ready |= members;
}

// Blocks. As on the hardware, a barrier counts warps, and a warp arrives when all its live lanes have.

void try_to_open(Block* block, Barrier& barrier) {
  bool has_all = barrier.waiting == block->live_warps;
  if (!barrier.arrived || (!has_all && (!barrier.expected || barrier.arrived < barrier.expected))) return;
  if (!barrier.expected && barrier.site->traits & Trait::ALIGNED) {
    for (Warp& warp : block->warps) {
      check_not_skipped(barrier.first, &warp, ~0u);
      warp.left_after_storing = 0;
    }
  }
  if (Excused& race = block->excused; UNLIKELY(race.thread)) {
    if (barrier.is_mixed) report_race({race.thread, race.site, race.address}, race.other);
    if (!barrier.expected) race = {};
  }
  if (has_all) order_block(block);
  block->starts_again = has_all && machine.launch->has_replicas;
  FOR_EACH_BIT (number, barrier.waiting) {
    Warp* warp = &block->warps[number];
    if (!has_all) acquire_warp(warp, barrier.known);
    warp->tally = barrier.tally;
    warp->ready |= barrier.lanes[number];
    barrier.lanes[number] = 0;
  }
  barrier.arrived = barrier.waiting = barrier.is_mixed = 0;
  barrier.site = nullptr;
  barrier.tally = {};
  barrier.known = nullptr;
}

// Warps may meet at one barrier from two branches, but not where one has gone past the other's.
void check_sites(const Warp* warp, const Barrier& barrier) {
  const Thread* first = warp->lanes + __builtin_ctz(warp->live);
  Site *mine = first->waiting_at, *theirs = barrier.site;
  if (!(mine->traits & Trait::ALIGNED)) return;
  FOR_EACH_BIT (lane, warp->live) {
    const Thread* other = warp->lanes + lane;
    if (other->waiting_at != mine) report_pair(Status::DIVERGED, first, mine, other, other->waiting_at);
  }
  if (!barrier.expected && theirs->traits & Trait::ALIGNED && (comes_after(mine, theirs) || comes_after(theirs, mine)))
    report_pair(Status::DIVERGED, barrier.first, theirs, first, mine);
}

void arrive(Warp* warp, Barrier& barrier) {
  if (barrier.is_mixed) check_sites(warp, barrier);
  order_lanes(warp, warp->present);
  if (barrier.expected) release_warp(warp, barrier.known);
  barrier.arrived += WARP;
  if (warp->lanes[__builtin_ctz(warp->live)].waiting_at->traits & Trait::ARRIVES_ONLY) {
    warp->ready |= warp->live;
    barrier.lanes[warp->number] = 0;
  } else {
    barrier.waiting |= 1u << warp->number;
  }
  try_to_open(warp->lanes->owner, barrier);
}

INLINE void wait_at_barrier(Thread* thread, Site* site, u64 number, u64 expected) {
  Block* block = thread->owner;
  Warp* warp = thread->warp;
  Barrier& barrier = block->barriers[number % 16];
  if (UNLIKELY(barrier.site != site)) {
    if (expected % WARP) report(Status::BAD_BARRIER, thread, site);
    if (barrier.site) barrier.is_mixed = true;
    else barrier.site = site, barrier.first = thread, barrier.expected = expected;
    block->has_used_barriers = true;
  }
  thread->waiting_at = site;
  if ((barrier.lanes[warp->number] |= thread->bit) == warp->live) arrive(warp, barrier);
  suspend(thread);
  thread->move_to(std::max(block->barrier_tick, warp->sync_tick));
}
}  // namespace

// Whoever waited for this thread need not any more.
void after_exit(Thread* thread) {
  Warp* warp = thread->warp;
  FOR_EACH_BIT (lane, warp->meeting)
    if (warp->meeting >> lane & 1) try_to_meet(warp->lanes + lane);
  if (warp->ready) return;
  for (Barrier& barrier : thread->owner->barriers) {
    if (!barrier.site) continue;
    if (!warp->live) try_to_open(thread->owner, barrier);
    else if (barrier.lanes[warp->number] == warp->live && !(barrier.waiting >> warp->number & 1)) arrive(warp, barrier);
  }
}

// No other lane can run, so those at one `activemask` are as converged as they can be. The earliest go first.
void converge(Warp* warp) {
  const Site* earliest = machine.sites + machine.launch->site_count;
  FOR_EACH_BIT (lane, warp->converging) earliest = std::min<const Site*>(earliest, warp->lanes[lane].waiting_at);
  u32 members = 0;
  FOR_EACH_BIT (lane, warp->converging) members |= u32(warp->lanes[lane].waiting_at == earliest) << lane;
  FOR_EACH_BIT (lane, members) warp->lanes[lane].members = members;
  warp->converging &= ~members;
  warp->ready |= members;
}

void report_stuck(Block* block) {
  FOR_EACH_BIT (number, block->live_warps) {
    Warp& warp = block->warps[number];
    FOR_EACH_BIT (lane, warp.meeting) {
      Thread* thread = warp.lanes + lane;
      FOR_EACH_BIT (absent, thread->mask & warp.live) {
        Thread* other = warp.lanes + absent;
        if (!(warp.meeting & other->bit) || !joins(thread, other))
          report_pair(Status::STUCK, thread, thread->waiting_at, other, other->waiting_at);
      }
    }
  }
  Thread *first = nullptr, *other = nullptr;
  for (Thread& thread : block->threads) {
    if (!(thread.warp->live & thread.bit)) continue;
    if (!first) first = other = &thread;
    if (other->waiting_at == first->waiting_at) other = &thread;
  }
  report_pair(Status::STUCK, first, first->waiting_at, other, other->waiting_at);
}

EXPORT_SWITCHING(gpuemu_barrier, (Thread * thread, Site* site, u64 number, u64 expected)) {
  wait_at_barrier(thread, site, number, expected);
}

// Takes a predicate. Gives how many were true, and in `members` how many there were.
EXPORT void gpuemu_counting_barrier(Thread* thread, Site* site, u64 number, u64 expected) {
  Tally& tally = thread->owner->barriers[number % 16].tally;
  tally.ones += thread->value;
  ++tally.total;
  if (thread->undefined) tally.undefined = ~0u, tally.origin = thread->origin;
  wait_at_barrier(thread, site, number, expected);
  const Tally& result = thread->warp->tally;
  thread->value = result.ones;
  thread->members = result.total;
  if ((thread->undefined = result.undefined)) note_origin(thread, result.origin);
}

static INLINE void meet(Thread* thread, Site* site, u64 mask) {
  Warp* warp = thread->warp;
  if (UNLIKELY(!(mask & thread->bit))) report(Status::NOT_IN_MASK, thread, site, mask);
  thread->waiting_at = site;
  thread->mask = mask;
  if (site->kind == Meeting::SYNC || site->kind == Meeting::EXCHANGE) thread->shown_tick = thread->tick;
  warp->meeting |= thread->bit;
  if (!(mask & warp->live & ~warp->meeting)) try_to_meet(thread);
  suspend(thread);
}

void meet_warp(Thread* thread, Site* site) { meet(thread, site, ~0u); }

EXPORT_SWITCHING(gpuemu_meet, (Thread * thread, Site* site, u64 mask)) { meet(thread, site, mask); }

EXPORT_SWITCHING(gpuemu_exchange,
                 (Thread * thread, Site* site, WarpRoutine routine, const void* constants, Lane* lane)) {
  thread->value = u64(routine);
  thread->value_high = u64(constants);
  thread->lane = lane;
  meet(thread, site, ~0u);
}

EXPORT u64 gpuemu_active_lanes(Thread* thread, Site* site) {
  thread->waiting_at = site;
  thread->warp->converging |= thread->bit;
  suspend(thread);
  return thread->members;
}
