// Uses of memory that look wrong and are right. suite.cuh says how to read this.
#include <cuda_pipeline_primitives.h>

#include "suite.cuh"

namespace struct_padding {
struct __align__(8) Entry {
  char tag;
  int value;
};
__global__ void make(Entry* entries) {
  entries[threadIdx.x].tag = 1;
  entries[threadIdx.x].value = threadIdx.x;
}
__global__ void move(const Entry* from, Entry* to) {
  __shared__ Entry staged[32];
  staged[threadIdx.x] = from[threadIdx.x];
  __syncthreads();
  Entry entry = staged[31 - threadIdx.x];
  if (entry.tag) to[threadIdx.x] = entry;
}
bool run() {
  Entry *first = unwritten<Entry>(32), *second = unwritten<Entry>(32), host[32];
  make<<<1, 32>>>(first);
  move<<<1, 32>>>(first, second);
  cudaMemcpy(host, second, sizeof host, cudaMemcpyDeviceToHost);
  return host[1].tag == 1 && host[1].value == 30;
}
}
CORRECT(struct_padding)

namespace unwritten_lanes_of_a_vector {
__global__ void total(const float4* in, float* out, int n) {
  float4 four = in[threadIdx.x];
  int i = 4 * threadIdx.x;
  atomicAdd(out, (i < n ? four.x : 0) + (i + 1 < n ? four.y : 0) + (i + 2 < n ? four.z : 0) + (i + 3 < n ? four.w : 0));
}
bool run() {
  float *in = unwritten<float>(128), *out = zeros<float>(1);
  cudaMemcpy(in, counting<float>(101), 101 * sizeof(float), cudaMemcpyDeviceToDevice);
  total<<<1, 32>>>(reinterpret_cast<float4*>(in), out, 101);
  return is(out, sum_below(101));
}
}
CORRECT(unwritten_lanes_of_a_vector)

namespace bits_set_in_an_unwritten_word {
__global__ void set(unsigned* words, int shift) {
  words[threadIdx.x] = (words[threadIdx.x] & ~(15u << shift)) | (threadIdx.x % 16) << shift;
}
__global__ void get(const unsigned* words, int* out, int shift) { out[threadIdx.x] = words[threadIdx.x] >> shift & 15; }
bool run() {
  unsigned* words = unwritten<unsigned>(32);
  int* out = unwritten(32);
  set<<<1, 32>>>(words, 12);
  get<<<1, 32>>>(words, out, 12);
  return holds(out, 32, [](int i) { return i % 16; });
}
}
CORRECT(bits_set_in_an_unwritten_word)

// The upper lanes add up unwritten slots, but nothing of theirs reaches lane 0.
namespace unwritten_sums_in_lanes_that_do_not_count {
__global__ void total(const int* in, int* out) {
  __shared__ int sums[32];
  if (threadIdx.x < 4) sums[threadIdx.x] = in[threadIdx.x];
  __syncwarp();
  int value = sums[threadIdx.x];
  for (int step = 2; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (threadIdx.x == 0) *out = value;
}
bool run() {
  int* out = unwritten(1);
  total<<<1, 32>>>(counting(4), out);
  return is(out, 6);
}
}
CORRECT(unwritten_sums_in_lanes_that_do_not_count)

namespace padding_computed_and_never_read {
__global__ void twice(const float* in, float* out) { out[threadIdx.x] = 2 * in[threadIdx.x]; }
bool run() {
  float *in = unwritten<float>(64), *out = unwritten<float>(64);
  cudaMemcpy(in, counting<float>(50), 50 * sizeof(float), cudaMemcpyDeviceToDevice);
  twice<<<1, 64>>>(in, out);
  return holds(out, 50, [](int i) { return 2 * i; });
}
}
CORRECT(padding_computed_and_never_read)

namespace double_buffered_copies {
__global__ void sum_tiles(const int* in, int* out, int tiles) {
  __shared__ int tile[2][64];
  int sum = 0;
  __pipeline_memcpy_async(&tile[0][threadIdx.x], &in[threadIdx.x], 4);
  __pipeline_commit();
  for (int t = 0; t < tiles; t++) {
    if (t + 1 < tiles) __pipeline_memcpy_async(&tile[(t + 1) % 2][threadIdx.x], &in[64 * (t + 1) + threadIdx.x], 4);
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncthreads();
    sum += tile[t % 2][63 - threadIdx.x];
    __syncthreads();
  }
  out[threadIdx.x] = sum;
}
bool run() {
  int* out = unwritten(64);
  sum_tiles<<<1, 64>>>(counting(256), out, 4);
  return holds(out, 64, [](int i) { return 4 * (63 - i) + 64 * 6; });
}
}
CORRECT(double_buffered_copies)

// A copy of no bytes reads nothing, so its address may be anywhere.
namespace zero_fill_from_past_the_end {
__global__ void pad(const int* in, int* out, int n) {
  __shared__ __align__(16) int tile[128];
  int i = 4 * threadIdx.x, bytes = 4 * max(0, min(4, n - i));
  unsigned to = __cvta_generic_to_shared(tile + i);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(in + i), "r"(bytes) : "memory");
  asm volatile("cp.async.wait_all;" ::: "memory");
  for (int k = i; k < i + 4; k++) out[k] = tile[k];
}
bool run() {
  int* out = unwritten(128);
  pad<<<1, 32>>>(counting(50), out, 50);
  return holds(out, 128, [](int i) { return i < 50 ? i : 0; });
}
}
CORRECT(zero_fill_from_past_the_end)

