// Bulk copies between global and shared memory, a chunk at a time. Each takes sites in a row: one for the shared
// side, one for the global side, and one for the mbarrier if it has one.
#pragma once
#include "machine.h"

constexpr u64 ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4};  // by Element

// To the blocks of a mask, or to one. The chunks come in the thread's words.
class BulkLoad {
 public:
  BulkLoad(Thread* thread, Site* site, u64 target, u64 mbarrier, u64 mask);
  void put(u64 address);
  void finish();

  u64 start;  // within a block

 private:
  Thread* thread;
  Site* site;
  u64 mbarrier, stamp, bytes = 0, lowest = ~u64{0}, highest = 0;
  Block* holders[MAX_CLUSTER];
  u32 count = 0;
  bool is_multicast;
};

void begin_bulk_store(Thread* thread, Site* site);
// The first `inside` bytes are the tensor's. `update` is 0 or an Update.
void bulk_store_chunk(Thread* thread, Site* site, u64 source, u64 target, u64 inside, u64 update, u64 element);
