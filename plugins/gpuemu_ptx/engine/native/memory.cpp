// Loads, stores and atomics in each state space, with their checks. Values and their undefined bits travel
// in the thread's own words.
#include <algorithm>

#include "arrays.h"
#include "races.h"

namespace {
constexpr u8 TAINTED = 1, UNWRITTEN = 0x80;  // as in gpuemu_device.buffers
constexpr u64 WINDOW_MASK = (u64{1} << WINDOW_SHIFT) - 1;

INLINE u64 space_of(const Site* site, u64& address) {
  if (site->space != Space::GENERIC) return site->space;
  u64 window = address & ~WINDOW_MASK;
  if (window != SHARED_WINDOW && window != LOCAL_WINDOW) return Space::GLOBAL;
  address &= WINDOW_MASK;
  return window == SHARED_WINDOW ? Space::SHARED : Space::LOCAL;
}

[[noreturn]] void report_in(u64 status, Thread* thread, const Site* site, u64 address, u64 start, u64 bytes) {
  machine.launch->region = NO_REGION;
  machine.launch->start = start;
  machine.launch->bytes = bytes;
  report(status, thread, site, address);
}

// Global memory.

Region* known_region(u64 address) {
  auto after = machine.by_address.upper_bound(address);
  if (after == machine.by_address.begin()) return nullptr;
  Region* region = std::prev(after)->second;
  return address - region->base < region->bytes ? region : nullptr;
}

u64 distance(const Region* region, u64 address) {
  return address < region->base                   ? region->base - address
         : address - region->base < region->bytes ? 0
                                                  : address - region->base - region->bytes + 1;
}

// Where the address comes from known pointers, it must stay in their allocations, not merely hit some other.
Region* region_for(Thread* thread, const Site* site, u64 address) {
  Region* nearest = nullptr;
  for (u64 roots = site->roots; roots; roots &= roots - 1) {
    Region* region = reinterpret_cast<Region**>(machine.launch->roots)[__builtin_ctzll(roots)];
    if (region && (!nearest || distance(region, address) < distance(nearest, address))) nearest = region;
  }
  for (u64 inside : {machine.anchor, address}) {
    if (nearest || !inside || (nearest = known_region(inside))) continue;
    ask(Status::NEEDS_REGION, thread, site, inside);
    nearest = known_region(inside);
  }
  return nearest;
}

void stop_trusting(const Region* region) {
  for (u64 number = 0; number < machine.launch->site_count; ++number)
    if (machine.sites[number].region == u64(region)) machine.sites[number].span = 0;
}

u64* new_shadow(const Region* region) { return take_shadow((region->bytes >> region->shift) + 1); }

void add_readers(Region* region) {
  region->readers = new_shadow(region);
  if (machine.lists_readers) region->other_readers = new_shadow(region);
}

INLINE u64* cell_of(u64* shadow, u64 number) { return shadow ? shadow + number : nullptr; }

void prepare_to_write(Region* region, u64 bytes) {
  if (!region->may_write || bytes < u64{1} << region->shift) {  // the analysis did not foresee this store
    region->may_write = true;
    region->shift = std::min<u64>(region->shift, __builtin_ctzll(bytes));
    region->writers = region->readers = region->other_readers = nullptr;
    stop_trusting(region);
  }
  if (!region->writers) region->writers = new_shadow(region);
}

NOT_INLINE Region* enter_region(Thread* thread, Site* site, u64 address, u64 bytes, u64 alignment) {
  Region* region = region_for(thread, site, address);
  auto last = reinterpret_cast<Region*>(site->region);
  if (!region && last && distance(last, address) <= last->bytes) region = last;  // which it has probably run off
  machine.launch->region = region ? region->index : NO_REGION;
  if (!region || !fits(address - region->base, bytes, region->bytes))
    report(Status::OUT_OF_BOUNDS, thread, site, address);
  if (region->freed) report(Status::FREED, thread, site, address);
  if (address & (alignment - 1)) report_in(Status::MISALIGNED, thread, site, address, 0, alignment);
  site->region = u64(region);
  site->span = 0;
  if (site->traits & Trait::WRITES) {
    if (region->read_only) report(Status::READ_ONLY, thread, site, address);
    prepare_to_write(region, alignment);
    site->base |= u64{1} << region->index % 64;
    region->was_read |= !!(site->traits & Trait::OBSERVES);
    return region;
  }
  region->was_read = true;
  if (!region->may_write && !region->touched && !region->states && !region->fill && !(site->traits & Trait::STRONG)) {
    site->base = (region->base + alignment - 1) & -alignment;
    site->span = (region->base + region->bytes - site->base) / alignment;
  }
  return region;
}

INLINE Region* reach_global(Thread* thread, Site* site, u64 address, u64 bytes, u64 alignment) {
  auto region = reinterpret_cast<Region*>(site->region);
  if (LIKELY(region && fits(address - region->base, bytes, region->bytes) && !(address & (alignment - 1))))
    return region;
  return enter_region(thread, site, address, bytes, alignment);
}

// For races between streams. Those who poll for a strong write do not race with it, in any stream.
NOT_INLINE void note_touch(const Site* site, const Region* region, u64 address, u64 bytes, u8 touch) {
  if (site->traits & Trait::STRONG) touch = touch == TOUCH_WRITE ? TOUCH_ATOMIC : 0;
  u8* marks = reinterpret_cast<u8*>(region->touched) + (address - region->base);
  for (u64 at = 0; at < bytes; ++at) marks[at] |= touch;
}

INLINE void read_states(Thread* thread, const Site* site, const Region* region, u64 address, u64 bytes) {
  u8* undefined = undefined_of(thread);
  if (region->states) {
    const u8* states = reinterpret_cast<u8*>(region->states) + (address - region->base);
    for (u64 at = 0; at < bytes; ++at) undefined[at] = -(states[at] != region->fill);
  } else {
    memset(undefined, region->fill ? 0xFF : 0, bytes);
  }
  if (UNLIKELY(any_set(undefined, bytes))) note_origin(thread, origin_at(site, address));
}

// Whether the load gives an undefined value. See replicas.py.
NOT_INLINE bool meet_replica(const Access& access, u64 writer) {
  if (describe_race(access, writer) != Status::RACE) report_race(access, writer);
  bool is_own = machine.launch->other_block == access.thread->owner->number;
  if (access.site->traits & Trait::OVERTAKEN && is_own) return false;
  if (!(access.site->traits & Trait::DOUBTED))
    ask(Status::RACING_REPLICA, access.thread, access.site, access.address);
  return access.site->traits & Trait::DOUBTED;
}

// Whether a race makes the value undefined.
INLINE bool check_global_read(Thread* thread, Site* site, Region* region, u64 address, u64 bytes) {
  if (UNLIKELY(region->touched)) note_touch(site, region, address, bytes, TOUCH_READ);
  if (!region->may_write) return false;
  bool is_doubted = false;
  if (UNLIKELY(!region->writers)) prepare_to_write(region, u64{1} << region->shift);
  bool is_strong = site->traits & Trait::STRONG;
  if (UNLIKELY(!region->readers && !is_strong)) add_readers(region);
  Access access{thread, site, address, stamp_of(thread, site), machine.floor, &machine.lists};
  u64 offset = address - region->base;
  for (u64 cell = offset >> region->shift; cell <= (offset + bytes - 1) >> region->shift; ++cell) {
    if (region->writers[cell] >= machine.floor) region->read_back = true;
    if (is_strong) check_strong_read(access, region->writers[cell]);
    else if (UNLIKELY(machine.launch->has_replicas && !follows(access, region->writers[cell])))
      is_doubted |= meet_replica(access, region->writers[cell]);
    else check_read(access, region->writers[cell], region->readers[cell], cell_of(region->other_readers, cell));
  }
  return is_doubted;
}

NOT_INLINE void write_undefined(Thread* thread, const Site* site, Region* region, u64 offset, u64 bytes) {
  if (!region->states) {
    machine.launch->region = region->index;
    ask(Status::NEEDS_STATES, thread, site);
  }
  u8* states = reinterpret_cast<u8*>(region->states) + offset;
  // A struct is copied in words of its alignment, so its padding always comes with defined bytes.
  bool is_padding = site->traits & Trait::COPIES && memchr(undefined_of(thread), 0, bytes);
  for (u64 at = 0; at < bytes; ++at)
    states[at] = (!undefined_of(thread)[at] ? 0 : is_padding ? UNWRITTEN : TAINTED) ^ region->fill;
  if (!region->taint_site && any_set(undefined_of(thread), bytes)) {
    region->taint_site = number_of(site) + 1;
    region->taint_origin = thread->origin;
    region->taint_block = thread->owner->number;
    region->taint_thread = thread->index;
  }
}

// Which kind of write this is to the `count` bytes from `at` on.
INLINE Write write_kind(Thread* thread, const u8* data, u64 at, u64 count, bool is_update) {
  return is_update ? Write::UPDATE : memcmp(data + at, value_of(thread) + at, count) ? Write::PLAIN : Write::SAME_BITS;
}

INLINE void write_global(Thread* thread, Site* site, Region* region, u64 address, u64 bytes, u64 stamp,
                         bool is_update) {
  u8* data = reinterpret_cast<u8*>(address);
  Access access{thread, site, address, stamp, machine.floor, &machine.lists};
  u64 offset = address - region->base, granule = u64{1} << region->shift, cell = offset >> region->shift;
  if (!region->readers && UNLIKELY(hides_plain_write(access, region->writers[cell]))) add_readers(region);
  for (u64 at = 0; at < bytes; at += granule, ++cell)
    check_write(access, region->writers[cell], cell_of(region->readers, cell), cell_of(region->other_readers, cell),
                [&] { return write_kind(thread, data, at, granule, is_update); });
  if (UNLIKELY(any_set(undefined_of(thread), bytes) || (region->fill && !region->states)))
    write_undefined(thread, site, region, offset, bytes);
  else if (region->states) memset(reinterpret_cast<u8*>(region->states) + offset, region->fill, bytes);
  if (UNLIKELY(region->touched)) note_touch(site, region, address, bytes, TOUCH_WRITE);
  region->stored_bytes += bytes;
  memcpy(data, value_of(thread), bytes);
}

// Shared memory.

// Only a generic address can be in another block of the cluster.
INLINE Block* visit(Thread* thread, const Site* site, u64& address) {
  if (site->space == Space::SHARED || LIKELY(!thread->owner->cluster)) return thread->owner;
  Block* holder = holder_of(thread, site, address);
  if (holder != thread->owner) holder->visitor = stamp_of(thread, site), holder->visited_address = address;
  return holder;
}

INLINE Reached in_shared(Thread* thread, const Site* site, Block* block, u64 address, u64 bytes) {
  const SharedArrayWords* array = shared_array(address);
  u64 offset = address - array->start;
  if (UNLIKELY(!fits(offset, bytes, array->bytes)))
    report_in(Status::OUT_OF_BOUNDS, thread, site, SHARED_WINDOW + u32(address), 0, bytes);
  if (UNLIKELY(address & (bytes - 1))) report_in(Status::MISALIGNED, thread, site, SHARED_WINDOW + address, 0, bytes);
  return {block->shared + address, array->offset + offset, array->bytes - offset};
}

// Of the first undefined byte from `offset` on.
NOT_INLINE void note_origin_in(Thread* thread, const Site* site, const Block* block, u64 address, u64 offset) {
  u64 at = 0;
  while (!block->undefined[offset + at]) ++at;
  u64 earlier = block->origins[(offset + at) >> machine.shared_shift];
  note_origin(thread, earlier ? earlier : origin_at(site, SHARED_WINDOW + address + at));
}

INLINE void check_shared_read(Thread* thread, Site* site, Block* block, u64 address, const Reached& reached,
                              u64 bytes) {
  const Warp* warp = thread->warp;
  u64 shift = machine.shared_shift, granule = u64{1} << shift;
  Access access{thread, site, SHARED_WINDOW + address, stamp_of(thread, site), block->barrier_floor, &block->lists};
  for (u64 at = 0; at < bytes; at += granule) {
    u64 number = (reached.offset + at) >> shift;
    Cell& cell = block->cells[number];
    if (UNLIKELY(site->traits & Trait::STRONG)) {
      check_strong_read(access, cell.writer);
      continue;
    }
    check_read(access, cell.writer, cell.reader, cell_of(block->other_readers.data(), number));
    bool is_private = is_held_back(access, cell.writer);
    if (UNLIKELY(is_private && thread_in(cell.writer) != thread->index)) report_race(access, cell.writer);
    if (machine.lists_readers || is_private) continue;
    // Threads with one tick have left one barrier, or one meeting of a warp. The padding is always undefined.
    bool is_for_all = cell.writer < access.floor ||
                      (thread_in(cell.writer) / WARP == warp->number && cell.writer >> TICK_SHIFT < warp->sync_tick);
    u32 undefined;
    memcpy(&undefined, &block->undefined[number << shift], sizeof undefined);
    if (is_for_all && !(undefined << (32 - 8 * granule))) block->readable[(address + at) >> shift] = thread->tick;
  }
}

// Replicas store one value to one address, though they may have rounded it differently on the way.
INLINE bool is_replica(const Site* site, u64 writer) {
  return machine.launch->has_replicas && site_in(writer) == site && !(site->traits & Trait::ASYNC);
}

INLINE void write_shared(Thread* thread, Site* site, Block* block, u64 address, const Reached& reached, u64 bytes,
                         u64 stamp, bool is_update) {
  if (has_async_readers(block, reached.offset)) check_async_readers(thread, site, block, address, reached.offset);
  u64 shift = machine.shared_shift, granule = u64{1} << shift;
  Access access{thread, site, SHARED_WINDOW + address, stamp, block->barrier_floor, &block->lists};
  for (u64 at = 0; at < bytes; at += granule) {
    u64 number = (reached.offset + at) >> shift;
    Cell& cell = block->cells[number];
    check_write(access, cell.writer, &cell.reader, cell_of(block->other_readers.data(), number),
                [&] {
                  if (!is_update && is_replica(site, cell.writer)) return Write::SAME_BITS;
                  return write_kind(thread, reached.data, at, granule, is_update);
                });
    block->readable[(address + at) >> shift] = 0;
  }
  if (UNLIKELY(any_set(undefined_of(thread), bytes))) {
    block->has_origins = true;
    std::fill_n(&block->origins[reached.offset >> shift], bytes >> shift, thread->origin);
  }
  memcpy(&block->undefined[reached.offset], undefined_of(thread), bytes);
  memcpy(reached.data, value_of(thread), bytes);
}

// Local memory.

INLINE const LocalArray* in_local(Thread* thread, const Site* site, u64 address, u64 bytes) {
  const LocalArray* array = local_array(thread, address);
  u64 generic = LOCAL_WINDOW + (address & WINDOW_MASK);
  if (UNLIKELY(!fits(address - array->start, bytes, array->bytes)))
    report_in(Status::OUT_OF_BOUNDS, thread, site, generic, array->start, array->bytes);
  if (UNLIKELY(address & (bytes - 1))) report_in(Status::MISALIGNED, thread, site, generic, 0, bytes);
  return array;
}

INLINE void read_local(Thread* thread, const Site* site, u64 address, u64 bytes) {
  const LocalArray* array = in_local(thread, site, address, bytes);
  memcpy(value_of(thread), array->data + (address - array->start), bytes);
  memcpy(undefined_of(thread), array->undefined + (address - array->start), bytes);
  if (UNLIKELY(any_set(undefined_of(thread), bytes)) && !thread->origin)
    note_origin(thread, origin_at(site, LOCAL_WINDOW + address));
}

INLINE void write_local(Thread* thread, const Site* site, u64 address, u64 bytes) {
  const LocalArray* array = in_local(thread, site, address, bytes);
  memcpy(array->data + (address - array->start), value_of(thread), bytes);
  memcpy(array->undefined + (address - array->start), undefined_of(thread), bytes);
}

// Any space. With `only_peeks`, an atomic fetches the old value, and `update` then makes its checks.

INLINE void load(Thread* thread, Site* site, u64 address, u64 bytes, u64 alignment, bool only_peeks) {
  u64 space = space_of(site, address);
  if (space == Space::LOCAL) return read_local(thread, site, address, bytes);
  Block* block = thread->owner;
  if (space == Space::SHARED) {
    block = visit(thread, site, address);
    Reached reached = in_shared(thread, site, block, address, bytes);
    if (!only_peeks) check_shared_read(thread, site, block, address, reached, bytes);
    memcpy(undefined_of(thread), &block->undefined[reached.offset], bytes);
    if (UNLIKELY(any_set(undefined_of(thread), bytes))) note_origin_in(thread, site, block, address, reached.offset);
    memcpy(value_of(thread), reached.data, bytes);
    address += SHARED_WINDOW;
  } else {
    Region* region = reach_global(thread, site, address, bytes, alignment);
    bool is_doubted = !only_peeks && check_global_read(thread, site, region, address, bytes);
    read_states(thread, site, region, address, bytes);
    if (UNLIKELY(is_doubted)) memset(undefined_of(thread), 0xFF, bytes), note_origin(thread, origin_at(site, address));
    memcpy(value_of(thread), reinterpret_cast<u8*>(address), bytes);
  }
  if (UNLIKELY(site->traits & Trait::OBSERVES)) {
    observe(thread, block, address);
    if (!only_peeks) polled_at(thread, site, address);
  }
}

INLINE void store(Thread* thread, Site* site, u64 address, u64 bytes, bool is_update) {
  u64 space = space_of(site, address);
  if (space == Space::LOCAL) return write_local(thread, site, address, bytes);
  thread->last_store = site;
  bool is_shared = space == Space::SHARED, is_strong = site->traits & Trait::STRONG;
  Region* region = is_shared ? nullptr : reach_global(thread, site, address, bytes, bytes);
  Block* block = is_shared ? visit(thread, site, address) : thread->owner;
  Reached reached =
      is_shared ? in_shared(thread, site, block, address, bytes) : Reached{reinterpret_cast<u8*>(address), 0, 0};
  bool changes = is_strong && memcmp(reached.data, value_of(thread), bytes);
  bool only_reads = is_update && !changes && !any_set(undefined_of(thread), bytes) && site->traits & Trait::OBSERVES;
  if (only_reads && is_shared && !any_set(&block->undefined[reached.offset], bytes)) {
    check_shared_read(thread, site, block, address, reached, bytes);
  } else if (only_reads && !is_shared && !region->states && !region->fill) {
    check_global_read(thread, site, region, address, bytes);
  } else if (is_shared) {
    write_shared(thread, site, block, address, reached, bytes, stamp_of(thread, site), is_update);
  } else {
    write_global(thread, site, region, address, bytes, stamp_of(thread, site), is_update);
  }
  if (LIKELY(!is_strong)) return;
  machine.changes += changes;
  publish(thread, site, block, address + is_shared * SHARED_WINDOW);
  if (is_update && !changes && site->traits & Trait::OBSERVES) polled_at(thread, site, address + is_shared * SHARED_WINDOW);
}

// Every inlined copy lengthens the first build, so the sizes of atomics that are seldom used share one.
NOT_INLINE void peek(Thread* thread, Site* site, u64 address, u64 bytes) {
  load(thread, site, address, bytes, bytes, true);
}

NOT_INLINE void update(Thread* thread, Site* site, u64 address, u64 bytes) {
  store(thread, site, address, bytes, true);
}
}  // namespace

