// Cooperative groups and libcu++, used rightly and wrongly. suite.cuh says how to read this.
#include <cooperative_groups.h>

#include <cuda/atomic>
#include <cuda/barrier>

#include "suite.cuh"

#pragma nv_diag_suppress static_var_with_dynamic_init
namespace cg = cooperative_groups;

namespace block_sync_instead_of_grid_sync {
template <bool fault>
__global__ void mirror(int* scratch, int* out) {
  cg::grid_group grid = cg::this_grid();
  int i = grid.thread_rank();
  scratch[i] = i + 1;  // finds race
  fault ? cg::this_thread_block().sync() : grid.sync();
  out[i] = scratch[grid.size() - 1 - i];  // finds race
}
template <bool fault>
bool run() {
  int *scratch = zeros(256), *out = unwritten(256);
  void* arguments[] = {&scratch, &out};
  cudaLaunchCooperativeKernel((void*)mirror<fault>, 4, 64, arguments);
  return holds(out, 256, [](int i) { return 256 - i; });
}
}
FAULT(block_sync_instead_of_grid_sync)

namespace relaxed_flag {
template <bool fault>
__global__ void pass(int* message, int* flag, int* out) {
  cuda::atomic_ref<int, cuda::thread_scope_device> ready(*flag);
  if (blockIdx.x == 0) {
    *message = 42;  // finds race
    ready.store(1, fault ? cuda::memory_order_relaxed : cuda::memory_order_release);
  } else {
    while (!ready.load(cuda::memory_order_acquire)) {}
    *out = *message;  // finds race
  }
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  pass<fault><<<2, 1>>>(zeros(1), zeros(1), out);
  return is(out, 42);
}
}
FAULT(relaxed_flag)

namespace tile_smaller_than_the_exchange {
template <int size>
__global__ void exchange(int* out) {
  __shared__ int slots[64];
  slots[threadIdx.x] = threadIdx.x;  // finds race of slots
  cg::tiled_partition<size>(cg::this_thread_block()).sync();
  out[threadIdx.x] = slots[threadIdx.x ^ 8];  // finds race of slots
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  exchange<fault ? 8 : 16><<<1, 64>>>(out);
  return holds(out, 64, [](int i) { return i ^ 8; });
}
}
FAULT(tile_smaller_than_the_exchange)

namespace store_after_arriving {
template <bool fault>
__global__ void mirror(int* out) {
  __shared__ int slots[64];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (threadIdx.x == 0) init(&barrier, blockDim.x);
  __syncthreads();
  if (!fault) slots[threadIdx.x] = threadIdx.x;
  auto token = barrier.arrive();
  if (fault) slots[threadIdx.x] = threadIdx.x;  // finds race of slots
  barrier.wait(cuda::std::move(token));
  out[threadIdx.x] = slots[63 - threadIdx.x];  // finds race of slots
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  mirror<fault><<<1, 64>>>(out);
  return holds(out, 64, [](int i) { return 63 - i; });
}
}
FAULT(store_after_arriving)

namespace grid_sync_in_a_loop {
__global__ void rotate(int* one, int* two, int rounds) {
  cg::grid_group grid = cg::this_grid();
  for (int round = 0, i = grid.thread_rank(); round < rounds; round++) {
    (round % 2 ? one : two)[i] = (round % 2 ? two : one)[(i + 50) % grid.size()];
    grid.sync();
  }
}
bool run() {
  int *one = counting(384), *two = unwritten(384), rounds = 4;
  void* arguments[] = {&one, &two, &rounds};
  cudaLaunchCooperativeKernel((void*)rotate, 6, 64, arguments);
  return holds(one, 384, [](int i) { return (i + 200) % 384; });
}
}
CORRECT(grid_sync_in_a_loop)

