// Clusters of blocks. As on the hardware, a shared address has its block's rank in its upper bits.
#include "races.h"

namespace {
void try_to_open(Cluster* cluster) {
  if (!cluster->arrived || cluster->arrived < cluster->live_warps) return;
  cluster->arrived = 0;
  cluster->opened_tick = now;
  ++cluster->openings;
  ++machine.changes;
}
}  // namespace

// Leaves the address within that block.
Block* holder_of(Thread* thread, const Site* site, u64& address) {
  const LaunchWords& launch = *machine.launch;
  address = u32(address);  // generic or not
  if (!thread->owner->cluster) return thread->owner;
  u64 rank = address >> launch.rank_shift;
  address -= rank << launch.rank_shift;
  Block* holder = rank < launch.cluster_size ? thread->owner->cluster->blocks[rank] : nullptr;
  if (holder) return holder;
  machine.launch->argument_0 = rank;
  report(Status::BLOCK_ABSENT, thread, site, SHARED_WINDOW + address);
}

void join_cluster(Block* block, const std::shared_ptr<Cluster>& cluster) {
  if (!block->rank) cluster->first_tick = block->first_tick;
  cluster->blocks[block->rank] = block;
  cluster->live_warps += block->warps.size();
  block->cluster = cluster;
  block->barrier_floor = block->unfenced_floor = cluster->first_tick << TICK_SHIFT;
}

void exit_in_cluster(Thread* thread) {
  Block* block = thread->owner;
  Warp* warp = thread->warp;
  Cluster* cluster = block->cluster.get();
  if (block->visitor && is_ordered(thread, block->visitor)) block->visitor = 0;
  if (warp->live != thread->bit) return;
  --cluster->live_warps;
  if (warp->cluster_arrivals > cluster->openings) --cluster->arrived;
  try_to_open(cluster);
}

// The others may still search what its threads knew.
void leave_cluster(Block* block) {
  if (u64 visitor = std::exchange(block->visitor, 0)) {
    machine.launch->thread = thread_in(visitor);
    machine.launch->block = block_at(visitor >> TICK_SHIFT);
    machine.launch->argument_0 = block->rank;
    report(Status::BLOCK_ABSENT, nullptr, site_in(visitor), SHARED_WINDOW + block->visited_address);
  }
  std::shared_ptr<Cluster> cluster = std::move(block->cluster);
  cluster->blocks[block->rank] = nullptr;
  cluster->has_escaped |= block->has_escaped;
  for (auto& each : block->knowledge) cluster->knowledge.push_back(std::move(each));
  block->knowledge.clear();
  if (cluster.use_count() > 1) return;
  block->knowledge = std::move(cluster->knowledge);
  block->has_escaped = cluster->has_escaped;
}

// Like a block's barrier, it counts warps.
EXPORT void gpuemu_cluster_arrive(Thread* thread, Site* site) {
  Warp* warp = thread->warp;
  Cluster* cluster = thread->owner->cluster.get();
  if (warp->cluster_arrivals > cluster->openings) report(Status::BAD_BARRIER, thread, site);
  meet_warp(thread, site);
  if (std::exchange(warp->cluster_arrival_tick, thread->tick) == thread->tick) return;  // another lane has done it
  release_warp(warp, cluster->known);
  warp->cluster_arrivals = cluster->openings + 1;
  ++cluster->arrived;
  try_to_open(cluster);
}

EXPORT void gpuemu_cluster_wait(Thread* thread, Site* site) {
  const Cluster* cluster = thread->owner->cluster.get();
  while (cluster->openings < thread->warp->cluster_arrivals) wait_for_news(thread, site);
  acquire_thread(thread, cluster->known, cluster->opened_tick);
}
