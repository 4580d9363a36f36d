// Finding the array that an address is in, and the words in which a thread's values travel.
#pragma once
#include "machine.h"

constexpr u8 TOUCH_READ = 1, TOUCH_WRITE = 2, TOUCH_ATOMIC = 4;  // as in gpuemu_device.streams.footprints

#define FOR_EACH_SIZE(DEFINE) DEFINE(1) DEFINE(2) DEFINE(4) DEFINE(8) DEFINE(16)

INLINE u8* value_of(Thread* thread) { return reinterpret_cast<u8*>(&thread->value); }
INLINE u8* undefined_of(Thread* thread) { return reinterpret_cast<u8*>(&thread->undefined); }

INLINE bool any_set(const u8* bytes, u64 count) {
  u64 words[2] = {};
  if (u32 word; count == sizeof word) return memcpy(&word, bytes, sizeof word), word;
  memcpy(words, bytes, count);
  return words[0] | words[1];
}

INLINE bool fits(u64 offset, u64 bytes, u64 size) { return offset < size && bytes <= size - offset; }

// Slot 0 is empty.
INLINE const SharedArrayWords* shared_array(u64 address) {
  u64 slot = (address + (u64{1} << SHARED_SLOT_SHIFT) / 2) >> SHARED_SLOT_SHIFT;
  return machine.arrays + (slot < machine.array_count ? slot : 0);
}

INLINE bool has_async_readers(const Block* block, u64 offset) {
  return UNLIKELY(!block->async_reads.empty()) && block->async_readers[offset / CHUNK].present;
}

inline const LocalArray NO_LOCAL_ARRAY{};

INLINE const LocalArray* local_array(const Thread* thread, u64 address) {
  u64 slot = (address >> LOCAL_SLOT_SHIFT) - 1;
  return slot < thread->locals.size() ? &thread->locals[slot] : &NO_LOCAL_ARRAY;
}
