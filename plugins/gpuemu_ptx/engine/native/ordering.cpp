// Happens-before. Barriers are a comparison of ticks. What fences and atomics order is a graph, searched
// only when two accesses conflict: vector clocks would cost the square of the number of blocks.
#include <algorithm>

#include "machine.h"

namespace {
struct Scan {
  const Knowledge* knowledge;
  u64 position, until;
};

u64 searches;
std::vector<Scan> scans;

Knowledge* made(Block* block, Knowledge*& knowledge) {
  if (!knowledge) knowledge = block->knowledge.emplace_back(std::make_unique<Knowledge>()).get();
  return knowledge;
}

void learn_threads(Knowledge* into, const Block* block, u32 warp, u32 lanes, u64 until) {
  into->facts.push_back({next_tick(), until, nullptr, block->number, warp, lanes});
}

void learn_from(Knowledge* into, Knowledge* from, u64 until) {
  if (!from || from->facts.empty() || from->facts.front().since > until) return;
  if (!into->facts.empty()) {
    const Fact& last = into->facts.back();
    if (last.via == from && last.until >= std::min(until, from->facts.back().since)) return;
  }
  into->facts.push_back({next_tick(), until, from, 0, 0, 0});
}

bool covers(const Fact& fact, u64 block, u32 thread, u64 tick) {
  if (fact.warp == ONE_TICK) return tick == fact.until;
  return fact.block == block && tick < fact.until &&
         (fact.warp == WHOLE_BLOCK || (fact.warp == thread / WARP && fact.lanes >> thread % WARP & 1));
}

// Nothing that was learnt by `tick` can tell of an access at `tick`.
void begin_scan(Knowledge* knowledge, u64 tick, u64 until) {
  if (!knowledge || until <= tick) return;
  u64 from = knowledge->search == searches ? knowledge->searched_until : tick;
  if (until <= from) return;
  knowledge->search = searches;
  knowledge->searched_until = until;
  auto& facts = knowledge->facts;
  auto first = std::partition_point(facts.begin(), facts.end(), [&](const Fact& fact) { return fact.since <= from; });
  scans.push_back({knowledge, u64(first - facts.begin()), until});
}

// Depth first and oldest first, since an access is usually released soon after it is made.
bool search(Thread* thread, u64 block, u32 other, u64 tick) {
  auto& found = thread->last_found;
  for (const Fact& fact : found)
    if (covers(fact, block, other, tick)) return true;
  ++searches;
  scans.clear();
  for (Knowledge* root : {thread->known, thread->warp->known, thread->owner->known}) begin_scan(root, tick, now);
  while (!scans.empty()) {
    Scan& scan = scans.back();
    auto& facts = scan.knowledge->facts;
    if (scan.position == facts.size() || facts[scan.position].since > scan.until) {
      scans.pop_back();
      continue;
    }
    const Fact& fact = facts[scan.position++];
    if (fact.via) {
      begin_scan(fact.via, tick, fact.until);
    } else if (covers(fact, block, other, tick)) {
      std::copy_backward(found, std::end(found) - 1, std::end(found));
      found[0] = fact;
      return thread->is_used = true;
    }
  }
  return false;
}

void release_common(Warp* warp, Knowledge* into) {
  Block* block = warp->lanes->owner;
  if (into->barrier_tick != block->barrier_tick) {
    into->barrier_tick = block->barrier_tick;
    learn_threads(into, block, WHOLE_BLOCK, 0, block->barrier_tick);
    learn_from(into, block->known, now);
  }
  if (warp->sync_tick > block->barrier_tick) {
    learn_threads(into, block, warp->number, ~0u, warp->sync_tick);
    learn_from(into, warp->known, now);
  }
}

void pool_lanes(Warp* warp) {
  Block* block = warp->lanes->owner;
  FOR_EACH_BIT (lane, warp->learnt) learn_from(made(block, warp->known), warp->lanes[lane].known, now);
  warp->learnt = 0;
  warp->has_learnt = true;
}

void order_part_of_warp(Warp* warp, u32 lanes) {
  if (u32 knowing = warp->learnt & lanes) {
    Knowledge* pooled = nullptr;
    made(warp->lanes->owner, pooled);
    FOR_EACH_BIT (lane, knowing) learn_from(pooled, warp->lanes[lane].known, now);
    FOR_EACH_BIT (lane, lanes) acquire_thread(warp->lanes + lane, pooled, now);
  }
  if (!warp->seen) warp->seen.reset(new u64[WARP][WARP]());
  u64 merged[WARP] = {}, tick = next_tick();
  FOR_EACH_BIT (lane, lanes)
    for (u32 other = 0; other < WARP; ++other) merged[other] = std::max(merged[other], warp->seen[lane][other]);
  FOR_EACH_BIT (lane, lanes) merged[lane] = tick;
  FOR_EACH_BIT (lane, lanes) memcpy(warp->seen[lane], merged, sizeof merged);
}

// All that the thread is ordered after, and what it did itself before `until`.
void tell(Thread* thread, Knowledge* into, u64 until) {
  Block* block = thread->owner;
  Warp* warp = thread->warp;
  if (!into->facts.empty() && into->facts.back().until == until && !into->facts.back().via &&
      into->facts.back().lanes == thread->bit)
    return;
  release_common(warp, into);
  if (warp->seen) {
    const u64* seen = warp->seen[thread->index % WARP];
    FOR_EACH_BIT (lane, warp->present & ~thread->bit)
      if (seen[lane] > std::max(warp->sync_tick, block->barrier_tick))
        learn_threads(into, block, warp->number, 1u << lane, seen[lane]);
  }
  learn_from(into, thread->known, now);
  learn_threads(into, block, warp->number, thread->bit, until);
}

void fence(Thread* thread, const Site* site) {
  bool is_for_device = !(site->traits & Trait::BLOCK_SCOPE);
  release_thread(thread, thread->owner->fenced[is_for_device]);
  thread->fence_ticks[is_for_device] = thread->tick;
  thread->is_used = true;
}

// The thread's own fence, unless it has met other threads since, whose fences then count too.
void hand_on(Thread* thread, bool is_for_device, Knowledge*& flag) {
  Block* block = thread->owner;
  if (thread->fence_ticks[is_for_device] == thread->tick) tell(thread, made(block, flag), thread->tick);
  else learn_from(made(block, flag), block->fenced[is_for_device], thread->tick);
}
}  // namespace