#define CHECKED_ACCESSES(BYTES) \
  EXPORT NOT_INLINE void gpuemu_load##BYTES(Thread* thread, Site* site, u64 address) { \
    load(thread, site, address, BYTES, BYTES, false); \
  } \
  EXPORT NOT_INLINE void gpuemu_store##BYTES(Thread* thread, Site* site, u64 address) { \
    store(thread, site, address, BYTES, false); \
  } \
  EXPORT void gpuemu_peek##BYTES(Thread* thread, Site* site, u64 address) { \
    if (BYTES == 4) load(thread, site, address, BYTES, BYTES, true); \
    else peek(thread, site, address, BYTES); \
  } \
  EXPORT void gpuemu_update##BYTES(Thread* thread, Site* site, u64 address) { \
    if (BYTES == 4) store(thread, site, address, BYTES, true); \
    else update(thread, site, address, BYTES); \
  }
FOR_EACH_SIZE(CHECKED_ACCESSES)

Reached reach_shared(Thread* thread, const Site* site, Block* holder, u64 address, u64 bytes) {
  return in_shared(thread, site, holder, address, bytes);
}

void report_misaligned(Thread* thread, const Site* site, u64 address, u64 alignment) {
  report_in(Status::MISALIGNED, thread, site, address, 0, alignment);
}

