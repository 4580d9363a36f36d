// Values that nothing wrote. suite.cuh says how to read this.
#include "suite.cuh"

namespace accumulator_never_cleared {
__global__ void accumulate(const int* in, int* out) {
  out[threadIdx.x] += in[threadIdx.x];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = fault ? unwritten(32) : zeros(32);
  accumulate<<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return i; });
}
}
FAULT(accumulator_never_cleared)

namespace atomic_total_never_cleared {
__global__ void total(const int* in, int* out) {
  atomicAdd(out, in[threadIdx.x]);  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = fault ? unwritten(1) : zeros(1);
  total<<<1, 64>>>(counting(64), out);
  return is(out, sum_below(64));
}
}
FAULT(atomic_total_never_cleared)

namespace zero_times_unwritten {
template <bool fault>
__global__ void axpby(const float* x, float* y, float beta) {
  float old = fault || beta != 0 ? beta * y[threadIdx.x] : 0;  // finds uninitialised_read
  y[threadIdx.x] = 2 * x[threadIdx.x] + old;
}
template <bool fault>
bool run() {
  float* y = unwritten<float>(32);
  axpby<fault><<<1, 32>>>(counting<float>(32), y, 0);
  return holds(y, 32, [](int i) { return 2 * i; });
}
}
FAULT(zero_times_unwritten)

namespace memset_counted_in_elements {
__global__ void gather(const int* indices, const int* in, int* out) {
  int index = indices[threadIdx.x];  // finds uninitialised_read
  out[threadIdx.x] = in[index & 31];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int *indices = unwritten(32), *out = unwritten(32);
  cudaMemset(indices, 0, fault ? 32 : 32 * sizeof(int));
  gather<<<1, 32>>>(indices, counting(32), out);
  return holds(out, 32, [](int) { return 0; });
}
}
FAULT(memset_counted_in_elements)

namespace unwritten_flag_decides_a_branch {
__global__ void count(const int* done, int* out) {
  if (!done[threadIdx.x]) atomicAdd(out, 1);  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = zeros(1);
  count<<<1, 32>>>(fault ? unwritten(32) : zeros(32), out);
  return is(out, 32);
}
}
FAULT(unwritten_flag_decides_a_branch)

namespace gap_carried_through_two_kernels {
__global__ void fill(int* out) { out[blockIdx.x * blockDim.x + threadIdx.x] = 1; }
__global__ void twice(const int* in, int* out) {
  out[threadIdx.x] = 2 * in[threadIdx.x];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int *first = unwritten(128), *second = unwritten(100), *third = unwritten(100);
  fill<<<fault ? 100 / 32 : (100 + 31) / 32, 32>>>(first);
  twice<<<1, 100>>>(first, second);
  cudaMemcpy(third, second, 100 * sizeof(int), cudaMemcpyDeviceToDevice);
  return holds(third, 100, [](int) { return 2; });
}
}
FAULT(gap_carried_through_two_kernels)

namespace shared_tail_never_written {
template <bool fault>
__global__ void total(const int* in, int* out, int n) {
  __shared__ int partial[64];
  int i = threadIdx.x;
  if (i < n) partial[i] = in[i];
  else if (!fault) partial[i] = 0;
  for (int step = 32; step; step /= 2) {
    __syncthreads();
    if (i < step) partial[i] += partial[i + step];  // finds uninitialised_read
  }
  if (i == 0) *out = partial[0];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  total<fault><<<1, 64>>>(counting(50), out, 50);
  return is(out, sum_below(50));
}
}
FAULT(shared_tail_never_written)

namespace shared_bins_never_cleared {
template <bool fault>
__global__ void histogram(const int* in, int* out) {
  __shared__ int bins[8];
  if (!fault && threadIdx.x < 8) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[in[threadIdx.x] % 8], 1);  // finds uninitialised_read
  __syncthreads();
  if (threadIdx.x < 8) out[threadIdx.x] = bins[threadIdx.x];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = unwritten(8);
  histogram<fault><<<1, 64>>>(counting(64), out);
  return holds(out, 8, [](int) { return 8; });
}
}
FAULT(shared_bins_never_cleared)