u64 block_at(u64 tick) {
  auto& runs = machine.runs;
  const Run& run =
      std::partition_point(runs.begin(), runs.end(), [&](const Run& each) { return each.tick <= tick; })[-1];
  return run.block + std::min(run.count - 1, (tick - run.tick) / run.stride);
}

// By barriers and the meetings of its warp alone.
bool is_ordered_in_block(const Thread* thread, u64 stamp) {
  const Block* block = thread->owner;
  const Warp* warp = thread->warp;
  u64 tick = stamp >> TICK_SHIFT;
  u32 other = thread_in(stamp);
  if (tick < block->run_tick && (tick < block->first_tick || block_at(tick) != block->number)) return false;
  if (other == thread->index || tick < block->barrier_tick) return true;
  if (other / WARP != warp->number) return false;
  return tick < warp->sync_tick || (warp->seen && tick < warp->seen[thread->index % WARP][other % WARP]);
}

bool is_ordered(Thread* thread, u64 stamp) {
  u64 tick = stamp >> TICK_SHIFT;
  if (tick == IN_FLIGHT) return false;
  if (is_ordered_in_block(thread, stamp)) return true;
  return (thread->known || thread->warp->known || thread->owner->known) &&
         search(thread, block_at(tick), thread_in(stamp), tick);
}

// Afterwards, `now` is the tick at which these lanes go on. Those that have exited count only if `mask` waited for one.
void order_lanes(Warp* warp, u32 mask) {
  u32 exited = warp->present & ~warp->live;
  if (warp->live & ~mask || (exited && !(exited & mask))) return order_part_of_warp(warp, mask & warp->live);
  if (warp->learnt) pool_lanes(warp);
  warp->sync_tick = next_tick();
}

void order_block(Block* block) {
  for (Warp& warp : block->warps) {
    if (warp.has_learnt) learn_from(made(block, block->known), warp.known, now);
    warp.has_learnt = false;
  }
  block->barrier_tick = next_tick();
  if (machine.is_clustered) return;
  block->lists.clear();
  block->barrier_floor = block->barrier_tick << TICK_SHIFT;
}

void release_warp(Warp* warp, Knowledge*& into) {
  FOR_EACH_BIT (lane, warp->present) warp->lanes[lane].shown_tick = warp->lanes[lane].tick;
  release_common(warp, made(warp->lanes->owner, into));
}

void acquire_warp(Warp* warp, Knowledge* from) {
  learn_from(made(warp->lanes->owner, warp->known), from, now);
  warp->has_learnt = true;
  warp->sync_tick = next_tick();
}

void release_thread(Thread* thread, Knowledge*& into) {
  thread->shown_tick = thread->tick;
  thread->move_to(next_tick());
  tell(thread, made(thread->owner, into), thread->tick);
}

void acquire_thread(Thread* thread, Knowledge* from, u64 until) {
  learn_from(made(thread->owner, thread->known), from, until);
  thread->warp->learnt |= thread->bit;
  thread->is_used = true;
}

void release_landing(Block* block, Knowledge*& into, u64 tick) {
  learn_threads(made(block, into), block, ONE_TICK, 0, tick);
}

// A strong write hands on what was fenced before it, by this thread or by one that a barrier put before it.
// `holder` has the address, if that is in shared memory, and is otherwise the thread's block.
void publish(Thread* thread, const Site* site, Block* holder, u64 address) {
  Block* block = thread->owner;
  if (site->traits & Trait::RELEASES) fence(thread, site);
  bool stays_in_block = site->traits & Trait::BLOCK_SCOPE || address >= SHARED_WINDOW;
  if (block->fenced[false] && holder == block) hand_on(thread, false, block->flags[address].known);
  if (block->fenced[true]) hand_on(thread, true, stays_in_block ? holder->flags[address].known : machine.flags[address]);
  block->has_escaped |= block->fenced[true] && !stays_in_block;
}

// The reader needs no fence: NVIDIA's own last-block reduction has none.
void observe(Thread* thread, Block* holder, u64 address) {
  auto& nearby = holder->flags;
  if (auto flag = nearby.find(address); flag != nearby.end()) acquire_thread(thread, flag->second.known, now);
  if (auto flag = machine.flags.find(address); flag != machine.flags.end()) acquire_thread(thread, flag->second, now);
}

EXPORT void gpuemu_fence(Thread* thread, Site* site) { fence(thread, site); }
