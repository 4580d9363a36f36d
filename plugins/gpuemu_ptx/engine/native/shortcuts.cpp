// The usual plain access, to defined memory that no other thread has touched since the last barrier. Each gives
// up at the first doubt, and leaves the access to memory.cpp. What it has stamped by then is what that would.
#include "arrays.h"

namespace {
INLINE bool is_settled(u64 stamp, const Thread* thread, u64 floor) {
  return stamp < floor || (stamp & ~(((u64{1} << SITE_BITS) - 1) << THREAD_BITS)) == thread->stamp;
}

constexpr u64 NO_SHIFT = 63;  // for a site with no region yet: no access is that large

// One access of the site has fitted its region, so that is no smaller than `bytes`.
INLINE Region* same_region(const Site* site, u64 address, u64 bytes, u64 shift) {
  auto region = reinterpret_cast<Region*>(site->region);
  bool is_inside = bytes >> shift && region->writers && address - region->base <= region->bytes - bytes;
  return is_inside && !(address & (bytes - 1)) ? region : nullptr;
}

// As note_touch in memory.cpp.
INLINE void mark(const Region* region, u64 address, u64 bytes, u8 touch) {
  if (LIKELY(!region->touched)) return;
  u8* marks = reinterpret_cast<u8*>(region->touched) + (address - region->base);
  for (u64 at = 0; at < bytes; ++at) marks[at] |= touch;
}

// A load of memory that the launch does not write. It needs no call at all where the bytes are marked already.
INLINE bool load_marked(Thread* thread, Site* site, u64 address, u64 bytes) {
  auto region = reinterpret_cast<Region*>(site->region);
  if (!region || !region->touched || region->may_write || region->states || region->fill) return false;
  if (address - region->base > region->bytes - bytes || address & (bytes - 1)) return false;
  mark(region, address, bytes, TOUCH_READ);
  auto marks = reinterpret_cast<const u8*>(region->touched);
  u64 start = region->marked_start, stop = region->marked_stop;
  if (!stop) start = stop = address - region->base;
  while (start && marks[start - 1]) --start;
  while (stop < region->bytes && marks[stop]) ++stop;
  region->marked_start = start, region->marked_stop = stop;
  site->base = (region->base + start + bytes - 1) & -bytes;
  site->span = region->base + stop > site->base ? (region->base + stop - site->base) / bytes : 0;
  memset(undefined_of(thread), 0, bytes);
  return true;
}

INLINE bool no_quicker_way(Thread*, const Site*, u64, u64) { return false; }

INLINE bool load_global(Thread* thread, const Site* site, u64 address, u64 bytes, u64 shift) {
  Region* region = same_region(site, address, bytes, shift);
  if (!region || !region->readers || region->states || region->fill) return false;
  u64 first = (address - region->base) >> shift, stamp = stamp_of(thread, site);
  for (u64 at = 0; at < bytes >> shift; ++at) {
    u64 cell = first + at;
    if (region->writers[cell] >= machine.floor || !is_settled(region->readers[cell], thread, machine.floor))
      return false;
    region->readers[cell] = stamp;
  }
  mark(region, address, bytes, TOUCH_READ);
  memset(undefined_of(thread), 0, bytes);
  return true;
}

INLINE bool store_global(Thread* thread, Site* site, u64 address, u64 bytes, u64 shift) {
  Region* region = same_region(site, address, bytes, shift);
  if (!region || any_set(undefined_of(thread), bytes) || (region->fill && !region->states)) return false;
  u64 offset = address - region->base, first = offset >> shift;
  u64 stamp = stamp_of(thread, site);
  for (u64 at = 0; at < bytes >> shift; ++at) {
    u64 cell = first + at;
    if (!is_settled(region->writers[cell], thread, machine.floor)) return false;
    if (region->readers && !is_settled(region->readers[cell], thread, machine.floor)) return false;
    region->writers[cell] = stamp;
  }
  if (region->states) memset(reinterpret_cast<u8*>(region->states) + offset, region->fill, bytes);
  mark(region, address, bytes, TOUCH_WRITE);
  region->stored_bytes += bytes;
  thread->last_store = site;
  memcpy(reinterpret_cast<u8*>(address), value_of(thread), bytes);
  return true;
}

// Where an access of whole granules lies in the shadows.
INLINE bool find_shared(u64 address, u64 bytes, u64 shift, u64& offset) {
  const SharedArrayWords* array = shared_array(address);
  offset = array->offset + address - array->start;
  return fits(address - array->start, bytes, array->bytes) && !(address & (bytes - 1)) && bytes >> shift;
}

INLINE bool load_shared(Thread* thread, const Site* site, u64 address, u64 bytes, u64 shift) {
  Block* block = thread->owner;
  u64 offset, floor = block->barrier_floor, stamp = stamp_of(thread, site);
  if (!find_shared(address, bytes, shift, offset) || any_set(&block->undefined[offset], bytes)) return false;
  for (u64 at = 0; at < bytes >> shift; ++at) {
    Cell& cell = block->cells[(offset >> shift) + at];
    if (cell.writer >= floor || cell.reader >= floor) return false;
    cell.reader = stamp;
    block->readable[(address >> shift) + at] = thread->tick;
  }
  memset(undefined_of(thread), 0, bytes);
  return true;
}

INLINE bool store_to_shared(Thread* thread, Site* site, u64 address, u64 bytes, u64 shift) {
  Block* block = thread->owner;
  u64 offset, floor = block->barrier_floor, stamp = stamp_of(thread, site);
  if (!find_shared(address, bytes, shift, offset) || any_set(undefined_of(thread), bytes)) return false;
  if (has_async_readers(block, offset)) return false;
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
// An access of just one granule gets code of its own, which has no loop and few registers to save.
#define SHORTCUT(NAME, FIRST, TRY, CHECKED, SHIFT, BYTES) \
  EXPORT void CHECKED##BYTES(Thread*, Site*, u64); \
  static NOT_INLINE void NAME##BYTES##_in_parts(Thread* thread, Site* site, u64 address, u64 shift) { \
    if (!TRY(thread, site, address, BYTES, shift)) CHECKED##BYTES(thread, site, address); \
  } \
  EXPORT void NAME##BYTES(Thread* thread, Site* site, u64 address) { \
    if (FIRST(thread, site, address, BYTES)) return; \
    u64 shift = SHIFT; \
    if (UNLIKELY(machine.lists_readers)) return CHECKED##BYTES(thread, site, address); \
    if (shift != __builtin_ctz(BYTES)) return NAME##BYTES##_in_parts(thread, site, address, shift); \
    if (UNLIKELY(!TRY(thread, site, address, BYTES, __builtin_ctz(BYTES)))) CHECKED##BYTES(thread, site, address); \
  }
#define GLOBAL_SHIFT (site->region ? reinterpret_cast<Region*>(site->region)->shift : NO_SHIFT)
#define SHORTCUTS(BYTES) \
  SHORTCUT(gpuemu_load_global, load_marked, load_global, gpuemu_load, GLOBAL_SHIFT, BYTES) \
  SHORTCUT(gpuemu_load_shared, no_quicker_way, load_shared, gpuemu_load, machine.shared_shift, BYTES) \
  SHORTCUT(gpuemu_store_global, no_quicker_way, store_global, gpuemu_store, GLOBAL_SHIFT, BYTES) \
  SHORTCUT(gpuemu_store_shared, no_quicker_way, store_to_shared, gpuemu_store, machine.shared_shift, BYTES)
FOR_EACH_SIZE(SHORTCUTS)
