// wgmma. The four warps of a warpgroup issue it together, and it is over as soon as one of them has awaited it.
#include "arrays.h"
#include "warpgroup_products.h"

// What one thread gives. With A in registers, those are in its words.
struct Issue {
  u8* sums;
  u64 a, b;
  bool adds;
  u32 metadata;
};

namespace {
using matrices::Operand;
using matrices::WarpgroupProduct;

// A matrix descriptor. It has only the low bits of an address, which image.py keeps different for each array.
class Descriptor {
 public:
  explicit Descriptor(u64 word)
      : start(field(word, 0)), leading(field(word, 16)), stride(field(word, 32)), phase(word >> 49 & 7),
        span(word >> 62 ? 256 >> (word >> 62) : CHUNK) {
    u64 nearest = ~u64{0};
    for (u64 slot = 1; slot < machine.array_count; ++slot) {
      u64 first = machine.arrays[slot].start, distance = (start - first) % DESCRIBED_BYTES;
      if (distance < nearest) nearest = distance, upper = first + distance - start;
    }
  }

  u64 along_k(u32 line, u32 chunk) const {
    return swizzled(line / 8 * stride + line % 8 * span + across(chunk));
  }

  // A chunk has element `k` of eight lines.
  u64 along_lines(u32 chunk, u32 k) const {
    if (span == CHUNK) return swizzled(chunk * stride + k / 8 * leading + k % 8 * CHUNK);
    return swizzled(across(chunk) + k / 8 * stride + k % 8 * span);
  }

 private:
  static u64 field(u64 word, int shift) { return (word >> shift) * CHUNK % DESCRIBED_BYTES; }
  u64 across(u32 chunk) const { return chunk * CHUNK / span * leading + (chunk * CHUNK & (span - 1)); }
  u64 swizzled(u64 offset) const {
    u64 address = (start + offset) % DESCRIBED_BYTES;
    return upper + (address ^ (((address >> 7) - phase) * CHUNK & (span - 1)));
  }

  u64 start, leading, stride, phase, span, upper = 0;
};

// Every warp reads all of B, and its own sixteen rows of A.
void fetch(Thread* first, const Site* site, u32 read, u64 word, u32 width, bool transposed, bool is_a, Operand& into) {
  Descriptor descriptor(word);
  auto chunk_at = [&](u64 address, u32 line, u32 lines) {
    Thread* thread = is_a ? first + line / 16 * WARP : first;
    Reached reached = read_async(thread, is_a ? 1 : WARPGROUP / WARP, site, address, first->index / WARPGROUP, read);
    const u8* undefined = &first->owner->undefined[reached.offset];
    if (UNLIKELY(any_set(undefined, CHUNK))) {
      note_shared_origin(first, site, address, reached.offset);
      for (u32 at = 0; at < CHUNK; ++at)
        if (undefined[at]) into.spoil(line + at * lines / CHUNK);
    }
    return reached.data;
  };
  if (transposed) {
    for (u32 line = 0; line < into.lines; line += 8)
      for (u32 k = 0; k < into.depth_bytes / 2; ++k)
        into.put<uint16_t>(chunk_at(descriptor.along_lines(line / 8, k), line, 8), 8, k * into.lines + line, 1);
    return;
  }
  for (u32 line = 0; line < into.lines; ++line)
    for (u32 chunk = 0; chunk < into.depth_bytes / CHUNK; ++chunk)
      into.put_along_k(chunk_at(descriptor.along_k(line, chunk), line, 1), CHUNK, width, line, chunk * CHUNK);
}

void take_from_registers(Thread* first, u32 width, Operand& into) {
  for (u32 index = 0; index < WARPGROUP; ++index) {
    Thread* thread = first + index;
    for (u32 word = 0; word < 4; ++word) {
      u32 row = index / WARP * 16 + index % WARP / 4 + word % 2 * 8;
      into.put_along_k(value_of(thread) + 4 * word, 4, width, row, word / 2 * CHUNK + index % 4 * 4);
      if (LIKELY(!any_set(undefined_of(thread) + 4 * word, 4))) continue;
      into.spoil(row);
      note_origin(first, thread->origin);
    }
  }
}

void multiply(Warpgroup& group, Thread* first, Site* site, const WarpgroupProduct& product) {
  static Operand a, b;  // too large for a thread's stack
  const Issue& issue = *group.issues[0];
  u8* sums[WARPGROUP];
  u32 metadata[WARPGROUP];
  for (u32 index = 0; index < WARPGROUP; ++index) {
    const Issue& other = *group.issues[index];
    if (other.a != issue.a || other.b != issue.b || other.adds != issue.adds)
      report_pair(Status::UNEVEN_PRODUCT, first + index, site, first, site);
    sums[index] = other.sums, metadata[index] = other.metadata;
  }
  u32 read = begin_async_read(first, site, first->product_groups);
  group.reads.push_back(read);
  a.begin(matrices::ROWS, matrices::DEPTH_BYTES), b.begin(product.n, matrices::DEPTH_BYTES << product.is_sparse);
  if (product.a_in_registers) take_from_registers(first, product.width, a);
  else fetch(first, site, read, issue.a, product.width, product.transposes_a, true, a);
  fetch(first, site, read, issue.b, product.width, product.transposes_b, false, b);
  decode(a, product.a, a.depth_bytes / product.width * a.lines, product.negates);
  decode(b, product.b, b.depth_bytes / product.width * b.lines, false);
  auto add_row = product.d == matrices::F16 ? matrices::add_row<uint16_t> : matrices::add_row<u32>;
  for (u32 row = 0; row < a.lines; ++row) {
    u32 holder = row / 16 * WARP + row % 8 * 4;
    add_row(product, a, b, row, sums + holder, metadata + holder, issue.adds);
  }
  for (u32 index = 0; (a.has_undefined || b.has_undefined) && index < WARPGROUP; ++index)
    note_origin(first + index, first->origin);
}

Warpgroup& warpgroup_of(Thread* thread) {
  auto& groups = thread->owner->warpgroups;
  if (groups.empty()) groups.resize(thread->owner->threads.size() / WARPGROUP + 1);
  return groups[thread->index / WARPGROUP];
}

// One thread may release a buffer for its warpgroup, on the strength of a wgmma that all four warps have issued.
bool orders_warps(const Block* block) { return !block->flags.empty(); }

// The first lane to get here speaks for its warp.
void await_products(Thread* thread, Site* site, u64 groups) {
  Warpgroup& group = warpgroup_of(thread);
  Warp* warp = thread->warp;
  u64 issued_tick = 0;
  thread->awaited_groups = groups;
  for (; warp->awaited_products < group.reads.size(); ++warp->awaited_products) {
    AsyncRead& read = thread->owner->async_reads[group.reads[warp->awaited_products]];
    if (read.group >= groups) break;
    read.waits[warp->number % (WARPGROUP / WARP)] = stamp_of(thread, site);
    issued_tick = read.issued_tick;
  }
  if (group.known && issued_tick) acquire_thread(thread, group.known, issued_tick);
}
}  // namespace