void note_shared_origin(Thread* thread, const Site* site, u64 address, u64 offset) {
  note_origin_in(thread, site, thread->owner, address, offset);
}

void load_part(Thread* thread, Site* site, u64 address, u64 bytes, u64 alignment) {
  load(thread, site, address, bytes, alignment, false);
}

void store_shared(Thread* thread, Site* site, Block* holder, u64 address, u64 bytes, u64 stamp) {
  write_shared(thread, site, holder, address, in_shared(thread, site, holder, address, bytes), bytes, stamp, false);
}

// Past the first `inside` bytes, it may run on into the padding behind its allocation.
Row reach_chunk(Thread* thread, Site* site, u64 address, u64 inside) {
  Region* region = reach_global(thread, site, address, inside, CHUNK);
  return {region, address, std::min(CHUNK, region->base + region->bytes - address)};
}

void peek_chunk(Thread* thread, Site* site, const Row& chunk) {
  read_states(thread, site, chunk.region, chunk.address, chunk.bytes);
  memcpy(value_of(thread), reinterpret_cast<u8*>(chunk.address), chunk.bytes);
}

void store_chunk(Thread* thread, Site* site, const Row& chunk, u64 stamp, bool is_update) {
  write_global(thread, site, chunk.region, chunk.address, chunk.bytes, stamp, is_update);
}

