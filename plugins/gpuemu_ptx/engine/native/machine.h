// The state of one launch. Python runs one launch at a time, so there is one machine.
// The files of this folder are compiled as one unit, so a function may be inline in all of them.
#pragma once
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lanes.h"
#include "layout.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define LIKELY(condition) __builtin_expect(bool(condition), 1)
#define UNLIKELY(condition) __builtin_expect(bool(condition), 0)
#define INLINE inline __attribute__((always_inline))
#define NOT_INLINE __attribute__((noinline))
#define SELDOM __attribute__((noinline, cold))  // and so compiled for size, which is quicker
#define FOR_EACH_BIT(bit, mask) \
  for (u32 left_ = (mask), bit; left_ && (bit = __builtin_ctz(left_), true); left_ &= left_ - 1)

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using Site = SiteWords;

// A stamp says who made an access, and when. Each synchronisation takes a new tick of one clock that
// outlives the launch, so a stamp from an earlier launch is simply old, and shadows need no clearing.
constexpr int THREAD_BITS = 10;
constexpr int TICK_SHIFT = THREAD_BITS + SITE_BITS;
constexpr u64 IN_FLIGHT = ~u64{0} >> TICK_SHIFT;         // the tick of a copy that nobody has awaited
constexpr u64 FIRST_TICK = u64{1} << (32 - TICK_SHIFT);  // so that any 32-bit number is an old stamp
constexpr u32 WHOLE_BLOCK = ~0u, ONE_TICK = ~1u;  // in place of a fact's warp
constexpr u64 CHUNK = 16;                         // the bytes in which wgmma and bulk copies move
constexpr u32 WARPGROUP = 4 * WARP, WARPGROUPS = 8;

struct Knowledge;

// Learnt at `since`: all that these threads did before `until`, or all that `via` knew by `until`.
// With ONE_TICK, it is the copies that landed at `until`.
struct Fact {
  u64 since, until;
  Knowledge* via;
  u64 block;
  u32 warp, lanes;
};

// What a thread, warp, block, barrier or flag is ordered after. Facts are in the order of `since`.
struct Knowledge {
  std::vector<Fact> facts;
  u64 search = 0, searched_until = 0;
  u64 barrier_tick = 0;  // of the last fact about a whole block
};

struct Region : RegionWords {
  u64 marked_start = 0, marked_stop = 0;  // offsets between which `touched` has no gap
  u64* writers = nullptr;
  u64* readers = nullptr;
  u64* other_readers = nullptr;
};

// Lanes of one warp that read a granule at one site and tick. `stamp` is as lane 0's would be.
struct Readers {
  u64 stamp;
  u32 lanes, next;
};

// Linked lists of those. Entry 0 ends each.
struct ReaderLists {
  u64 longest;  // past this, a new reader takes the place of the latest
  std::vector<Readers> entries{1};
  u32 spare = 0;

  u32 add(Readers readers) {
    u32 at = spare ? spare : entries.size();
    if (spare) spare = entries[at].next, entries[at] = readers;
    else entries.push_back(readers);
    return at;
  }
  void drop(u32 at) {
    while (at) at = std::exchange(entries[at].next, std::exchange(spare, at));
  }
  void clear() { entries.resize(1), spare = 0; }
};

struct LocalArray {
  u8* data;
  u8* undefined;
  u64 start, bytes;
  std::unique_ptr<u8[]> owned;  // by alloca
};

struct Copy {
  u64 address, bytes, group;
};

// Of shared memory, by a wgmma or a bulk store. It is over for those who follow any one of its waits.
struct AsyncRead {
  u64 stamp, group, issued_tick;
  u64 waits[WARPGROUP / WARP];
};

// The latest read of a chunk by each warpgroup, and last by a bulk store, as indices.
struct AsyncReaders {
  u32 present, latest[WARPGROUPS + 1];
};

struct Row {
  Region* region;
  u64 address, bytes;
};

struct BulkStore {
  u32 read;
  u64 stamp;
  std::vector<Row> rows;
};

struct Warp;
struct Block;

struct alignas(64) Thread : ThreadWords {
  u64 stamp;
  Warp* warp;
  Block* owner;
  void* context;  // null until it first waits
  u8* stack;
  Site* waiting_at;
  Site* last_store;
  u32 bit, mask;
  u64 shown_tick;  // its writes until then have been followed by more than a shuffle or vote
  // Reset for each block, if `is_used`.
  bool is_used;
  u32 polls;
  u64 polled_address, changes_at_poll;
  u64 origin, fence_ticks[2], seen_changes, copy_groups, bulk_groups, read_bulk_stores;
  Knowledge* known;
  Fact last_found[4];  // a copy into a reused buffer asks about several in turn
  Lane* lane;
  std::vector<LocalArray> locals;
  std::vector<Copy> copies;
  std::vector<BulkStore> bulk_stores;
  TracingWords tracing;

