// Barriers and shuffles that not all of their threads reach, and waits that never end. suite.cuh says how to
// read this.
#include "suite.cuh"

namespace barrier_inside_the_reduction_branch {
template <bool fault>
__global__ void total(const int* in, int* out) {
  __shared__ int partial[64];
  int i = threadIdx.x;
  partial[i] = in[i];
  __syncthreads();
  for (int step = blockDim.x / 2; step; step /= 2) {
    if (i < step) {
      partial[i] += partial[i + step];  // finds race
      if (fault) __syncthreads();  // finds race
    }
    if (!fault) __syncthreads();
  }
  __syncthreads();  // finds race
  out[i] = partial[0];  // finds race
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  total<fault><<<1, 64>>>(counting(64), out);
  return holds(out, 64, [](int) { return sum_below(64); });
}
}
HANG(barrier_inside_the_reduction_branch)

namespace a_barrier_in_each_branch {
template <bool fault>
__global__ void exchange(const int* in, int* out) {
  __shared__ int slots[32];
  int i = threadIdx.x;
  if (!fault) {
    slots[i] = i % 2 ? in[i] : -i;
    __syncthreads();
    out[i] = slots[i ^ 1];
  } else if (i % 2) {
    slots[i] = in[i];
    __syncthreads();  // finds race
    out[i] = slots[i - 1];
  } else {
    slots[i] = -i;
    __syncthreads();  // finds race
    atomicExch(&out[i], slots[i + 1]);
  }
}
template <bool fault>
bool run() {
  int* out = zeros(32);
  exchange<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return i % 2 ? 1 - i : i + 1; });
}
}
FAULT(a_barrier_in_each_branch)

namespace barrier_in_a_loop_of_uneven_length {
template <bool fault>
__global__ void total(const int* in, int* out, int n) {
  __shared__ int sum;
  if (threadIdx.x == 0) sum = 0;
  for (int i = threadIdx.x; (fault ? i : i - (int)threadIdx.x) < n; i += blockDim.x) {
    __syncthreads();  // finds race
    if (i < n) atomicAdd(&sum, in[i]);  // finds race
  }
  __syncthreads();  // finds race
  out[threadIdx.x] = sum;  // finds race
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  total<fault><<<1, 64>>>(counting(96), out, 96);
  return holds(out, 64, [](int) { return sum_below(96); });
}
}
FAULT(barrier_in_a_loop_of_uneven_length)

// The threads that skip the barrier go on to read what it guards.
namespace barrier_under_the_bounds_check {
template <bool fault>
__global__ void spread(const int* in, int* out, int n) {
  __shared__ int values[64];
  if (threadIdx.x < n) {
    values[threadIdx.x] = in[threadIdx.x];  // finds race
    if (fault) __syncthreads();  // finds race
  }
  if (!fault) __syncthreads();
  out[threadIdx.x] = values[threadIdx.x % n];  // finds race
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  spread<fault><<<1, 64>>>(counting(32), out, 32);
  return holds(out, 64, [](int i) { return i % 32; });
}
}
FAULT(barrier_under_the_bounds_check)

namespace lane_missing_from_its_own_mask {
__global__ void broadcast(const int* in, int* out, unsigned mask) {
  out[threadIdx.x] = __shfl_sync(mask, in[threadIdx.x], 3);  // finds race
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  broadcast<<<1, 32>>>(counting(32), out, fault ? 0x0FFFFFFF : 0xFFFFFFFF);
  return holds(out, 32, [](int) { return 3; });
}
}
FAULT(lane_missing_from_its_own_mask)

namespace syncwarp_by_a_lane_outside_its_mask {
__global__ void copy(const int* in, int* out, int n, int members) {
  unsigned mask = __ballot_sync(~0u, threadIdx.x < members);
  if (threadIdx.x < n) {
    out[threadIdx.x] = in[threadIdx.x];
    __syncwarp(mask);  // finds race
  }
}
template <bool fault>
bool run() {
  int* out = unwritten(17);
  copy<<<1, 32>>>(counting(32), out, 17, fault ? 16 : 17);
  return holds(out, 17, [](int i) { return i; });
}
}
FAULT(syncwarp_by_a_lane_outside_its_mask)