namespace hash_that_wraps_on_purpose {
__global__ void insert(int* table) { atomicAdd(&table[(threadIdx.x * 2654435761u + 0xFFFFFFF0u) % 64], 1); }
__global__ void step_back(const int* in, int* out, unsigned minus_one) { out[threadIdx.x] = in[threadIdx.x + 1 + minus_one]; }
bool run() {
  int *table = zeros(64), *out = unwritten(64);
  insert<<<1, 64>>>(table);
  step_back<<<1, 64>>>(table, out, ~0u);
  return holds(out, 64, [](int) { return 1; });
}
}
CORRECT(hash_that_wraps_on_purpose)

namespace pointers_outside_their_allocation {
__global__ void copy(const int* from_one, int* end, int n) { end[(int)threadIdx.x - n] = from_one[threadIdx.x + 1]; }
bool run() {
  int* out = unwritten(128);
  copy<<<1, 128>>>(counting(128) - 1, out + 128, 128);
  return holds(out, 128, [](int i) { return i; });
}
}
CORRECT(pointers_outside_their_allocation)

namespace pointer_chosen_at_run_time {
__global__ void ping_pong(int* global, int* out, int rounds) {
  __shared__ int one[32], two[32];
  int *from = one, *to = two;
  one[threadIdx.x] = threadIdx.x;
  for (int round = 0; round < rounds; round++) {
    __syncthreads();
    to[threadIdx.x] = from[(threadIdx.x + 1) % 32];
    int* spare = round == 2 ? global : from;
    from = to, to = spare;
  }
  out[threadIdx.x] = from[threadIdx.x];
}
bool run() {
  int* out = unwritten(32);
  ping_pong<<<1, 32>>>(unwritten(32), out, 6);
  return holds(out, 32, [](int i) { return (i + 6) % 32; });
}
}
CORRECT(pointer_chosen_at_run_time)

namespace queue_filled_by_tickets {
__global__ void keep_odd(const int* in, int* queue, int* length) {
  int value = in[blockIdx.x * blockDim.x + threadIdx.x];
  if (value % 2) queue[atomicAdd(length, 1)] = value;
}
__global__ void total(const int* queue, const int* length, int* out) {
  if (threadIdx.x < *length) atomicAdd(out, queue[threadIdx.x]);
}
bool run() {
  int *queue = unwritten(128), *length = zeros(1), *out = zeros(1);
  keep_odd<<<2, 64>>>(counting(128), queue, length);
  total<<<1, 128>>>(queue, length, out);
  return is(out, 64 * 64);
}
}
CORRECT(queue_filled_by_tickets)

namespace failed_launch_that_is_handled {
__global__ void fill(int* out) { out[blockIdx.x * blockDim.x + threadIdx.x] = 1; }
bool run() {
  int* out = unwritten(2048);
  fill<<<1, 2048>>>(out);
  if (cudaGetLastError() != cudaSuccess) fill<<<2, 1024>>>(out);
  return holds(out, 2048, [](int) { return 1; });
}
}
CORRECT(failed_launch_that_is_handled)

// Sorts and shuffles move a struct as whole words, padding and all.
namespace struct_padding_moved_in_words {
struct __align__(16) Entry {
  double key;
  int value;
};
__global__ void make(Entry* entries) { entries[threadIdx.x].key = entries[threadIdx.x].value = threadIdx.x; }
__global__ void move(const int4* from, int4* to) { to[threadIdx.x] = from[31 - threadIdx.x]; }
bool run() {
  Entry *first = unwritten<Entry>(32), *second = unwritten<Entry>(32), host[32];
  make<<<1, 32>>>(first);
  move<<<1, 32>>>(reinterpret_cast<int4*>(first), reinterpret_cast<int4*>(second));
  cudaMemcpy(host, second, sizeof host, cudaMemcpyDeviceToHost);
  return host[1].key == 30 && host[1].value == 30;
}
}
CORRECT(struct_padding_moved_in_words)

