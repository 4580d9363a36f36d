// cp.async.bulk and its groups. A store is made at once, but is in flight until it is awaited or its thread exits.
#include "bulk.h"

#include "arrays.h"
#include "floats.h"

namespace {
template <class Number>
Number updated(u64 update, Number old, Number given) {
  switch (update) {
    case Update::ADD:
      return std::make_unsigned_t<Number>(old) + given;
    case Update::MIN:
      return std::min(old, given);
    case Update::MAX:
      return std::max(old, given);
    case Update::INC:
      return old >= given ? 0 : old + 1;
    case Update::DEC:
      return !old || old > given ? given : old - 1;
    case Update::AND:
      return old & given;
    case Update::OR:
      return old | given;
    default:
      return old ^ given;
  }
}

double updated_real(u64 update, double old, double given) {
  if (update == Update::ADD) return old + given;
  if (old == given) return std::signbit(old) == (update == Update::MIN) ? old : given;
  return update == Update::MIN ? std::fmin(old, given) : std::fmax(old, given);
}

SELDOM u64 updated_bits(u64 update, u64 element, u64 old, u64 given) {
  using namespace matrices;
  auto single = [&](u64 bits) {
    bool flushes = (element == Element::F32_FTZ || element == Element::TF32_FTZ) && !(bits & 0x7F800000);
    return flushes ? bits & 0x80000000 : bits;
  };
  auto real = [&](u64 bits) { return bits_as<float>(u32(single(bits))); };
  switch (element) {
    case Element::U8:
    case Element::U16:
    case Element::U32:
    case Element::U64:
      return updated<u64>(update, old, given);
    case Element::S32:
      return updated<int32_t>(update, old, given);
    case Element::S64:
      return updated<int64_t>(update, old, given);
    case Element::F16:
      return encode(F16, updated_real(update, decode_float<F16>(old), decode_float<F16>(given)));
    case Element::BF16: {
      u64 wide = encode(F32, updated_real(update, real(old << 16), real(given << 16)));
      return wide == 0x7FFFFFFF ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
    case Element::F64:
      return bits_as<u64>(updated_real(update, bits_as<double>(old), bits_as<double>(given)));
    default:
      return single(encode(F32, updated_real(update, real(old), real(given))));
  }
}

SELDOM void update_chunk(Thread* thread, Site* site, const Row& target, const u8* data, const u8* undefined, u64 update,
                  u64 element) {
  peek_chunk(thread, site, target);
  for (u64 at = 0, width = ELEMENT_BYTES[element]; at < target.bytes; at += width) {
    u64 old = 0, given = 0;
    memcpy(&old, value_of(thread) + at, width), memcpy(&given, data + at, width);
    u64 result = updated_bits(update, element, old, given);
    memcpy(value_of(thread) + at, &result, width);
    if (any_set(undefined + at, width)) memset(undefined_of(thread) + at, 0xFF, width);
  }
  store_chunk(thread, site, target, stamp_of(thread, site), true);
}

u64 granules_of(const Row& row) { return ((row.bytes - 1) >> row.region->shift) + 1; }

void require_whole_chunks(Thread* thread, Site* site, u64 bytes) {
  if (bytes % CHUNK) report_illegal(thread, site, Illegal::BULK_SIZE, bytes);
}
}  // namespace

BulkLoad::BulkLoad(Thread* thread, Site* site, u64 target, u64 mbarrier, u64 mask)
    : start(target), thread(thread), site(site), mbarrier(u32(mbarrier)),
      stamp(stamp_of(thread, site) | IN_FLIGHT << TICK_SHIFT) {
  Block* named = holder_of(thread, site, start);
  if (!mask) holders[count++] = named;
  FOR_EACH_BIT (rank, mask) {
    u64 address = start | u64{rank} << machine.launch->rank_shift;
    holders[count++] = holder_of(thread, site, address);
  }
  is_multicast = mask;
}

void BulkLoad::put(u64 address) {
  for (u32 at = 0; at < count; ++at) {
    if (is_traced()) trace_put(thread, generic_shared(holders[at], address), CHUNK, value_of(thread));
    store_shared(thread, site, holders[at], address, CHUNK, stamp);
  }
  lowest = std::min(lowest, address), highest = std::max(highest, address);
  bytes += CHUNK;
}

void BulkLoad::finish() {
  u64 shift = machine.launch->rank_shift;
  Landing landing{};
  if (bytes) landing = {stamp, reach_shared(thread, site, holders[0], lowest, CHUNK).offset, highest + CHUNK - lowest};
  for (u32 at = 0; at < count; ++at) {
    if (is_multicast) mbarrier = mbarrier % (u64{1} << shift) | holders[at]->rank << shift;
    else if (thread->owner->cluster && mbarrier >> shift != holders[at]->rank)
      report_illegal(thread, site, Illegal::FOREIGN_MBARRIER, mbarrier >> shift);
    complete_bytes(thread, site + 2, mbarrier, bytes, landing);
  }
}

void begin_bulk_store(Thread* thread, Site* site) {
  u64 stamp = stamp_of(thread, site + 1) | IN_FLIGHT << TICK_SHIFT;
  thread->bulk_stores.push_back({begin_async_read(thread, site, thread->bulk_groups), stamp, {}});
  thread->is_used = true;
}

void bulk_store_chunk(Thread* thread, Site* site, u64 source, u64 target, u64 inside, u64 update, u64 element) {
  BulkStore& store = thread->bulk_stores.back();
  if (is_traced()) trace_fetch(thread, generic_shared(thread->owner, source), inside, inside);
  Reached reached = read_async(thread, 1, site, source, WARPGROUPS, store.read);
  const u8* undefined = &thread->owner->undefined[reached.offset];
  if (UNLIKELY(any_set(undefined, CHUNK))) note_shared_origin(thread, site, source, reached.offset);
  if (is_traced()) trace_put(thread, target, inside, reached.data);
  Row chunk = reach_chunk(thread, site + 1, target, inside);
  if (update) return update_chunk(thread, site + 1, chunk, reached.data, undefined, update, element);
  memcpy(value_of(thread), reached.data, CHUNK), memcpy(undefined_of(thread), undefined, CHUNK);
  store_chunk(thread, site + 1, chunk, store.stamp, false);
  machine.granules_in_flight += granules_of(chunk);
  Row* last = store.rows.empty() ? nullptr : &store.rows.back();
  if (last && last->region == chunk.region && last->address + last->bytes == target) last->bytes += chunk.bytes;
  else store.rows.push_back(chunk);
}

// Triton 3.6 waits only until a store has read its source. A GPU showed the result to the same block all the same.
NOT_INLINE bool sees_bulk_store(Thread* thread, u64 address, u64 stamp) {
  Block* block = thread->owner;
  if (!machine.launch->has_replicas || address >= SHARED_WINDOW) return false;
  const auto& stores = block->threads[thread_in(stamp)].bulk_stores;
  for (auto store = stores.rbegin(); store != stores.rend(); ++store) {
    if (store->stamp != stamp) continue;
    u64 wait = block->async_reads[store->read].waits[0];
    for (const Row& row : store->rows)
      if (address - row.address < row.bytes) return wait && is_ordered(thread, wait);
  }
  return false;
}

void land_bulk_stores(Thread* thread, u64 before_group) {
  auto& stores = thread->bulk_stores;
  auto store = stores.begin();
  for (; store != stores.end() && thread->owner->async_reads[store->read].group < before_group; ++store) {
    u64 landed = stamp_of(thread, site_in(store->stamp));
    for (const Row& row : store->rows) {
      Region* region = row.region;
      u64 first = (row.address - region->base) >> region->shift;
      for (u64 cell = first; region->writers && cell < first + granules_of(row); ++cell)
        if (region->writers[cell] == store->stamp) region->writers[cell] = landed, --machine.granules_in_flight;
    }
  }
  thread->read_bulk_stores -= std::min<u64>(thread->read_bulk_stores, store - stores.begin());
  stores.erase(stores.begin(), store);
}

// From global memory, or from this block's shared memory to another's.
EXPORT void gpuemu_bulk_load(Thread* thread, Site* site, u64 target, u64 source, u64 bytes, u64 mbarrier, u64 mask) {
  require_whole_chunks(thread, site, bytes);
  BulkLoad load(thread, site, target, mbarrier, mask);
  u64 generic = site[1].space == Space::SHARED ? generic_shared(thread->owner, source) : source;
  for (u64 at = 0; at < bytes; at += CHUNK) {
    if (is_traced()) trace_fetch(thread, generic + at, CHUNK, CHUNK);
    load_part(thread, site + 1, source + at, CHUNK, CHUNK);
    load.put(load.start + at);
  }
  load.finish();
}

EXPORT void gpuemu_bulk_store(Thread* thread, Site* site, u64 target, u64 source, u64 bytes, u64 update, u64 element) {
  require_whole_chunks(thread, site, bytes);
  begin_bulk_store(thread, site);
  for (u64 at = 0; at < bytes; at += CHUNK)
    bulk_store_chunk(thread, site, source + at, target + at, CHUNK, update, element);
}

// st.async, of the thread's words. The next site is the mbarrier's.
EXPORT void gpuemu_send(Thread* thread, Site* site, u64 target, u64 bytes, u64 mbarrier) {
  Block* holder = holder_of(thread, site, target);
  if (thread->owner->cluster && u32(mbarrier) >> machine.launch->rank_shift != holder->rank)
    report_illegal(thread, site, Illegal::FOREIGN_MBARRIER, u32(mbarrier) >> machine.launch->rank_shift);
  u64 stamp = stamp_of(thread, site) | IN_FLIGHT << TICK_SHIFT;
  store_shared(thread, site, holder, target, bytes, stamp);
  Landing landing{stamp, reach_shared(thread, site, holder, target, bytes).offset, bytes};
  complete_bytes(thread, site + 1, mbarrier, bytes, landing);
}

EXPORT void gpuemu_commit_bulk(Thread* thread) {
  ++thread->bulk_groups;
  thread->is_used = true;
}

// With `only_reads`, the sources may be reused, but the writes are still under way.
EXPORT void gpuemu_await_bulk(Thread* thread, Site* site, u64 groups_left, u64 only_reads) {
  if (thread->bulk_groups <= groups_left) return;
  u64 before_group = thread->bulk_groups - groups_left;
  for (u64& at = thread->read_bulk_stores; at < thread->bulk_stores.size(); ++at) {
    AsyncRead& read = thread->owner->async_reads[thread->bulk_stores[at].read];
    if (read.group >= before_group) break;
    read.waits[0] = stamp_of(thread, site);
  }
  if (!only_reads) land_bulk_stores(thread, before_group);
}
