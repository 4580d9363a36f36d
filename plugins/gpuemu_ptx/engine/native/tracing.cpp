// The log of a traced launch, which tracing/entries.py reads. Only a kernel that was compiled for it writes one.
#include <algorithm>

#include "arrays.h"

namespace {
// One step of one thread. Other entries are named by their rows, and row 0 stands for none.
struct Entry {
  u64 value;
  u32 note, block, governor;
  uint16_t thread, marks;
  u32 inputs[4];  // an access has two, and then its generic address
};
static_assert(sizeof(Entry) == ENTRY_BYTES);

LogWords& open_log() { return *reinterpret_cast<LogWords*>(machine.launch->log); }
Entry& entry_at(u64 row) { return reinterpret_cast<Entry*>(open_log().entries)[row]; }

u32 place_in_grid(const Block* block) {
  return block->x + machine.launch->grid_x * (block->y + machine.launch->grid_y * block->z);
}

INLINE bool is_followed(const Thread* thread) { return thread->tracing.is_in_focus && open_log().may_follow; }

// With no room left, it writes row 0, which nobody reads.
INLINE u64 append(const Thread* thread, u64 note, u64 value, u64 marks, u32 a, u32 b, u32 c, u32 d) {
  LogWords& log = open_log();
  u64 row = log.count < log.room ? log.count++ : 0;
  if (!row) log.is_cut = true, log.may_follow = 0;
  else if (marks & Mark::FOLLOWED) --log.may_follow;
  entry_at(row) = {value, u32(note), place_in_grid(thread->owner), u32(thread->tracing.governor),
                   uint16_t(thread->index), uint16_t(marks), {a, b, c, d}};
  return row;
}

u64 append_access(const Thread* thread, u64 note, u64 address, u64 marks, u64 address_row, u64 value_row) {
  bool is_global = address - SHARED_WINDOW >= CODE_WINDOW + (u64{1} << WINDOW_SHIFT) - SHARED_WINDOW;
  if (is_followed(thread)) marks |= Mark::FOLLOWED;
  else if (!(marks & Mark::WRITES && is_global)) return 0;
  return append(thread, note, 0, marks, address_row, value_row, address, address >> 32);
}

void end(u64 row, const u8* data, u64 bytes) {
  memcpy(&entry_at(row).value, data, bytes);
  entry_at(row).marks |= Mark::ENDED;
}
}  // namespace

u64 generic_shared(const Block* holder, u64 address) {
  return SHARED_WINDOW + address + (holder->cluster ? holder->rank << machine.launch->rank_shift : 0);
}

// A row for each lane, with what it offers and, for a shuffle, its source. Nothing comes between the rows.
SELDOM void trace_meeting(Thread* lanes, u32 members) {
  if (!is_followed(lanes)) return;
  u64 first = open_log().count;
  for (u32 lane = 0; lane < WARP && is_followed(lanes); ++lane) {
    bool is_there = members >> lane & 1;
    u64 source = is_there ? lanes[lane].value_high : 0, offer = is_there ? lanes[lane].tracing.offer : 0;
    append(lanes, 0, source, Mark::FOLLOWED, offer, 0, 0, 0);
    if (is_there) lanes[lane].tracing.meeting = first;
  }
}

// Of the chunk that an asynchronous copy is about to read, the first `inside` bytes come from memory.
SELDOM void trace_fetch(Thread* thread, u64 address, u64 bytes, u64 inside) {
  TracingWords& own = thread->tracing;
  own.fetched = is_followed(thread) ? open_log().count : 0;
  for (u64 at = 0; at < bytes; at += own.copy_element)
    append_access(thread, own.copy_note, address + at, Mark::LOCATED | (at < inside ? Mark::ACTIVE : 0), own.offer, 0);
}

// That chunk is about to be written.
SELDOM void trace_put(Thread* thread, u64 address, u64 bytes, const u8* data) {
  const TracingWords& own = thread->tracing;
  for (u64 at = 0, marks = Mark::LOCATED | Mark::ACTIVE | Mark::WRITES; at < bytes; at += own.copy_element) {
    u64 load = is_followed(thread) ? own.fetched + at / own.copy_element : 0;
    end(load, data + at, own.copy_element);
    end(append_access(thread, own.copy_note + 1, address + at, marks, own.offer, load), data + at, own.copy_element);
  }
}

// At the start of each function.
EXPORT TracingWords* gpuemu_trace_begin(Thread* thread, u64 is_kernel) {
  if (is_kernel) {
    const LogWords& log = open_log();
    auto focus = reinterpret_cast<const u32*>(log.focus);
    thread->tracing = {};
    thread->tracing.is_in_focus =
        log.follows_all || std::binary_search(focus, focus + log.focus_count, place_in_grid(thread->owner));
  }
  return &thread->tracing;
}

EXPORT u64 gpuemu_trace(Thread* thread, u64 note, u64 value, u64 a, u64 b, u64 c, u64 d) {
  return is_followed(thread) ? append(thread, note, value, Mark::FOLLOWED | Mark::ENDED, a, b, c, d) : 0;
}

// For a register that has been left as it was since before a branch, or only copied on its `copying` way.
EXPORT u64 gpuemu_trace_kept(Thread* thread, u64 note, u64 value, u64 older, u64 branch, u64 copying) {
  bool is_kept = older < branch || (copying && entry_at(older).governor == copying);
  return is_kept ? gpuemu_trace(thread, note, value, older, branch, 0, 0) : older;
}

// Before it is made, since it may fault.
EXPORT u64 gpuemu_trace_access(Thread* thread, u64 note, u64 address, u64 marks, u64 address_row, u64 value_row) {
  return append_access(thread, note, address, marks, address_row, value_row);
}

EXPORT void gpuemu_trace_end(Thread*, u64 row, u64 value) {
  end(row, reinterpret_cast<const u8*>(&value), sizeof value);
}