namespace full_mask_in_a_branch {
template <bool fault>
__global__ void pairs(const int* in, int* out) {
  int value = in[threadIdx.x];
  if (threadIdx.x < 16) value += __shfl_xor_sync(fault ? ~0u : 0xFFFFu, value, 1);  // finds race
  __syncthreads();  // finds race
  out[threadIdx.x] = value;
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  pairs<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return i < 16 ? i + (i ^ 1) : i; });
}
}
HANG(full_mask_in_a_branch)

namespace vote_meets_a_shuffle {
template <bool fault>
__global__ void halves(const int* in, int* out) {
  int value = in[threadIdx.x];
  if (threadIdx.x < 16) value = __shfl_sync(fault ? ~0u : 0xFFFFu, value, 1);  // finds race
  else value = __any_sync(fault ? ~0u : 0xFFFF0000u, value == 20);  // finds race
  out[threadIdx.x] = value;
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  halves<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int) { return 1; });
}
}
HANG(vote_meets_a_shuffle)

namespace named_barriers_in_opposite_orders {
__global__ void meet(int* out, int swapped) {
  int first = 1 + (threadIdx.x >= 32 && swapped);
  asm volatile("bar.sync %0, 64;" ::"r"(first));  // finds race
  asm volatile("bar.sync %0, 64;" ::"r"(3 - first));
  out[threadIdx.x] = 1;
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  meet<<<1, 64>>>(out, fault);
  return is(out, 1);
}
}
HANG(named_barriers_in_opposite_orders)

namespace lock_never_released {
template <bool fault>
__global__ void add(int* lock, int* total) {
  while (atomicCAS(lock, 0, 1)) {}  // finds timeout
  __threadfence();
  if (blockIdx.x != 1) *total += 1;
  else if (fault) return;
  __threadfence();
  atomicExch(lock, 0);
}
template <bool fault>
bool run() {
  int* total = zeros(1);
  add<fault><<<4, 1>>>(zeros(1), total);
  return is(total, 3);
}
}
HANG(lock_never_released)

namespace flag_raised_after_the_barrier {
template <bool fault>
__global__ void wait(volatile int* flag, int* out) {
  if (!fault && threadIdx.x == 32) *flag = 1;
  if (threadIdx.x == 0)
    while (!*flag) {}  // finds timeout
  __syncthreads();  // finds timeout
  if (fault && threadIdx.x == 32) *flag = 1;
  out[threadIdx.x] = 1;
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  wait<fault><<<1, 64>>>(zeros(1), out);
  return is(out, 1);
}
}
HANG(flag_raised_after_the_barrier)

// With this much shared memory no GPU holds so many blocks at once, so those that wait keep out the rest.
namespace grid_barrier_over_too_many_blocks {
__global__ void meet(int* arrived) {
  if (threadIdx.x == 0) {
    atomicAdd(arrived, 1);
    while (atomicAdd(arrived, 0) < gridDim.x) {}  // finds timeout
  }
  __syncthreads();  // finds timeout
}
template <bool fault>
bool run() {
  int *arrived = zeros(1), blocks = fault ? 700 : 4;
  meet<<<blocks, 1, 48 << 10>>>(arrived);
  return is(arrived, blocks);
}
}
HANG(grid_barrier_over_too_many_blocks)

// Nothing races here: only the barrier itself is wrong.
namespace barrier_skipped_by_half_a_warp {
__global__ void copy(const int* in, int* out, int n) {
  __shared__ int staged[32];
  if (threadIdx.x < n) {
    staged[threadIdx.x] = in[threadIdx.x];
    __syncthreads();  // finds race
    out[32 + threadIdx.x] = staged[threadIdx.x ^ 1];
  }
  out[threadIdx.x] = threadIdx.x;
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  copy<<<1, 32>>>(counting(32), out, fault ? 16 : 32);
  return holds(out, 48, [](int i) { return i < 32 ? i : (i - 32) ^ 1; });
}
}
FAULT(barrier_skipped_by_half_a_warp)
