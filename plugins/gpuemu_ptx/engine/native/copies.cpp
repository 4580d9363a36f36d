// cp.async and mbarrier. A copy is made at once, but is in flight, and races with everything, until awaited.
#include "machine.h"

namespace {
// An mbarrier's own eight bytes.
struct Phase {
  u64 pending : 21, expected : 21, number : 22;
};

Phase& mbarrier_at(Thread* thread, Site* site, u64& address, bool initialises = false) {
  address = u32(address);  // generic or not
  Reached reached = reach_shared(thread, site, address, sizeof(Phase));
  u8* undefined = &thread->owner->undefined[reached.offset];
  if (initialises) memset(undefined, 0, sizeof(Phase));
  address += SHARED_WINDOW;
  if (*undefined) {
    note_origin(thread, origin_at(site, address));
    report(Status::UNDEFINED_BRANCH, thread, site);
  }
  return *reinterpret_cast<Phase*>(reached.data);
}
}  // namespace

void land_copies(Thread* thread, u64 before_group) {
  Block* block = thread->owner;
  u64 shift = machine.shared_shift;
  auto copy = thread->copies.begin();
  for (; copy != thread->copies.end() && copy->group < before_group; ++copy) {
    for (u64 cell = copy->address >> shift; cell < (copy->address + copy->bytes) >> shift; ++cell) {
      u64& writer = block->cells[cell].writer;
      if (writer >> TICK_SHIFT == IN_FLIGHT && thread_in(writer) == thread->index)
        writer = stamp_of(thread, site_in(writer));
    }
  }
  thread->copies.erase(thread->copies.begin(), copy);
}

// `site` is the store, and the next one the load. Bytes past `source_bytes` are zeros.
EXPORT void gpuemu_copy(Thread* thread, Site* site, u64 target, u64 source, u64 bytes, u64 source_bytes) {
  if (source_bytes > bytes) report(Status::OUT_OF_BOUNDS, thread, site + 1, source);
  thread->value = thread->value_high = thread->undefined = thread->undefined_high = 0;
  if (source_bytes) load_part(thread, site + 1, source, source_bytes, bytes);
  store_shared(thread, site, target, bytes, stamp_of(thread, site) | IN_FLIGHT << TICK_SHIFT);
  thread->copies.push_back({reach_shared(thread, site, target, bytes).offset, bytes, thread->copy_groups});
  thread->is_used = true;
}

EXPORT void gpuemu_commit_copies(Thread* thread) {
  ++thread->copy_groups;
  thread->is_used = true;
}

EXPORT void gpuemu_await_copies(Thread* thread, u64 groups_left) {
  if (thread->copy_groups > groups_left) land_copies(thread, thread->copy_groups - groups_left);
}

EXPORT void gpuemu_mbarrier_init(Thread* thread, Site* site, u64 address, u64 count) {
  Phase& phase = mbarrier_at(thread, site, address, true);
  phase = {count, count, 0};
  ++machine.changes;
}

// Returns the phase that it arrived in, with the count that was pending in the upper half.
// `dropped` leave for good. With `after_copies`, this thread's copies count as done.
EXPORT u64 gpuemu_mbarrier_arrive(Thread* thread, Site* site, u64 address, u64 count, u64 dropped, u64 after_copies) {
  Phase& phase = mbarrier_at(thread, site, address);
  u64 number = phase.number, pending = phase.pending;
  if (count > phase.pending) report(Status::BAD_BARRIER, thread, site);
  if (after_copies) land_copies(thread, ~u64{0});
  Flag& flag = thread->owner->flags[address];
  release_thread(thread, flag.known);
  phase.expected -= dropped;
  phase.pending -= count;
  if (count && !phase.pending) {
    phase = {phase.expected, phase.expected, number + 1};
    flag.completed = now;
  }
  ++machine.changes;
  return pending << 32 | number;
}

// Whether the phase with this number's parity is over.
EXPORT u64 gpuemu_mbarrier_test(Thread* thread, Site* site, u64 address, u64 number) {
  if (!((mbarrier_at(thread, site, address).number ^ number) & 1)) {
    polled(thread, site);
    return false;
  }
  const Flag& flag = thread->owner->flags[address];
  acquire_thread(thread, flag.known, flag.completed);
  return true;
}
