// Races between blocks, and with asynchronous copies. suite.cuh says how to read this.
#include <cuda_pipeline_primitives.h>

#include "suite.cuh"

namespace blocks_add_without_an_atomic {
template <bool fault>
__global__ void total(const int* in, int* out) {
  int sum = __reduce_add_sync(~0u, in[blockIdx.x * 32 + threadIdx.x]);
  if (threadIdx.x) return;
  if (fault) *out += sum;  // finds race
  else atomicAdd(out, sum);
}
template <bool fault>
bool run() {
  int* out = zeros(1);
  total<fault><<<4, 32>>>(counting(128), out);
  return is(out, sum_below(128));
}
}
FAULT(blocks_add_without_an_atomic)

namespace first_block_clears_the_total {
template <bool fault>
__global__ void count(int* out) {
  if (fault && blockIdx.x == 0 && threadIdx.x == 0) *out = 0;  // finds race
  __syncthreads();
  atomicAdd(out, 1);  // finds race
}
template <bool fault>
bool run() {
  int* out = zeros(1);
  count<fault><<<4, 32>>>(out);
  return is(out, 128);
}
}
FAULT(first_block_clears_the_total)

namespace stencil_in_place {
__global__ void advance(const int* in, int* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  int right = in[i + 1];  // finds race
  __syncthreads();
  out[i] = right;  // finds race
}
template <bool fault>
bool run() {
  int *in = counting(129), *out = fault ? in : unwritten(128);
  advance<<<2, 64>>>(in, out);
  return holds(out, 128, [](int i) { return i + 1; });
}
}
FAULT(stencil_in_place)

namespace rows_overlap_between_blocks {
__global__ void label(int* out, int width) {
  if (threadIdx.x < width) out[blockIdx.x * 30 + threadIdx.x] = blockIdx.x;  // finds race
}
template <bool fault>
bool run() {
  int* out = unwritten(128);
  label<<<4, 32>>>(out, fault ? 32 : 30);
  return holds(out, 120, [](int i) { return i / 30; });
}
}
FAULT(rows_overlap_between_blocks)

enum Fence { none, of_block, of_device };

template <Fence scope>
__device__ void fence() {
  if (scope == of_block) __threadfence_block();
  if (scope == of_device) __threadfence();
}

namespace last_block_without_a_fence {
template <Fence scope>
__global__ void total(int* partial, int* tickets, int* out) {
  partial[blockIdx.x] = blockIdx.x + 1;  // finds race
  fence<scope>();
  if (atomicAdd(tickets, 1) != gridDim.x - 1) return;
  fence<scope>();
  int sum = 0;
  for (int i = 0; i < gridDim.x; i++) sum += partial[i];  // finds race
  *out = sum;
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  total<fault ? none : of_device><<<8, 1>>>(zeros(8), zeros(1), out);
  return is(out, 36);
}
}
FAULT(last_block_without_a_fence)

// Thread 0 fences and takes the ticket, but has not waited for the other warp's store.
namespace ticket_taken_before_the_block_is_done {
template <bool fault>
__global__ void total(int* partial, int* tickets, int* out) {
  if (threadIdx.x == 32) partial[blockIdx.x] = blockIdx.x + 1;  // finds race
  __threadfence();
  if (!fault) __syncthreads();
  if (threadIdx.x || atomicAdd(tickets, 1) != gridDim.x - 1) return;
  __threadfence();
  int sum = 0;
  for (int i = 0; i < gridDim.x; i++) sum += partial[i];  // finds race
  *out = sum;
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  total<fault><<<8, 64>>>(zeros(8), zeros(1), out);
  return is(out, 36);
}
}
FAULT(ticket_taken_before_the_block_is_done)

namespace block_fence_between_blocks {
template <Fence scope>
__global__ void pass(int* message, int* ready, int* out) {
  if (blockIdx.x == 0) {
    *message = 42;  // finds race
    fence<scope>();
    atomicExch(ready, 1);
  } else {
    while (!atomicAdd(ready, 0)) {}
    fence<scope>();
    *out = *message;  // finds race
  }
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  pass<fault ? of_block : of_device><<<2, 1>>>(zeros(1), zeros(1), out);
  return is(out, 42);
}
}
FAULT(block_fence_between_blocks)

