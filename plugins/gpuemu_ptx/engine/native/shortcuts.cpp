// The usual plain access, to defined memory that no other thread has touched since the last barrier. Each gives
// up at the first doubt, and leaves the access to memory.cpp. What it has stamped by then is what that would.
#include "arrays.h"

namespace {
INLINE bool is_settled(u64 stamp, const Thread* thread, u64 floor) {
  return stamp < floor || (stamp & ~(((u64{1} << SITE_BITS) - 1) << THREAD_BITS)) == thread->stamp;
}

INLINE Region* same_region(const Site* site, u64 address, u64 bytes) {
  auto region = reinterpret_cast<Region*>(site->region);
  bool is_inside = region && region->writers && fits(address - region->base, bytes, region->bytes) && !(address & (bytes - 1));
  return is_inside && bytes >> region->shift ? region : nullptr;
}

INLINE bool load_global(Thread* thread, const Site* site, u64 address, u64 bytes) {
  Region* region = same_region(site, address, bytes);
  if (!region || !region->readers || region->states || region->fill) return false;
  u64 first = (address - region->base) >> region->shift, end = first + (bytes >> region->shift), stamp = stamp_of(thread, site);
  for (u64 cell = first; cell < end; ++cell) {
    if (region->writers[cell] >= machine.floor || !is_settled(region->readers[cell], thread, machine.floor)) return false;
    region->readers[cell] = stamp;
  }
  memset(undefined_of(thread), 0, bytes);
  return true;
}

INLINE bool store_global(Thread* thread, Site* site, u64 address, u64 bytes) {
  Region* region = same_region(site, address, bytes);
  if (!region || any_set(undefined_of(thread), bytes) || (region->fill && !region->states)) return false;
  u64 offset = address - region->base, first = offset >> region->shift, end = first + (bytes >> region->shift);
  u64 stamp = stamp_of(thread, site);
  for (u64 cell = first; cell < end; ++cell) {
    if (!is_settled(region->writers[cell], thread, machine.floor)) return false;
    if (region->readers && !is_settled(region->readers[cell], thread, machine.floor)) return false;
    region->writers[cell] = stamp;
  }
  if (region->states) memset(reinterpret_cast<u8*>(region->states) + offset, region->fill, bytes);
  region->stored_bytes += bytes;
  thread->last_store = site;
  memcpy(reinterpret_cast<u8*>(address), value_of(thread), bytes);
  return true;
}

// Where an access of whole granules lies in the shadows.
INLINE bool find_shared(u64 address, u64 bytes, u64& offset) {
  const SharedArrayWords* array = shared_array(address);
  offset = array->offset + address - array->start;
  return fits(address - array->start, bytes, array->bytes) && !(address & (bytes - 1)) && bytes >> machine.shared_shift;
}

INLINE bool load_shared(Thread* thread, const Site* site, u64 address, u64 bytes) {
  Block* block = thread->owner;
  u64 offset, shift = machine.shared_shift, floor = block->barrier_floor, stamp = stamp_of(thread, site);
  if (!find_shared(address, bytes, offset) || any_set(&block->undefined[offset], bytes)) return false;
  for (u64 at = 0; at < bytes >> shift; ++at) {
    Cell& cell = block->cells[(offset >> shift) + at];
    if (cell.writer >= floor || cell.reader >= floor) return false;
    cell.reader = stamp;
    block->readable[(address >> shift) + at] = thread->tick;
  }
  memset(undefined_of(thread), 0, bytes);
  return true;
}

INLINE bool store_to_shared(Thread* thread, Site* site, u64 address, u64 bytes) {
  Block* block = thread->owner;
  u64 offset, shift = machine.shared_shift, floor = block->barrier_floor, stamp = stamp_of(thread, site);
  if (!find_shared(address, bytes, offset) || any_set(undefined_of(thread), bytes)) return false;
  for (u64 at = 0; at < bytes >> shift; ++at) {
    Cell& cell = block->cells[(offset >> shift) + at];
    if (!is_settled(cell.writer, thread, floor) || !is_settled(cell.reader, thread, floor)) return false;
    cell.writer = stamp;
    block->readable[(address >> shift) + at] = 0;
  }
  thread->last_store = site;
  memset(&block->undefined[offset], 0, bytes);
  memcpy(block->shared + address, value_of(thread), bytes);
  return true;
}
}  // namespace

// A load here gives only the undefined bits. The kernel reads the data itself.
#define SHORTCUT(NAME, TRY, CHECKED, BYTES) \
  EXPORT void CHECKED##BYTES(Thread*, Site*, u64); \
  EXPORT void NAME##BYTES(Thread* thread, Site* site, u64 address) { \
    if (UNLIKELY(machine.lists_readers || !TRY(thread, site, address, BYTES))) CHECKED##BYTES(thread, site, address); \
  }
#define SHORTCUTS(BYTES) \
  SHORTCUT(gpuemu_load_global, load_global, gpuemu_load, BYTES) \
  SHORTCUT(gpuemu_load_shared, load_shared, gpuemu_load, BYTES) \
  SHORTCUT(gpuemu_store_global, store_global, gpuemu_store, BYTES) \
  SHORTCUT(gpuemu_store_shared, store_to_shared, gpuemu_store, BYTES)
FOR_EACH_SIZE(SHORTCUTS)
