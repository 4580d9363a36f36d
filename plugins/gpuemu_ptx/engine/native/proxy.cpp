// Reads of shared memory through the asynchronous proxy, by wgmma and bulk stores. Each is made at once, but
// races with every write until it is awaited, and sees a plain write only after a fence.proxy.async.
#include "arrays.h"
#include "races.h"

u32 begin_async_read(Thread* thread, const Site* site, u64 group) {
  Block* block = thread->owner;
  if (block->async_reads.empty()) block->async_readers.assign(block->undefined.size() / CHUNK + 1, {});
  block->async_reads.push_back({stamp_of(thread, site), group, 0, {}});
  return block->async_reads.size() - 1;
}

// One chunk. The thread stands for its warp, and the threads in its place stand for the `warps` - 1 after it.
Reached read_async(Thread* thread, u32 warps, const Site* site, u64 address, u32 agent, u32 read) {
  Block* block = thread->owner;
  Reached reached = reach_shared(thread, site, block, address, CHUNK);
  u64 shift = machine.shared_shift, settled = std::min(block->barrier_floor, block->unfenced_floor), checked = 0;
  for (u64 at = 0; at < CHUNK >> shift; ++at) {
    u64 writer = block->cells[(reached.offset >> shift) + at].writer;
    if (writer < settled || writer == checked) continue;
    Access access{thread, site, SHARED_WINDOW + address, 0, block->barrier_floor};
    for (u32 warp = 0; warp < warps; ++warp) {
      access.thread = thread + warp * WARP;
      if (!follows(access, writer)) report_race(access, writer);
    }
    if (writer >= block->unfenced_floor && !(site_in(writer)->traits & Trait::ASYNC)) {
      describe_race(access, writer);
      report(Status::NOT_FENCED, thread, site, access.address);
    }
    checked = writer;
  }
  AsyncReaders& readers = block->async_readers[reached.offset / CHUNK];
  readers.present |= 1u << agent;
  readers.latest[agent] = read;
  return reached;
}

NOT_INLINE void check_async_readers(Thread* thread, const Site* site, Block* holder, u64 address, u64 offset) {
  AsyncReaders& readers = holder->async_readers[offset / CHUNK];
  Access access{thread, site, SHARED_WINDOW + address, 0, holder->barrier_floor};
  FOR_EACH_BIT (agent, readers.present) {
    const AsyncRead& read = holder->async_reads[readers.latest[agent]];
    bool is_awaited = false, is_over = false;
    for (u64 wait : read.waits) {
      if (!wait) continue;
      is_awaited = true;
      if (wait < access.floor) readers.present &= ~(1u << agent);
      if ((is_over = follows(access, wait))) break;
    }
    if (is_over) continue;
    describe_race(access, read.stamp);
    report(is_awaited ? Status::RACE : Status::NOT_AWAITED, thread, site, access.address);
  }
}

// Compilers put it in the writer before a barrier, or in the reader after one, so any thread's will do.
EXPORT void gpuemu_fence_proxy(Thread* thread) {
  u64 floor = (now + 1) << TICK_SHIFT;
  thread->owner->unfenced_floor = floor;
  if (!machine.is_clustered) return;
  for (Block* block : thread->owner->cluster->blocks)
    if (block) block->unfenced_floor = floor;
}
