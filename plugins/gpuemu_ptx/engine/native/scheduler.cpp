// Which thread runs. Each runs until it must wait, a warp goes as far as it can before the next, and a
// block runs to its end unless it waits for another. A thread gets a stack of its own only once it waits.
#include <algorithm>

#include "fibres.h"
#include "machine.h"

Machine machine;
u64 now = FIRST_TICK;

namespace {
constexpr u64 FUEL = 1 << 18;            // loops, calls and threads between two looks at the time
constexpr u64 RUNTIME_STACK = 48 << 10;  // what this runtime, the C library and a signal may need
constexpr u32 PATIENT_POLLS = 1024;      // a loop that may be doing work gives way after this many
constexpr u32 VAIN_POLLS = 8;            // or after this many, of one global address that nothing changes
constexpr u32 ROUNDS_A_TURN = 64, BUSY_PASSES = 4;
constexpr u32 BUSY_PASSES_OF_CLUSTERS = 256;  // whose blocks take turns all the time
constexpr u64 IDLE_PASSES = 1000, IDLE_WAITS = 1 << 20;  // either makes a deadlock certain enough
constexpr u64 LAST_TICK = IN_FLIGHT / 2;
constexpr u8 POISON = 0xFF;  // a NaN in every float format

struct Schedule {
  std::vector<std::unique_ptr<Block>> resident, spare;
  u64 turn, rounds, changes_at_round;
  // Of this pass over the resident blocks.
  u64 changes_at_pass, busy_passes, idle_passes, idle_waits;
  bool has_finished_block, may_be_working, has_polled_in_vain;
  Thread* waiter;
  u64 status;
  void *host, *paused;
  u8* stack;  // for the fibre that starts next
} schedule;

u64 shared_mapping_bytes() {
  const LaunchWords& launch = *machine.launch;
  u64 addresses = launch.shared_limit + (u64{1} << SHARED_SLOT_SHIFT);  // kernels add small offsets unchecked
  return launch.shared_limit + (addresses >> launch.shared_shift) * sizeof(u32);
}

std::unique_ptr<Block> new_block() {
  const LaunchWords& launch = *machine.launch;
  auto block = std::make_unique<Block>();
  u64 count = launch.block_x * launch.block_y * launch.block_z;
  block->threads.resize(count);
  block->warps.resize((count + WARP - 1) / WARP);
  block->shared = static_cast<u8*>(map_pages(shared_mapping_bytes()));
  block->readable = reinterpret_cast<u32*>(block->shared + launch.shared_limit);
  block->undefined.resize(launch.shared_bytes);
  block->cells.resize(launch.shared_bytes >> launch.shared_shift);
  block->origins.resize(block->cells.size());
  block->other_readers.resize(machine.lists_readers ? block->cells.size() : 0);
  for (u64 index = 0; index < count; ++index) {
    Thread& thread = block->threads[index];
    Warp& warp = block->warps[index / WARP];
    thread.index = index;
    thread.x = index % launch.block_x;
    thread.y = index / launch.block_x % launch.block_y;
    thread.z = index / launch.block_x / launch.block_y;
    thread.block = u64(static_cast<BlockWords*>(block.get()));
    thread.launch = u64(machine.launch);
    thread.shared = u64(block->shared);
    thread.owner = block.get();
    thread.warp = &warp;
    thread.bit = 1u << index % WARP;
    warp.lanes = &block->threads[index / WARP * WARP];
    warp.number = index / WARP;
    warp.present |= thread.bit;
  }
  return block;
}

void take_turn(Block* block) {
  Run* last = machine.runs.empty() ? nullptr : &machine.runs.back();
  if (!last || last->block + last->count - 1 != block->number) {
    u64 tick = block->run_tick = next_tick();
    bool is_next = last && last->block + last->count == block->number;
    if (is_next && last->count == 1) last->stride = tick - last->tick;
    if (is_next && tick == last->tick + last->count * last->stride) ++last->count;
    else machine.runs.push_back({tick, block->number, 1, 1});
  }
  schedule.rounds = 0;
  schedule.changes_at_round = machine.changes;
}

// Where the blocks that start next are in the grid: those of a cluster start together.
u64 place_of(u64 started) {
  const LaunchWords& launch = *machine.launch;
  u64 cluster = started / launch.cluster_size, rank = started % launch.cluster_size;
  u64 across = launch.grid_x / launch.cluster_x, down = launch.grid_y / launch.cluster_y;
  u64 x = cluster % across * launch.cluster_x + rank % launch.cluster_x;
  u64 y = cluster / across % down * launch.cluster_y + rank / launch.cluster_x % launch.cluster_y;
  u64 z = cluster / across / down * launch.cluster_z + rank / launch.cluster_x / launch.cluster_y;
  return x + launch.grid_x * (y + launch.grid_y * z);
}

Block* admit_block() {
  LaunchWords& launch = *machine.launch;
  if (schedule.spare.empty()) schedule.spare.push_back(new_block());
  schedule.resident.push_back(std::move(schedule.spare.back()));
  schedule.spare.pop_back();
  Block* block = schedule.resident.back().get();
  u64 number = block->number = machine.is_clustered ? place_of(launch.started++) : launch.started++;
  if (launch.order) number = reinterpret_cast<const u64*>(launch.order)[number];
  block->x = number % launch.grid_x;
  block->y = number / launch.grid_x % launch.grid_y;
  block->z = number / launch.grid_x / launch.grid_y;
  take_turn(block);
  block->first_tick = block->barrier_tick = block->run_tick;
  block->barrier_floor = block->unfenced_floor = block->barrier_tick << TICK_SHIFT;
  block->live_warps = ~0u >> (WARP - block->warps.size());
  for (Warp& warp : block->warps) {
    warp.live = warp.ready = warp.present;
    warp.learnt = warp.left_after_storing = warp.has_learnt = warp.awaited_products = warp.cluster_arrivals = 0;
    warp.known = nullptr;
  }
  for (u64 slot = 1; slot < machine.array_count; ++slot)
    memset(block->shared + machine.arrays[slot].start, POISON, machine.arrays[slot].bytes);
  std::fill(block->undefined.begin(), block->undefined.end(), machine.launch->trusts_shared ? 0 : 0xFF);
  return block;
}

void admit() {
  if (!machine.launch->cluster_size) return void(admit_block());
  auto cluster = std::make_shared<Cluster>();
  for (u64 rank = 0; rank < machine.launch->cluster_size; ++rank) {
    Block* block = admit_block();
    block->rank = rank;
    join_cluster(block, cluster);
  }
}

void retire(Block* block) {
  if (block->cluster) leave_cluster(block);
  block->async_reads.clear();
  block->warpgroups.clear();
  if (block->has_escaped)
    for (auto& each : block->knowledge) machine.knowledge.push_back(std::move(each));
  block->knowledge.clear();
  block->lists.clear();
  if (!block->flags.empty()) forget_flags(block);
  if (block->has_used_barriers) std::fill_n(block->barriers, 16, Barrier{});
  if (block->has_origins) std::fill(block->origins.begin(), block->origins.end(), 0);
  block->known = block->fenced[false] = block->fenced[true] = nullptr;
  block->excused = {};
  block->has_escaped = block->has_used_barriers = block->has_origins = false;
  schedule.spare.push_back(std::move(schedule.resident[schedule.turn]));
  schedule.resident.erase(schedule.resident.begin() + schedule.turn);
  schedule.has_finished_block = true;
}

// Every resident block has had a turn. If they only wait, it may be for one that has not started.
void end_pass() {
  const LaunchWords& launch = *machine.launch;
  bool is_idle = !schedule.has_finished_block && machine.changes == schedule.changes_at_pass;
  u64 resident = schedule.resident.size();
  u64 together = std::max<u64>(launch.cluster_size, 1);
  u64 room = std::min(launch.capacity - resident, launch.blocks - launch.started) / together;
  u64 patience = machine.is_clustered ? BUSY_PASSES_OF_CLUSTERS : BUSY_PASSES;
  schedule.turn = 0;
  if (!resident && !room) report(Status::DONE, nullptr, nullptr);
  if (room && (!resident || is_idle || ++schedule.busy_passes >= patience)) {
    // Each resident block takes memory, so a guess that they wait for more is followed only so far.
    bool seem_to_wait = schedule.has_polled_in_vain && resident < 2 * launch.multiprocessors;
    bool doubles = resident && (launch.cooperative || !schedule.may_be_working || seem_to_wait);
    u64 count = doubles ? std::min(room, (resident + together - 1) / together) : 1;
    schedule.turn = resident;
    schedule.busy_passes = schedule.idle_passes = schedule.idle_waits = 0;
    while (count--) admit();
  } else if (!is_idle || schedule.may_be_working) {
    schedule.idle_passes = schedule.idle_waits = 0;
  } else if (++schedule.idle_passes > IDLE_PASSES ||
             (schedule.idle_passes > BUSY_PASSES && schedule.idle_waits > IDLE_WAITS)) {
    machine.launch->result = launch.blocks - launch.started;
    describe_mbarriers(schedule.waiter->owner);
    report(Status::DEADLOCK, schedule.waiter, schedule.waiter->waiting_at);
  }
  schedule.changes_at_pass = machine.changes;
  schedule.has_finished_block = schedule.may_be_working = schedule.has_polled_in_vain = false;
}

Thread* first_ready(Block* block, u32 from) {
  for (u32 warps : {block->live_warps & ~0u << from, block->live_warps}) {
    FOR_EACH_BIT (number, warps) {
      Warp& warp = block->warps[number];
      if (!warp.ready && warp.converging) converge(&warp);
      if (warp.ready) return warp.lanes + __builtin_ctz(warp.ready);
    }
  }
  return nullptr;
}

bool wake_yielded(Block* block) {
  u32 any = 0;
  for (Warp& warp : block->warps) {
    any |= warp.ready |= warp.yielded;
    warp.yielded = 0;
  }
  return any;
}

Block* next_block() {
  if (schedule.turn == schedule.resident.size()) end_pass();
  Block* block = schedule.resident[schedule.turn].get();
  take_turn(block);
  return block;
}

Thread* next_turn() { return first_ready(next_block(), 0); }

NOT_INLINE Thread* pick_in_another_warp(Thread* last) {
  Block* block = last->owner;
  if (Thread* next = first_ready(block, last->warp->number)) return next;
  if (!block->live_warps) {
    retire(block);
    return next_turn();
  }
  if (!wake_yielded(block)) report_stuck(block);
  if (machine.changes != schedule.changes_at_round && ++schedule.rounds < ROUNDS_A_TURN) {
    schedule.changes_at_round = machine.changes;
    return first_ready(block, 0);
  }
  ++schedule.turn;
  return next_turn();
}

INLINE Thread* pick(Thread* last) {
  Warp* warp = last->warp;
  if (UNLIKELY(last->owner->starts_again)) {
    last->owner->starts_again = false;
    warp = first_ready(last->owner, 0)->warp;
  }
  if (u32 ready = warp->ready; LIKELY(ready)) {
    warp->ready = ready & (ready - 1);
    return machine.running = warp->lanes + __builtin_ctz(ready);
  }
  Thread* next = pick_in_another_warp(last);
  next->warp->ready &= ~next->bit;
  return machine.running = next;
}

void refuel(Thread* thread, Site* site) {
  machine.launch->fuel = FUEL;
  ask(Status::TICK, thread, site);
}

void forget(Thread* thread) {
  thread->is_used = false;
  thread->polls = thread->polled_address = thread->origin = thread->copy_groups = thread->bulk_groups = 0;
  thread->product_groups = thread->awaited_groups = 0;
  thread->known = nullptr;
  std::fill(std::begin(thread->last_found), std::end(thread->last_found), Fact{});
  thread->locals.clear();
}

INLINE void finish(Thread* thread) {
  Warp* warp = thread->warp;
  Block* block = thread->owner;
  thread->context = nullptr;
  if (UNLIKELY(block->cluster)) exit_in_cluster(thread);
  if (UNLIKELY(thread->is_used)) {
    land_copies(thread, ~u64{0});
    land_bulk_stores(thread, ~u64{0});
    warp->learnt &= ~thread->bit;
    forget(thread);
  }
  if (thread->last_store) warp->left_after_storing |= thread->bit;
  if (!(warp->live &= ~thread->bit)) {
    block->live_warps &= ~(1u << warp->number);
    schedule.may_be_working = true;
    if (int64_t(machine.launch->fuel -= WARP) < 0) refuel(thread, nullptr);
  }
  if (warp->meeting || block->has_used_barriers) after_exit(thread);
}

void run_threads() {
  u8* stack = schedule.stack;
  auto entry = reinterpret_cast<u64 (*)(ThreadWords*)>(machine.launch->entry);
  Thread* thread = machine.running;
  do {
    thread->stack = stack;
    thread->stack_limit = u64(stack) + RUNTIME_STACK;
    thread->last_store = nullptr;
    thread->move_to(thread->owner->first_tick);
    entry(thread);
    finish(thread);
    thread = pick(thread);
  } while (!thread->context);
  give_stack(stack);
  void* unused;
  switch_context(&unused, thread->context);
}

// Where no thread can wait, one record serves them all in turn, and stays in the processor's cache.
void run_threads_that_never_wait() {
  LaunchWords& launch = *machine.launch;
  auto entry = reinterpret_cast<u64 (*)(ThreadWords*)>(launch.entry);
  for (;;) {
    Block* block = next_block();
    Thread* thread = machine.running = block->threads.data();
    thread->stack_limit = u64(schedule.stack) + RUNTIME_STACK;
    u64 index = 0, tick = block->first_tick, width = launch.block_x;
    for (thread->z = 0; thread->z < launch.block_z; ++thread->z) {
      for (thread->y = 0; thread->y < launch.block_y; ++thread->y) {
        for (u64 x = 0; x < width; ++x, ++index) {
          thread->x = x;
          thread->index = index;
          thread->warp = &block->warps[index / WARP];
          thread->move_to(tick);
          entry(thread);
          if (UNLIKELY(thread->is_used)) forget(thread);
        }
      }
    }
    thread->index = 0;
    if (int64_t(launch.fuel -= index) < 0) refuel(thread, nullptr);
    retire(block);
  }
}

INLINE void* context_of(Thread* thread) {
  if (LIKELY(thread->context)) return thread->context;
  return new_context(schedule.stack = take_stack(), machine.launch->stack_bytes, run_threads);
}

void yield(Thread* thread, Site* site) {
  thread->waiting_at = site;
  thread->warp->yielded |= thread->bit;
  suspend(thread);
}

// Whether nothing that this thread could be waiting for has happened since it last asked.
bool has_no_news(Thread* thread) {
  bool same = thread->seen_changes == machine.changes;
  thread->seen_changes = machine.changes;
  return same;
}

void begin() {
  void* unused;
  if (machine.launch->never_waits)
    switch_context(
        &unused, new_context(schedule.stack = take_stack(), machine.launch->stack_bytes, run_threads_that_never_wait));
  Thread* first = machine.running = next_turn();
  first->warp->ready &= ~first->bit;
  switch_context(&unused, context_of(first));
}
}  // namespace