  void move_to(u64 new_tick) {
    tick = new_tick;
    stamp = new_tick << TICK_SHIFT | index;
  }
};

struct Tally {
  u64 ones, total, undefined, origin;
};

struct Warp {
  Thread* lanes;
  u32 number, present;
  u32 live, ready, yielded, meeting, converging;
  u32 learnt;  // lanes that know something which the warp does not
  u32 left_after_storing;
  bool has_learnt;
  u64 sync_tick;
  u64 awaited_products;  // of its warpgroup's
  u64 cluster_arrivals, cluster_arrival_tick;
  Knowledge* known;
  Tally tally;
  std::unique_ptr<u64[][WARP]> seen;  // [lane][other]: before which tick they last met in part of the warp
};

struct Barrier {
  u32 lanes[WARP];  // by warp
  u32 arrived, waiting, expected;
  bool is_mixed;  // reached from more than one site
  Thread* first;
  Site* site;
  Tally tally;
  Knowledge* known;
};

struct Cell {
  u64 writer, reader;
};

// What a copy has written to shared memory, in the shadows.
struct Landing {
  u64 stamp, offset, bytes;
};

struct Flag {
  Knowledge* known;
  // The rest is an mbarrier's.
  u64 initialised;  // a stamp
  u64 completed;    // its last phase
  int64_t awaited_bytes;
  std::vector<Landing> arriving, arrived;  // in this phase, and in those that nobody has waited for yet
  Knowledge* landed;
};

struct Issue;

struct Warpgroup {
  const Issue* issues[WARPGROUP];
  u32 arrived;
  Thread* first;
  std::vector<u32> reads;
  Knowledge* known;
};

struct Cluster {
  Block* blocks[MAX_CLUSTER];  // null once one has exited
  u64 first_tick;
  u32 live_warps, arrived;  // at its barrier
  u64 openings, opened_tick;
  Knowledge* known;
  bool has_escaped;
  std::vector<std::unique_ptr<Knowledge>> knowledge;  // of the blocks that have exited
};

// A race with a load whose value is dropped, provided that both threads go on to the same barrier.
struct Excused {
  Thread* thread;
  const Site* site;
  u64 address, other;
};

struct Block : BlockWords {
  Excused excused;
  u64 first_tick, run_tick, barrier_tick;
  u64 barrier_floor;  // stamps below this are from before the last barrier
  u32 live_warps;
  bool starts_again;  // from its first warp, whose threads store what replicas load
  bool has_used_barriers, has_origins, has_escaped;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Barrier barriers[16];
  Knowledge* known;
  Knowledge* fenced[2];  // by its threads, for the block and for the device
  std::unordered_map<u64, Flag> flags;
  std::vector<std::unique_ptr<Knowledge>> knowledge;
  // Shared memory is sparse, by address. `readable` has, for each granule, a tick at which any thread may
  // load it unchecked. The shadows are dense.
  u8* shared = nullptr;
  u32* readable;
  std::vector<u8> undefined;
  std::vector<Cell> cells;
  std::vector<u64> origins, other_readers;
  ReaderLists lists{1 << THREAD_BITS};
  u64 unfenced_floor;  // stamps below this are from before the last fence.proxy.async
  std::vector<AsyncRead> async_reads;
  std::vector<AsyncReaders> async_readers;  // by chunk; empty until there is a read
  std::vector<Warpgroup> warpgroups;
  std::shared_ptr<Cluster> cluster;
  u64 visitor, visited_address;  // another block's last access, until a thread that follows it exits

  ~Block();
};

// `count` blocks in a row took their turns, `stride` ticks apart. A huge grid thus needs few of these.
struct Run {
  u64 tick, block, stride, count;
};

struct Machine {
  LaunchWords* launch;
  Site* sites;
  u64 floor;    // stamps below this are from earlier launches
  u64 changes;  // to memory that a thread may be waiting on
  Thread* running;
  const SharedArrayWords* arrays;
  u64 array_count, shared_shift;  // as in `launch`, but nearer
  bool lists_readers;
  bool is_clustered;       // other blocks reach a block's shared memory, so its own barriers settle nothing
  u64 anchor;              // the start of the tensor that is being copied, whose allocation it must stay in
  u64 granules_in_flight;  // of global memory: their stamps must not outlive the launch
  ReaderLists lists{8};  // for global memory, where every block may read one granule
  std::deque<Region> regions;
  std::map<u64, Region*> by_address;
  std::vector<Run> runs;  // which block ran from each tick on
  std::unordered_map<u64, Knowledge*> flags;
  std::vector<std::unique_ptr<Knowledge>> knowledge;
};

extern Machine machine;
extern u64 now;