EXPORT void gpuemu_warpgroup_product(Thread* thread, Site* site, const WarpgroupProduct* product, u8* sums, u64 a,
                                     u64 b, u64 adds, u64 metadata) {
  Warpgroup& group = warpgroup_of(thread);
  Issue issue{sums, a, b, bool(adds), u32(metadata)};
  group.issues[thread->index % WARPGROUP] = &issue;
  thread->waiting_at = site;
  thread->is_used = true;
  thread->shown_tick = thread->tick;
  if (!group.arrived++) group.first = thread;
  if (group.first->waiting_at != site) report_pair(Status::STUCK, group.first, group.first->waiting_at, thread, site);
  if (group.arrived == WARPGROUP) {
    Thread* first = thread - thread->index % WARPGROUP;
    for (Warp* warp = first->warp; warp < first->warp + WARPGROUP / WARP; ++warp) {
      order_lanes(warp, ~0u);
      warp->ready = warp->live;
    }
    group.arrived = 0;
    multiply(group, first, site, *product);
    for (Warp* warp = first->warp; orders_warps(thread->owner) && warp < first->warp + WARPGROUP / WARP; ++warp)
      release_warp(warp, group.known);
    thread->owner->async_reads.back().issued_tick = now;
  }
  suspend(thread);
  thread->move_to(thread->warp->sync_tick);
}

EXPORT void gpuemu_commit_products(Thread* thread) {
  ++thread->product_groups;
  thread->is_used = true;
}

EXPORT void gpuemu_await_products(Thread* thread, Site* site, u64 groups_left) {
  if (thread->product_groups <= thread->awaited_groups + groups_left) return;
  await_products(thread, site, thread->product_groups - groups_left);
  meet_warp(thread, site);
}

// The thread reads the accumulator of a product in flight. PTX leaves that undefined, but ptxas puts in a wait,
// and Triton's compiler counts on it.
EXPORT void gpuemu_read_early(Thread* thread, Site* site, u64 product_site, u64 groups) {
  if (!machine.launch->has_replicas) report(Status::SUM_IN_FLIGHT, thread, site, product_site);
  await_products(thread, site, groups);
}