Block::~Block() {
  if (shared) unmap_pages(shared, shared_mapping_bytes());
}

void ask(u64 status, const Thread* thread, const Site* site, u64 address) {
  LaunchWords& launch = *machine.launch;
  launch.site = site ? number_of(site) : ~u64{0};
  launch.address = address;
  if (thread) {
    launch.thread = thread->index;
    launch.block = thread->owner->number;
    launch.origin = thread->origin;
  }
  schedule.status = status;
  switch_context(&schedule.paused, schedule.host);
}

void report(u64 status, const Thread* thread, const Site* site, u64 address) {
  for (;;) ask(status, thread, site, address);
}

void report_pair(u64 status, const Thread* thread, const Site* site, const Thread* other, const Site* other_site) {
  machine.launch->other_site = number_of(other_site);
  machine.launch->other_thread = other->index;
  machine.launch->other_block = other->owner->number;
  report(status, thread, site);
}

INLINE void suspend(Thread* thread) {
  thread->context = thread;  // it has started, whoever is picked
  Thread* next = pick(thread);
  if (next->bit << 1 & next->warp->ready) {  // the one after it
    for (int line = 0; line < 3; ++line) __builtin_prefetch(static_cast<u8*>(next[1].context) + 64 * line);
  }
  if (next != thread) switch_context(&thread->context, context_of(next));
}