// The rest is for Python.

EXPORT RegionWords* gpuemu_add_region(u64 base, u64 bytes) {
  Region* region = &machine.regions.emplace_back();
  region->index = machine.regions.size() - 1;
  region->base = base;
  region->bytes = bytes;
  if (bytes) machine.by_address[base] = region;
  return region;
}

EXPORT void gpuemu_free_region(Region* region) {
  region->freed = true;
  stop_trusting(region);
  for (u64 number = 0; number < machine.launch->site_count; ++number)
    if (machine.sites[number].region == u64(region)) machine.sites[number].region = 0;
}

// The running thread's shared or local memory from a generic address on: its data, undefined bits and size.
EXPORT void gpuemu_expose(u64 address, u64* found) {
  const Thread* thread = machine.running;
  u64 at = address & WINDOW_MASK;
  found[2] = 0;
  if (address - at == LOCAL_WINDOW) {
    const LocalArray* array = local_array(thread, at);
    if (u64 offset = at - array->start; offset < array->bytes)
      found[0] = u64(array->data + offset), found[1] = u64(array->undefined + offset), found[2] = array->bytes - offset;
  } else if (const SharedArrayWords* array = shared_array(at); at - array->start < array->bytes) {
    u64 offset = at - array->start;
    found[0] = u64(thread->owner->shared + at), found[1] = u64(&thread->owner->undefined[array->offset + offset]),
    found[2] = array->bytes - offset;
  }
}