namespace struct_with_padding_built_in_registers {
struct __align__(16) Point {
  float x, y, z;
};
__global__ void make(const float* in, float4* out) {
  Point point;
  point.x = point.y = point.z = in[threadIdx.x];
  out[threadIdx.x] = *reinterpret_cast<float4*>(&point);
}
bool run() {
  Point *points = unwritten<Point>(32), host[32];
  make<<<1, 32>>>(counting<float>(32), reinterpret_cast<float4*>(points));
  cudaMemcpy(host, points, sizeof host, cudaMemcpyDeviceToHost);
  return host[5].z == 5;
}
}
CORRECT(struct_with_padding_built_in_registers)

namespace unwritten_integer_times_zero {
__global__ void weigh(const int* in, const int* weights, int* out) {
  __shared__ int tile[32];
  if (threadIdx.x < 20) tile[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  atomicAdd(out, tile[threadIdx.x] * weights[threadIdx.x]);
}
bool run() {
  int *weights = zeros(32), *out = zeros(1);
  cudaMemcpy(weights, counting(4), 4 * sizeof(int), cudaMemcpyDeviceToDevice);
  weigh<<<1, 32>>>(counting(20), weights, out);
  return is(out, 14);
}
}
CORRECT(unwritten_integer_times_zero)

// The compiler may load and compare first, and look at the bound afterwards.
namespace unwritten_value_behind_a_bounds_check {
__global__ void count(const int* in, int* out, int n) {
  __shared__ int tile[64];
  if (threadIdx.x < n) tile[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  int value = tile[threadIdx.x];
  if (threadIdx.x < n && value > 9) atomicAdd(out, 1);
  if (value % 2 == 0 & threadIdx.x < n) atomicAdd(out, 100);
}
bool run() {
  int* out = zeros(1);
  count<<<1, 64>>>(counting(40), out, 40);
  return is(out, 2030);
}
}
CORRECT(unwritten_value_behind_a_bounds_check)

namespace library_functions_of_unwritten_lanes {
__global__ void apply(const float* in, int* out, int n) {
  __shared__ float tile[32];
  if (threadIdx.x < n) tile[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  float value = tile[threadIdx.x];
  value = tanhf(value) * erff(value) / (sqrtf(value) + expf(value) + logf(2 + value));
  value = __shfl_xor_sync(~0u, value, 1);
  if (threadIdx.x < n) out[threadIdx.x] = fabsf(value) < 1;
}
bool run() {
  int* out = unwritten(20);
  apply<<<1, 32>>>(counting<float>(20), out, 20);
  return holds(out, 20, [](int) { return 1; });
}
}
CORRECT(library_functions_of_unwritten_lanes)

namespace pointer_with_a_tag {
__global__ void follow(const unsigned long long* links, int* out) { *out = *reinterpret_cast<int*>(*links & ~3ull); }
bool run() {
  int *values = counting(64), *out = unwritten(1);
  unsigned long long *links = unwritten<unsigned long long>(1), tagged = (unsigned long long)(values + 8) | 1;
  cudaMemcpy(links, &tagged, sizeof tagged, cudaMemcpyHostToDevice);
  follow<<<1, 1>>>(links, out);
  return is(out, 8);
}
}
CORRECT(pointer_with_a_tag)

namespace structs_as_parameters {
struct View {
  char tag;
  const int* data;
  short strides[3];
};
__device__ __noinline__ int element(const View& view, int axis) { return view.data[view.strides[axis]] + view.tag; }
// The first is changed, so each thread has a copy. The second is used where it lies.
__global__ void pick(bool flag, View copied, const __grid_constant__ View fixed, double scale, int* out) {
  copied.strides[threadIdx.x % 3] += flag;
  out[threadIdx.x] = scale * element(copied, threadIdx.x % 3) + element(fixed, threadIdx.x % 2);
}
bool run() {
  int *data = counting(16), *out = unwritten(32);
  pick<<<1, 32>>>(true, {1, data, {0, 1, 2}}, {-3, data + 8, {3, 4}}, 100, out);
  return holds(out, 32, [](int i) { return 100 * (i % 3 + 2) + 8 + i % 2; });
}
}
CORRECT(structs_as_parameters)