void polled(Thread* thread, Site* site) {
  thread->is_used = true;
  if (++thread->polls < PATIENT_POLLS) return;
  thread->polls = 0;
  schedule.may_be_working = true;
  yield(thread, site);
}

// A block whose first thread polls for the rest, with a barrier in each turn, is not known to be only waiting.
void polled_at(Thread* thread, Site* site, u64 address) {
  if (address == thread->polled_address && machine.changes == thread->changes_at_poll && address < SHARED_WINDOW) {
    thread->polls += PATIENT_POLLS / VAIN_POLLS;
    schedule.has_polled_in_vain |= thread->polls + 1 >= PATIENT_POLLS;
  }
  thread->polled_address = address, thread->changes_at_poll = machine.changes;
  polled(thread, site);
}

void wait_for_news(Thread* thread, Site* site) {
  if (!has_no_news(thread)) return;
  thread->polls = 0;
  schedule.waiter = thread;
  ++schedule.idle_waits;
  yield(thread, site);
}

// The back edge of a loop that only another thread can end.
EXPORT void gpuemu_wait(Thread* thread, Site* site) { wait_for_news(thread, site); }

EXPORT void gpuemu_refuel(Thread* thread, Site* site) {
  refuel(thread, site);
  if (machine.launch->never_waits) return;
  // It may be spinning on plain loads, which is a race that shows only once the other side has run.
  thread->is_used = true;
  thread->polls += PATIENT_POLLS / 8;
  polled(thread, site);
}

