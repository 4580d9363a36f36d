// Races inside a warp or a block. suite.cuh says how to read this.
#include "suite.cuh"

namespace neighbours_in_a_warp {
template <bool fault>
__global__ void swap(const int* in, int* out) {
  __shared__ int slots[32];
  slots[threadIdx.x] = in[threadIdx.x];  // finds race of slots
  if (!fault) __syncwarp();
  out[threadIdx.x] = slots[threadIdx.x ^ 1];  // finds race of slots
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  swap<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return i ^ 1; });
}
}
FAULT(neighbours_in_a_warp)

// Right until Volta, whose lanes need not move in step.
namespace volatile_warp_reduction {
template <bool fault>
__global__ void total(const int* in, int* out) {
  __shared__ volatile int partial[64];
  int i = threadIdx.x;
  partial[i] = in[i];
  __syncthreads();
  if (i >= 32) return;
  for (int step = 32; step; step /= 2) {
    int sum = partial[i] + partial[i + step];  // finds race of partial
    if (!fault) __syncwarp();
    partial[i] = sum;  // finds race of partial
    if (!fault) __syncwarp();
  }
  if (i == 0) *out = partial[0];
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  total<fault><<<1, 64>>>(counting(64), out);
  return is(out, sum_below(64));
}
}
FAULT(volatile_warp_reduction)

namespace syncwarp_for_half_the_warp {
template <bool fault>
__global__ void mirror(const int* in, int* out) {
  __shared__ int slots[32];
  slots[threadIdx.x] = in[threadIdx.x];  // finds race of slots
  __syncwarp(!fault ? ~0u : threadIdx.x < 16 ? 0xFFFFu : 0xFFFF0000u);
  out[threadIdx.x] = slots[31 - threadIdx.x];  // finds race of slots
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  mirror<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return 31 - i; });
}
}
FAULT(syncwarp_for_half_the_warp)

namespace syncwarp_between_warps {
template <bool fault>
__global__ void total(const int* in, int* out) {
  __shared__ int partial[4];
  int sum = __reduce_add_sync(~0u, in[threadIdx.x]);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;  // finds race of partial
  fault ? __syncwarp() : __syncthreads();
  if (threadIdx.x == 0) *out = partial[0] + partial[1] + partial[2] + partial[3];  // finds race of partial
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  total<fault><<<1, 128>>>(counting(128), out);
  return is(out, sum_below(128));
}
}
FAULT(syncwarp_between_warps)

// Running the threads in their order gives the right result.
namespace broadcast_from_thread_zero {
template <bool fault>
__global__ void shift(const int* in, int* out) {
  __shared__ int offset;
  if (threadIdx.x == 0) offset = in[5];  // finds race of offset
  if (!fault) __syncthreads();
  out[threadIdx.x] = in[threadIdx.x] + offset;  // finds race of offset
}
template <bool fault>
bool run() {
  int* out = unwritten(128);
  shift<fault><<<1, 128>>>(counting(128), out);
  return holds(out, 128, [](int i) { return i + 5; });
}
}
FAULT(broadcast_from_thread_zero)

namespace tile_overwritten_while_read {
template <bool fault>
__global__ void sum_tiles(const int* in, int* out, int tiles) {
  __shared__ int tile[64];
  int sum = 0;
  for (int t = 0; t < tiles; t++) {
    tile[threadIdx.x] = in[64 * t + threadIdx.x];  // finds race of tile
    __syncthreads();
    sum += tile[63 - threadIdx.x];  // finds race of tile
    if (!fault) __syncthreads();
  }
  out[threadIdx.x] = sum;
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  sum_tiles<fault><<<1, 64>>>(counting(128), out, 2);
  return holds(out, 64, [](int i) { return 2 * (63 - i) + 64; });
}
}
FAULT(tile_overwritten_while_read)

// All read the maximum, and the last of the readers then reuses its slot.
namespace scratch_reused_by_its_last_reader {
template <bool fault>
__global__ void two_phases(const int* in, int* out) {
  __shared__ int scratch;
  bool last = threadIdx.x == blockDim.x - 1;
  if (last) scratch = in[3];
  __syncthreads();
  int first = scratch;  // finds race of scratch
  if (!fault) __syncthreads();
  if (last) scratch = first + in[4];  // finds race of scratch
  __syncthreads();
  out[threadIdx.x] = first * scratch;
}
template <bool fault>
bool run() {
  int* out = unwritten(96);
  two_phases<fault><<<1, 96>>>(counting(8), out);
  return holds(out, 96, [](int) { return 21; });
}
}
FAULT(scratch_reused_by_its_last_reader)

namespace scan_in_place {
template <bool fault>
__global__ void scan(int* data) {
  __shared__ int sums[64];
  int i = threadIdx.x;
  sums[i] = data[i];
  for (int step = 1; step < 64; step *= 2) {
    __syncthreads();
    int left = i >= step ? sums[i - step] : 0;  // finds race of sums
    if (!fault) __syncthreads();
    sums[i] += left;  // finds race of sums
  }
  data[i] = sums[i];
}
template <bool fault>
bool run() {
  int* data = counting(64);
  scan<fault><<<1, 64>>>(data);
  return holds(data, 64, [](int i) { return sum_below(i + 1); });
}
}
FAULT(scan_in_place)