namespace one_atomic_for_a_coalesced_group {
__global__ void keep(int* length, int* marks) {
  if (threadIdx.x % 3) return;
  cg::coalesced_group active = cg::coalesced_threads();
  int start;
  if (active.thread_rank() == 0) start = atomicAdd(length, active.size());
  marks[active.shfl(start, 0) + active.thread_rank()] = 1;
}
bool run() {
  int *length = zeros(1), *marks = unwritten(64);
  keep<<<2, 96>>>(length, marks);
  return is(length, 64) && holds(marks, 64, [](int) { return 1; });
}
}
CORRECT(one_atomic_for_a_coalesced_group)

namespace tiles_that_loop_unevenly {
__global__ void rotate(int* out) {
  __shared__ int slots[64];
  auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  int value = tile.thread_rank(), *mine = slots + 8 * tile.meta_group_rank();
  for (int round = 0; round < tile.meta_group_rank(); round++) {
    mine[tile.thread_rank()] = value;
    tile.sync();
    value = mine[(tile.thread_rank() + 1) % 8];
    tile.sync();
  }
  out[threadIdx.x] = value;
}
bool run() {
  int* out = unwritten(64);
  rotate<<<1, 64>>>(out);
  return holds(out, 64, [](int i) { return (i + i / 8) % 8; });
}
}
CORRECT(tiles_that_loop_unevenly)

namespace ring_buffer_by_acquire_and_release {
__global__ void relay(int* ring, int* counters, int* out, int n) {
  cuda::atomic_ref<int, cuda::thread_scope_device> written(counters[0]), taken(counters[1]);
  for (int i = 0; i < n; i++) {
    if (blockIdx.x == 1) {
      while (i - taken.load(cuda::memory_order_acquire) == 4) {}
      ring[i % 4] = i * i;
      written.store(i + 1, cuda::memory_order_release);
    } else {
      while (written.load(cuda::memory_order_acquire) == i) {}
      out[i] = ring[i % 4];
      taken.store(i + 1, cuda::memory_order_release);
    }
  }
}
bool run() {
  int* out = unwritten(20);
  relay<<<2, 1>>>(unwritten(4), zeros(2), out, 20);
  return holds(out, 20, [](int i) { return i * i; });
}
}
CORRECT(ring_buffer_by_acquire_and_release)

// Block 2 never synchronises with block 0 itself.
namespace order_passed_along_a_chain {
__global__ void relay(int* message, int* flags, int* out) {
  using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
  if (blockIdx.x == 0 && threadIdx.x == 40) *message = 42;
  if (blockIdx.x && threadIdx.x == 0)
    while (!Flag(flags[blockIdx.x - 1]).load(cuda::memory_order_acquire)) {}
  __syncthreads();
  if (threadIdx.x == 1) Flag(flags[blockIdx.x]).store(1, cuda::memory_order_release);
  if (blockIdx.x == 2 && threadIdx.x == 50) *out = *message;
}
bool run() {
  int* out = unwritten(1);
  relay<<<3, 64>>>(unwritten(1), zeros(3), out);
  return is(out, 42);
}
}
CORRECT(order_passed_along_a_chain)

namespace grid_sync_without_a_cooperative_launch {
__global__ void meet(int* out) {
  cg::this_grid().sync();  // finds crash
  out[blockIdx.x] = 1;
}
template <bool fault>
bool run() {
  int* out = zeros(2);
  void* arguments[] = {&out};
  if (fault) meet<<<2, 32>>>(out);
  else cudaLaunchCooperativeKernel((void*)meet, 2, 32, arguments);
  return is(out, 1);
}
}
FAULT(grid_sync_without_a_cooperative_launch)

namespace barrier_that_expects_too_many {
__global__ void meet(int* out, int expected) {
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (threadIdx.x == 0) init(&barrier, expected);
  __syncthreads();
  barrier.arrive_and_wait();  // finds timeout
  out[threadIdx.x] = 1;
}
template <bool fault>
bool run() {
  int* out = zeros(32);
  meet<<<1, 32>>>(out, fault ? 64 : 32);
  return is(out, 1);
}
}
HANG(barrier_that_expects_too_many)