namespace shared_left_by_another_block {
template <bool fault>
__global__ void scale(const int* in, int* out) {
  __shared__ int factors[32];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if ((fault ? i : threadIdx.x) < 32) factors[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[i] = 3 * factors[31 - threadIdx.x];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = unwritten(96);
  scale<fault><<<3, 32>>>(counting(32), out);
  return holds(out, 96, [](int i) { return 3 * (31 - i % 32); });
}
}
FAULT(shared_left_by_another_block)

namespace more_warp_sums_than_warps {
template <bool fault>
__global__ void total(const float* in, float* out) {
  __shared__ float sums[32];
  float value = in[threadIdx.x];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  value = fault || threadIdx.x < blockDim.x / 32 ? sums[threadIdx.x] : 0;  // finds uninitialised_read
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  if (threadIdx.x == 0) *out = value;  // finds uninitialised_read
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(1);
  total<fault><<<1, 128>>>(counting<float>(128), out);
  return is(out, sum_below(128));
}
}
FAULT(more_warp_sums_than_warps)

namespace unwritten_shared_index {
__global__ void permute(const int* in, int* out, int n) {
  __shared__ int order[32];
  if (threadIdx.x < n) order[threadIdx.x] = 31 - threadIdx.x;
  __syncthreads();
  out[order[threadIdx.x] & 31] = in[threadIdx.x];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = zeros(32);
  permute<<<1, 32>>>(counting(32), out, fault ? 31 : 32);
  return holds(out, 32, [](int i) { return 31 - i; });
}
}
FAULT(unwritten_shared_index)

namespace local_counts_partly_cleared {
__global__ void mode(const int* in, int* out, int cleared) {
  int counts[16];
#pragma unroll 1
  for (int i = 0; i < cleared; i++) counts[i] = 0;
#pragma unroll 1
  for (int i = 0; i < 32; i++) counts[in[i] % 16]++;  // finds uninitialised_read
  out[threadIdx.x] = counts[threadIdx.x % 16];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  mode<<<1, 32>>>(counting(32), out, fault ? 15 : 16);
  return holds(out, 32, [](int) { return 2; });
}
}
FAULT(local_counts_partly_cleared)

namespace shuffle_from_an_exited_lane {
template <bool fault>
__global__ void total(const int* in, int* out, int n) {
  if (fault && threadIdx.x >= n) return;
  int value = threadIdx.x < n ? in[threadIdx.x] : 0;
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);  // finds uninitialised_read
  if (threadIdx.x == 0) *out = value;  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  total<fault><<<1, 32>>>(counting(20), out, 20);
  return is(out, sum_below(20));
}
}
FAULT(shuffle_from_an_exited_lane)

namespace shuffle_from_beyond_the_block {
__global__ void largest(const int* in, int* out) {
  int value = -1 - in[threadIdx.x];
  for (int step = 16; step; step /= 2) value = max(value, __shfl_xor_sync(~0u, value, step));  // finds uninitialised_read
  if (threadIdx.x == 0) *out = value;  // finds uninitialised_read
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  largest<<<1, fault ? 24 : 32>>>(counting(32), out);
  return is(out, -1);
}
}
FAULT(shuffle_from_beyond_the_block)

namespace shuffle_from_outside_the_mask {
template <bool fault>
__global__ void total(const int* in, int* out, int n) {
  unsigned mask = __ballot_sync(~0u, threadIdx.x < n);
  if (threadIdx.x < n) {
    int value = in[threadIdx.x];
    for (int step = 16; step; step /= 2) {
      int other = __shfl_down_sync(mask, value, step);  // finds uninitialised_read
      if (fault || threadIdx.x + step < n) value += other;
    }
    if (threadIdx.x == 0) *out = value;  // finds uninitialised_read
  }
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  total<fault><<<1, 32>>>(counting(20), out, 20);
  return is(out, sum_below(20));
}
}
FAULT(shuffle_from_outside_the_mask)

namespace maximum_over_unwritten_slots {
__global__ void largest(const float* in, float* out, int slots) {
  __shared__ float maxima[32];
  maxima[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  float best = 0;
  for (int i = 0; i < slots; i++) best = fmaxf(best, maxima[i]);  // finds uninitialised_read
  out[threadIdx.x] = best;
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(8);
  largest<<<1, 8>>>(counting<float>(8), out, fault ? 9 : 8);
  return is(out, 7);
}
}
FAULT(maximum_over_unwritten_slots)

// Only a warning, since a program may well copy back more than it uses.
namespace tail_of_the_result_never_written {
__global__ void clear(int* out, int n) {
  if (blockIdx.x * 32 + threadIdx.x < n) out[blockIdx.x * 32 + threadIdx.x] = 0;
}
template <bool fault>
bool run() {
  int *out = unwritten(100), host[100];
  clear<<<fault ? 100 / 32 : (100 + 31) / 32, 32>>>(out, 100);
  cudaMemcpy(host, out, sizeof host, cudaMemcpyDeviceToHost);  // finds warning
  return host[99] == 0;
}
}
FAULT(tail_of_the_result_never_written)
