// mbarrier. A bulk copy signals one at once, but is in flight until a thread has seen that phase end.
#include "races.h"

namespace {
// An mbarrier's own eight bytes.
struct Phase {
  u64 pending : 21, expected : 21, number : 22;
};

constexpr u64 MOST_COUNTED = (1 << 20) - 1;  // of arrivals, and of bytes

struct Mbarrier {
  Block* holder;
  Phase& phase;
  Flag& flag;
};

Mbarrier mbarrier_at(Thread* thread, Site* site, u64 address, bool initialises = false) {
  Block* holder = holder_of(thread, site, address);
  Reached reached = reach_shared(thread, site, holder, address, sizeof(Phase));
  u8* undefined = &holder->undefined[reached.offset];
  address += SHARED_WINDOW;
  Flag& flag = holder->flags[address];
  if (initialises) {
    memset(undefined, 0, sizeof(Phase));
    flag.initialised = stamp_of(thread, site);
  } else if (*undefined) {
    note_origin(thread, origin_at(site, address));
    report(Status::UNDEFINED_BRANCH, thread, site);
  } else if (Access access{thread, site, address, 0, holder->barrier_floor}; !follows(access, flag.initialised)) {
    report_race(access, flag.initialised);
  }
  return {holder, *reinterpret_cast<Phase*>(reached.data), flag};
}

void try_to_complete(const Mbarrier& mbarrier) {
  auto& [holder, phase, flag] = mbarrier;
  ++machine.changes;
  if (phase.pending || flag.awaited_bytes) return;
  phase = {phase.expected, phase.expected, phase.number + 1u};
  flag.completed = now;
  flag.arrived.insert(flag.arrived.end(), flag.arriving.begin(), flag.arriving.end());
  flag.arriving.clear();
}

// The copies become the writes of the first thread to wait for them, at a tick that has nothing else.
void land(Thread* thread, Flag& flag) {
  Block* block = thread->owner;
  u64 shift = machine.shared_shift;
  thread->move_to(next_tick());
  for (const Landing& each : flag.arrived) {
    u64 landed = stamp_of(thread, site_in(each.stamp));
    u64 end = std::min<u64>((each.offset + each.bytes) >> shift, block->cells.size());
    for (u64 cell = each.offset >> shift; cell < end; ++cell)
      if (block->cells[cell].writer == each.stamp) block->cells[cell].writer = landed;
  }
  flag.arrived.clear();
  release_landing(block, flag.landed, thread->tick);
  thread->move_to(next_tick());
}
}  // namespace

void complete_bytes(Thread* thread, Site* site, u64 address, u64 bytes, Landing landing) {
  Mbarrier mbarrier = mbarrier_at(thread, site, address);
  release_thread(thread, mbarrier.flag.known);
  if (landing.bytes) mbarrier.flag.arriving.push_back(landing);
  mbarrier.flag.awaited_bytes -= bytes;
  try_to_complete(mbarrier);
}

// A block may exit without waiting for its last copies. The next one must not find them in flight.
void forget_flags(Block* block) {
  bool has_copies = false;
  for (auto& [address, flag] : block->flags) has_copies |= !flag.arriving.empty() || !flag.arrived.empty();
  if (has_copies) std::fill(block->cells.begin(), block->cells.end(), Cell{});
  block->flags.clear();
}

// For a deadlock: the bytes by which an mbarrier of the block is out, if one is.
void describe_mbarriers(const Block* block) {
  machine.launch->argument_0 = 0;
  for (auto& [address, flag] : block->flags)
    if (flag.awaited_bytes) machine.launch->argument_0 = flag.awaited_bytes, machine.launch->argument_1 = address;
}

EXPORT void gpuemu_mbarrier_init(Thread* thread, Site* site, u64 address, u64 count) {
  if (count > MOST_COUNTED) report(Status::BAD_BARRIER, thread, site);
  Mbarrier mbarrier = mbarrier_at(thread, site, address, true);
  mbarrier.phase = {count, count, 0};
  mbarrier.flag.awaited_bytes = 0;
  ++machine.changes;
}

EXPORT void gpuemu_mbarrier_expect(Thread* thread, Site* site, u64 address, u64 bytes) {
  Mbarrier mbarrier = mbarrier_at(thread, site, address);
  mbarrier.flag.awaited_bytes += bytes;
  try_to_complete(mbarrier);
}

EXPORT void gpuemu_mbarrier_complete(Thread* thread, Site* site, u64 address, u64 bytes) {
  complete_bytes(thread, site, address, bytes, {});
}

// Returns the phase that it arrived in, with the count that was pending in the upper half.
// `dropped` leave for good. With `after_copies`, this thread's copies count as done.
EXPORT u64 gpuemu_mbarrier_arrive(Thread* thread, Site* site, u64 address, u64 count, u64 dropped, u64 after_copies) {
  Mbarrier mbarrier = mbarrier_at(thread, site, address);
  Phase& phase = mbarrier.phase;
  u64 state = u64(phase.pending) << 32 | phase.number;
  if (count > phase.pending) report(Status::BAD_BARRIER, thread, site);
  if (after_copies) land_copies(thread, ~u64{0});
  release_thread(thread, mbarrier.flag.known);
  phase.expected -= dropped;
  phase.pending -= count;
  if (count) try_to_complete(mbarrier);
  return state;
}

// Whether the phase with this number's parity is over.
EXPORT u64 gpuemu_mbarrier_test(Thread* thread, Site* site, u64 address, u64 number) {
  auto [holder, phase, flag] = mbarrier_at(thread, site, address);
  if (!((phase.number ^ number) & 1)) {
    polled(thread, site);
    return false;
  }
  if (!flag.arrived.empty()) land(thread, flag);
  acquire_thread(thread, flag.known, flag.completed);
  acquire_thread(thread, flag.landed, now);
  return true;
}