namespace flag_raised_before_the_data {
template <bool fault>
__global__ void pass(int* message, int* ready, int* out) {
  if (blockIdx.x == 0) {
    if (!fault) *message = 42;
    __threadfence();
    atomicExch(ready, 1);
    if (fault) *message = 42;  // finds race
  } else {
    while (!atomicAdd(ready, 0)) {}
    __threadfence();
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
FAULT(flag_raised_before_the_data)

namespace lock_without_fences {
template <Fence scope>
__global__ void add(int* lock, int* total) {
  while (atomicCAS(lock, 0, 1)) {}
  fence<scope>();
  *total += blockIdx.x;  // finds race
  fence<scope>();
  atomicExch(lock, 0);
}
template <bool fault>
bool run() {
  int* total = zeros(1);
  add<fault ? none : of_device><<<8, 1>>>(zeros(1), total);
  return is(total, sum_below(8));
}
}
FAULT(lock_without_fences)

namespace different_locks_for_one_total {
__global__ void add(int* locks, int count, int* total) {
  int* lock = &locks[blockIdx.x % count];
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  *total += blockIdx.x;  // finds race
  __threadfence();
  atomicExch(lock, 0);
}
template <bool fault>
bool run() {
  int* total = zeros(1);
  add<<<8, 1>>>(zeros(2), fault ? 2 : 1, total);
  return is(total, sum_below(8));
}
}
FAULT(different_locks_for_one_total)

namespace block_atomic_between_blocks {
template <bool fault>
__global__ void count(int* out) {
  fault ? atomicAdd_block(out, 1) : atomicAdd(out, 1);  // finds race
}
template <bool fault>
bool run() {
  int* out = zeros(1);
  count<fault><<<4, 32>>>(out);
  return is(out, 128);
}
}
FAULT(block_atomic_between_blocks)

namespace copy_never_awaited {
template <bool fault>
__global__ void stage(const int* in, int* out) {
  __shared__ int tile[64];
  __pipeline_memcpy_async(&tile[threadIdx.x], &in[threadIdx.x], 4);  // finds race of tile
  __pipeline_commit();
  if (!fault) __pipeline_wait_prior(0);
  __syncthreads();
  out[threadIdx.x] = tile[threadIdx.x];  // finds race of tile
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  stage<fault><<<1, 64>>>(counting(64), out);
  return holds(out, 64, [](int i) { return i; });
}
}
FAULT(copy_never_awaited)

namespace one_group_too_few_awaited {
template <bool fault>
__global__ void stage(const int* in, int* out) {
  __shared__ int tiles[3][32];
  for (int t = 0; t < 3; t++) {
    __pipeline_memcpy_async(&tiles[t][threadIdx.x], &in[32 * t + threadIdx.x], 4);  // finds race of tiles
    __pipeline_commit();
  }
  __pipeline_wait_prior(fault ? 2 : 1);
  out[threadIdx.x] = tiles[0][threadIdx.x] + tiles[1][threadIdx.x];  // finds race of tiles
  __pipeline_wait_prior(0);
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  stage<fault><<<1, 32>>>(counting(96), out);
  return holds(out, 32, [](int i) { return 2 * i + 32; });
}
}
FAULT(one_group_too_few_awaited)

// A wait covers only the thread's own copies, so the barrier must come after it.
namespace barrier_before_the_wait {
template <bool fault>
__global__ void stage(const int* in, int* out) {
  __shared__ int tile[64];
  __pipeline_memcpy_async(&tile[threadIdx.x], &in[threadIdx.x], 4);  // finds race of tile
  __pipeline_commit();
  if (fault) __syncthreads();
  __pipeline_wait_prior(0);  // finds race of tile
  if (!fault) __syncthreads();
  out[threadIdx.x] = tile[threadIdx.x / 2];  // finds race of tile
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  stage<fault><<<1, 64>>>(counting(64), out);
  return holds(out, 64, [](int i) { return i / 2; });
}
}
FAULT(barrier_before_the_wait)

namespace copy_into_a_tile_still_read {
template <bool fault>
__global__ void stage(const int* in, int* out, int tiles) {
  __shared__ int tile[64];
  int sum = 0;
  for (int t = 0; t < tiles; t++) {
    __pipeline_memcpy_async(&tile[threadIdx.x], &in[64 * t + threadIdx.x], 4);  // finds race of tile
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    sum += tile[63 - threadIdx.x];  // finds race of tile
    if (!fault) __syncthreads();
  }
  out[threadIdx.x] = sum;
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  stage<fault><<<1, 64>>>(counting(128), out, 2);
  return holds(out, 64, [](int i) { return 2 * (63 - i) + 64; });
}
}
FAULT(copy_into_a_tile_still_read)

namespace wait_without_a_commit {
template <bool fault>
__global__ void stage(const int* in, int* out) {
  __shared__ int tile[32];
  __pipeline_memcpy_async(&tile[threadIdx.x], &in[threadIdx.x], 4);  // finds race of tile
  if (!fault) __pipeline_commit();
  __pipeline_wait_prior(0);
  out[threadIdx.x] = tile[threadIdx.x];  // finds race of tile
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  stage<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return i; });
}
}
FAULT(wait_without_a_commit)

namespace total_used_in_the_kernel_that_makes_it {
__global__ void normalise(int* total, int* out, bool adds, bool uses) {
  if (adds && threadIdx.x == 0) atomicAdd(total, 1);  // finds race
  __threadfence();
  __syncthreads();
  if (uses) out[blockIdx.x * 32 + threadIdx.x] = *total;  // finds race
}
template <bool fault>
bool run() {
  int *total = zeros(1), *out = unwritten(128);
  normalise<<<4, 32>>>(total, out, true, fault);
  if (!fault) normalise<<<4, 32>>>(total, out, false, true);
  return holds(out, 128, [](int) { return 4; });
}
}
FAULT(total_used_in_the_kernel_that_makes_it)

namespace maximum_tested_then_stored {
template <bool fault>
__global__ void largest(const int* in, int* out) {
  int mine = in[blockIdx.x];
  if (mine > *out) {  // finds race
    if (fault) *out = mine;  // finds race
    else atomicMax(out, mine);
  }
}
template <bool fault>
bool run() {
  int* out = zeros(1);
  largest<fault><<<8, 1>>>(counting(8), out);
  return is(out, 7);
}
}
FAULT(maximum_tested_then_stored)

namespace index_stored_beside_an_atomic_maximum {
template <bool fault>
__global__ void argmax(const int* in, int* best, int* index) {
  int mine = in[blockIdx.x] + 1;
  if (!fault) atomicMax(index, mine << 8 | blockIdx.x);
  else if (atomicMax(best, mine) < mine) *index = mine << 8 | blockIdx.x;  // finds race
}
template <bool fault>
bool run() {
  int* index = zeros(1);
  argmax<fault><<<8, 1>>>(counting(8), zeros(1), index);
  return is(index, 8 << 8 | 7);
}
}
FAULT(index_stored_beside_an_atomic_maximum)

namespace fence_taken_for_a_grid_barrier {
template <bool fault>
__global__ void publish(volatile int* sums, int* out) {
  sums[blockIdx.x] = blockIdx.x;
  __threadfence();
  if (fault || blockIdx.x == 3) *out = blockIdx.x;  // finds race
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  publish<fault><<<4, 1>>>(unwritten(4), out);
  return is(out, 3);
}
}
FAULT(fence_taken_for_a_grid_barrier)

namespace spin_on_a_plain_flag {
template <class Flag>
__global__ void pass(Flag* ready, int* out) {
  if (blockIdx.x == 1) *ready = 1;  // finds race
  while (!*ready) {}  // finds race
  out[blockIdx.x] = 1;
}
template <bool fault>
bool run() {
  int* out = unwritten(2);
  fault ? pass<int><<<2, 1>>>(zeros(1), out) : pass<volatile int><<<2, 1>>>(zeros(1), out);
  return is(out, 1);
}
}
HANG(spin_on_a_plain_flag)

namespace stencil_in_place_through_a_table {
__global__ void advance(int* const* table) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  int right = table[0][i + 1];  // finds race
  __syncthreads();
  if (blockIdx.x) table[1][i] = right;  // finds race
}
template <bool fault>
bool run() {
  int *in = counting(129), *host[] = {in, fault ? in : unwritten(128)}, **table = unwritten<int*>(2);
  cudaMemcpy(table, host, sizeof host, cudaMemcpyHostToDevice);
  advance<<<2, 64>>>(table);
  return holds(host[1] + 64, 64, [](int i) { return i + 65; });
}
}
FAULT(stencil_in_place_through_a_table)