namespace two_writers_of_a_shared_word {
template <bool fault>
__global__ void find(const int* in, int* out) {
  __shared__ int found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  if (in[threadIdx.x] % 40 == 10) {
    if (fault) found = threadIdx.x;  // finds race of found
    else atomicMax(&found, threadIdx.x);
  }
  __syncthreads();
  if (threadIdx.x == 0) *out = found;
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  find<fault><<<1, 64>>>(counting(64), out);
  return is(out, 50);
}
}
FAULT(two_writers_of_a_shared_word)

namespace clearing_races_with_atomics {
template <bool fault>
__global__ void count(int* out) {
  __shared__ int counter;
  if (threadIdx.x == 0) counter = 0;  // finds race of counter
  if (!fault) __syncthreads();
  atomicAdd(&counter, 1);  // finds race of counter
  __syncthreads();
  if (threadIdx.x == 0) *out = counter;
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  count<fault><<<1, 128>>>(out);
  return is(out, 128);
}
}
FAULT(clearing_races_with_atomics)

namespace byte_inside_a_word {
template <bool fault>
__global__ void pack(int* out) {
  __shared__ int words[16];
  reinterpret_cast<char*>(words)[threadIdx.x] = 1;  // finds race of words
  if (!fault) __syncthreads();
  if (threadIdx.x % 4 == 0) out[threadIdx.x / 4] = words[threadIdx.x / 4];  // finds race of words
}
template <bool fault>
bool run() {
  int* out = unwritten(16);
  pack<fault><<<1, 64>>>(out);
  return holds(out, 16, [](int) { return 0x01010101; });
}
}
FAULT(byte_inside_a_word)

namespace fence_instead_of_a_barrier {
template <bool fault>
__global__ void mirror(int* scratch, int* out) {
  scratch[threadIdx.x] = threadIdx.x + 1;  // finds race
  fault ? __threadfence() : __syncthreads();
  out[threadIdx.x] = scratch[63 - threadIdx.x];  // finds race
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  mirror<fault><<<1, 64>>>(zeros(64), out);
  return holds(out, 64, [](int i) { return 64 - i; });
}
}
FAULT(fence_instead_of_a_barrier)

// The barrier before the slot is reused takes in only one of the two warps that read it.
namespace one_of_two_readers_awaited {
template <bool fault>
__global__ void relay(const int* in, int* out) {
  __shared__ int slot;
  if (threadIdx.x == 0) slot = in[1];
  __syncthreads();
  if (threadIdx.x < 64) {
    out[threadIdx.x] = slot;  // finds race of slot
    if (!fault || threadIdx.x < 32) asm volatile("bar.arrive 1, %0;" ::"n"(fault ? 64 : 96) : "memory");
  } else {
    asm volatile("bar.sync 1, %0;" ::"n"(fault ? 64 : 96) : "memory");
    if (threadIdx.x == 64) slot = in[2];  // finds race of slot
  }
  __syncthreads();
  if (threadIdx.x == 64) out[64] = slot;
}
template <bool fault>
bool run() {
  int* out = unwritten(65);
  relay<fault><<<1, 96>>>(counting(4), out);
  return holds(out, 65, [](int i) { return 1 + i / 64; });
}
}
FAULT(one_of_two_readers_awaited)

namespace activemask_taken_for_a_barrier {
template <bool fault>
__global__ void append(int* out) {
  __shared__ int length;
  if (threadIdx.x == 0) length = out[32];
  __syncwarp();
  int start = length;  // finds race of length
  unsigned active = __activemask();
  if (!fault) __syncwarp();
  if (threadIdx.x == 0) length = start + (active ? 32 : 0);  // finds race of length
  __syncwarp();
  out[start + threadIdx.x] = length;
}
template <bool fault>
bool run() {
  int* out = zeros(64);
  append<fault><<<1, 32>>>(out);
  return holds(out, 32, [](int) { return 32; });
}
}
FAULT(activemask_taken_for_a_barrier)

namespace total_read_before_all_have_added {
template <bool fault>
__global__ void count(int* out) {
  __shared__ int counter;
  if (threadIdx.x == 0) counter = 0;
  __syncthreads();
  int ticket = atomicAdd(&counter, 1);  // finds race of counter
  if (!fault) __syncthreads();
  out[ticket] = threadIdx.x == 63 ? counter : 64;  // finds race of counter
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  count<fault><<<1, 64>>>(out);
  return holds(out, 64, [](int) { return 64; });
}
}
FAULT(total_read_before_all_have_added)

namespace volatile_maximum_in_a_warp {
template <bool fault>
__device__ __noinline__ void fold(volatile float* values, int i) {
  for (int step = 16; step; step /= 2) {
    if (i < step && values[i + step] > values[i]) values[i] = values[i + step];  // finds race of values
    if (!fault) __syncwarp();
  }
}
template <bool fault>
__global__ void largest(const float* in, float* out) {
  __shared__ float values[32];
  values[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  fold<fault>(values, threadIdx.x);
  if (threadIdx.x == 0) *out = values[0];
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(1);
  largest<fault><<<1, 32>>>(counting<float>(32), out);
  return is(out, 31);
}
}
FAULT(volatile_maximum_in_a_warp)

namespace shuffle_taken_for_a_barrier {
template <bool fault>
__global__ void swap(const int* in, int* out) {
  __shared__ int slots[32];
  slots[threadIdx.x] = in[threadIdx.x];  // finds race of slots
  int first = __shfl_sync(~0u, in[threadIdx.x], 0);
  if (!fault) __syncwarp();
  out[threadIdx.x] = first + slots[threadIdx.x ^ 1];  // finds race of slots
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  swap<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return i ^ 1; });
}
}
FAULT(shuffle_taken_for_a_barrier)