EXPORT void gpuemu_exit(Thread* thread) {
  u8* stack = thread->stack;
  finish(thread);
  void* next = context_of(pick(thread));
  give_stack(stack);
  void* unused;
  switch_context(&unused, next);
}

EXPORT void gpuemu_report(Thread* thread, Site* site, u64 status, u64 address) {
  report(status, thread, site, address);
}

EXPORT void gpuemu_call_host(Thread* thread, Site* site) { ask(Status::HOST_CALL, thread, site); }

// The rest is for Python.

EXPORT void gpuemu_start(LaunchWords* launch) {
  alignas(64) static u8 first_stack[RUNTIME_STACK];
  machine.launch = launch;
  machine.sites = reinterpret_cast<Site*>(launch->sites);
  machine.floor = next_tick() << TICK_SHIFT;
  machine.arrays = reinterpret_cast<const SharedArrayWords*>(launch->arrays);
  machine.is_clustered = launch->cluster_size > 1;
  machine.lists_readers = launch->lists_readers || machine.is_clustered;
  machine.array_count = launch->array_count;
  machine.shared_shift = launch->shared_shift;
  launch->fuel = FUEL;
  begin_pages(launch->stack_bytes);
  schedule.paused = new_context(first_stack, sizeof first_stack, begin);
}

EXPORT u64 gpuemu_resume() {
  switch_context(&schedule.host, schedule.paused);
  return schedule.status;
}

// A region's stamps of writers, and the range of those that are older than every block still under way.
EXPORT void gpuemu_finished_stores(const Region* region, u64* found) {
  found[0] = u64(region->writers), found[1] = machine.floor, found[2] = ~u64{0};
  for (auto& block : schedule.resident) found[2] = std::min(found[2], block->first_tick << TICK_SHIFT);
}

EXPORT void gpuemu_finish() {
  bool forgets_stamps = now > LAST_TICK || machine.granules_in_flight;
  schedule = {};
  machine = {};
  end_pages(forgets_stamps);
  if (now > LAST_TICK) now = FIRST_TICK;
}
