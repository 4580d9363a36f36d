// A thread's local arrays, which come and go with its calls.
#include "machine.h"

namespace {
constexpr u64 MAX_LOCAL_BYTES = 512 << 10;  // a GPU's limit for one thread

u64 next_slot(const Thread* thread) {
  return ((thread->locals.size() + 1) << LOCAL_SLOT_SHIFT) + (u64{1} << LOCAL_SLOT_SHIFT) / 2;
}
}  // namespace

// A function's arrays lie in `frame`, and their undefined bits after them. `starts` ends with the size.
// Returns the address of the first.
EXPORT u64 gpuemu_add_locals(Thread* thread, u8* frame, const u64* starts, u64 count) {
  u64 bytes = starts[count], first = next_slot(thread);
  memset(frame, 0xFF, 2 * bytes);
  for (u64 number = 0; number < count; ++number) {
    u64 start = starts[number];
    thread->locals.push_back(
        {frame + start, frame + bytes + start, next_slot(thread) + start, starts[number + 1] - start, nullptr});
  }
  thread->is_used = true;
  return first;
}

EXPORT u64 gpuemu_allocate_local(Thread* thread, Site* site, u64 bytes) {
  if (bytes > MAX_LOCAL_BYTES || next_slot(thread) >> WINDOW_SHIFT) report(Status::STACK_OVERFLOW, thread, site);
  u8* frame = new u8[2 * bytes];
  const u64 starts[] = {0, bytes};
  u64 address = gpuemu_add_locals(thread, frame, starts, 1);
  thread->locals.back().owned.reset(frame);
  return address;
}

EXPORT u64 gpuemu_count_locals(Thread* thread) { return thread->locals.size(); }

EXPORT void gpuemu_keep_locals(Thread* thread, u64 count) {
  if (count < thread->locals.size()) thread->locals.resize(count);
}