// A tick whose low half is 0 would match `readable` where nothing was ever written.
INLINE u64 next_tick() { return LIKELY(u32(++now)) ? now : ++now; }
INLINE u64 number_of(const Site* site) { return site - machine.sites; }
INLINE u64 stamp_of(const Thread* thread, const Site* site) { return thread->stamp | number_of(site) << THREAD_BITS; }
INLINE Site* site_in(u64 stamp) { return machine.sites + (stamp >> THREAD_BITS & ((1 << SITE_BITS) - 1)); }
INLINE u32 thread_in(u64 stamp) { return stamp & ((1 << THREAD_BITS) - 1); }

INLINE void note_origin(Thread* thread, u64 origin) {
  thread->origin = origin;
  thread->is_used = true;
}
INLINE u64 origin_at(const Site* site, u64 address) { return (number_of(site) + 1) << ORIGIN_SHIFT | address; }

// pages.cpp
void* map_pages(u64 bytes);
void unmap_pages(void* pages, u64 bytes);
u64* take_shadow(u64 stamps);
u8* take_stack();
void give_stack(u8* stack);
void begin_pages(u64 stack_bytes);
void end_pages(bool forget_stamps);

// scheduler.cpp
void ask(u64 status, const Thread* thread, const Site* site, u64 address = 0);
[[noreturn]] void report(u64 status, const Thread* thread, const Site* site, u64 address = 0);
[[noreturn]] void report_pair(u64 status, const Thread* thread, const Site* site, const Thread* other,
                              const Site* other_site);
[[noreturn]] inline void report_illegal(const Thread* thread, const Site* site, u64 reason, u64 number) {
  machine.launch->argument_0 = reason;
  machine.launch->argument_1 = number;
  report(Status::ILLEGAL, thread, site);
}
INLINE void suspend(Thread* thread);
void polled(Thread* thread, Site* site);
void polled_at(Thread* thread, Site* site, u64 address);
void wait_for_news(Thread* thread, Site* site);

// ordering.cpp
u64 block_at(u64 tick);
bool is_ordered_in_block(const Thread* thread, u64 stamp);
bool is_ordered(Thread* thread, u64 stamp);
void order_lanes(Warp* warp, u32 mask);
void order_block(Block* block);
void release_warp(Warp* warp, Knowledge*& into);
void acquire_warp(Warp* warp, Knowledge* from);
void release_thread(Thread* thread, Knowledge*& into);
void acquire_thread(Thread* thread, Knowledge* from, u64 until);
void release_landing(Block* block, Knowledge*& into, u64 tick);
void publish(Thread* thread, const Site* site, Block* holder, u64 address);
void observe(Thread* thread, Block* holder, u64 address);

// meetings.cpp
void meet_warp(Thread* thread, Site* site);
void after_exit(Thread* thread);
void converge(Warp* warp);
[[noreturn]] void report_stuck(Block* block);

// memory.cpp
struct Reached {
  u8* data;
  u64 offset;  // in the block's shadows
  u64 left;    // bytes to the end of the array
};
Reached reach_shared(Thread* thread, const Site* site, Block* holder, u64 address, u64 bytes);
[[noreturn]] void report_misaligned(Thread* thread, const Site* site, u64 address, u64 alignment);
void load_part(Thread* thread, Site* site, u64 address, u64 bytes, u64 alignment);
void store_shared(Thread* thread, Site* site, Block* holder, u64 address, u64 bytes, u64 stamp);
Row reach_chunk(Thread* thread, Site* site, u64 address, u64 inside);
void peek_chunk(Thread* thread, Site* site, const Row& chunk);
void store_chunk(Thread* thread, Site* site, const Row& chunk, u64 stamp, bool is_update);
void note_shared_origin(Thread* thread, const Site* site, u64 address, u64 offset);

// copies.cpp
void land_copies(Thread* thread, u64 before_group);

// mbarriers.cpp
void complete_bytes(Thread* thread, Site* site, u64 address, u64 bytes, Landing landing);
void forget_flags(Block* block);
void describe_mbarriers(const Block* block);

// proxy.cpp
u32 begin_async_read(Thread* thread, const Site* site, u64 group);
Reached read_async(Thread* thread, u32 warps, const Site* site, u64 address, u32 agent, u32 read);
void check_async_readers(Thread* thread, const Site* site, Block* holder, u64 address, u64 offset);

// bulk.cpp
bool sees_bulk_store(Thread* thread, u64 address, u64 stamp);
void land_bulk_stores(Thread* thread, u64 before_group);

// tracing.cpp
u64 generic_shared(const Block* holder, u64 address);
void trace_meeting(Thread* lanes, u32 members);
void trace_fetch(Thread* thread, u64 address, u64 bytes, u64 inside);
void trace_put(Thread* thread, u64 address, u64 bytes, const u8* data);
INLINE bool is_traced() { return UNLIKELY(machine.launch->log); }

// clusters.cpp
Block* holder_of(Thread* thread, const Site* site, u64& address);
void join_cluster(Block* block, const std::shared_ptr<Cluster>& cluster);
void exit_in_cluster(Thread* thread);
void leave_cluster(Block* block);
