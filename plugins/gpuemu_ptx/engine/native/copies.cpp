// cp.async. A copy is made at once, but is in flight, and races with everything, until awaited.
#include "arrays.h"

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
  if (is_traced()) trace_fetch(thread, source, bytes, source_bytes);
  if (source_bytes > bytes) report(Status::OUT_OF_BOUNDS, thread, site + 1, source);
  thread->value = thread->value_high = thread->undefined = thread->undefined_high = 0;
  if (source_bytes) load_part(thread, site + 1, source, source_bytes, bytes);
  if (is_traced()) trace_put(thread, generic_shared(thread->owner, target), bytes, value_of(thread));
  store_shared(thread, site, thread->owner, target, bytes, stamp_of(thread, site) | IN_FLIGHT << TICK_SHIFT);
  u64 offset = reach_shared(thread, site, thread->owner, target, bytes).offset;
  thread->copies.push_back({offset, bytes, thread->copy_groups});
  thread->is_used = true;
}

EXPORT void gpuemu_commit_copies(Thread* thread) {
  ++thread->copy_groups;
  thread->is_used = true;
}

EXPORT void gpuemu_await_copies(Thread* thread, u64 groups_left) {
  if (thread->copy_groups > groups_left) land_copies(thread, thread->copy_groups - groups_left);
}
