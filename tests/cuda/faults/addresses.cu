// Accesses to the wrong place. suite.cuh says how to read this.
#include "suite.cuh"

namespace write_past_the_end {
template <bool fault>
__global__ void twice(const int* in, int* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (fault ? i <= n : i < n) out[i] = 2 * in[i];  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int* out = unwritten(100);
  twice<fault><<<2, 64>>>(counting(128), out, 100);
  return holds(out, 100, [](int i) { return 2 * i; });
}
}
FAULT(write_past_the_end)

namespace read_before_the_start {
template <bool fault>
__global__ void difference(const int* in, int* out) {
  int i = threadIdx.x;
  int left = fault || i > 0 ? in[i - 1] : 0;  // finds out_of_bounds
  out[i] = in[i] - left;
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  difference<fault><<<1, 64>>>(counting(64), out);
  return holds(out, 64, [](int i) { return i > 0; });
}
}
FAULT(read_before_the_start)

namespace vector_load_over_the_tail {
template <bool fault>
__global__ void copy(const int* in, int* out, int n) {
  int i = 4 * threadIdx.x;
  if (fault ? i < n : i + 3 < n) {
    *reinterpret_cast<int4*>(out + i) = *reinterpret_cast<const int4*>(in + i);  // finds out_of_bounds
  } else {
    for (; i < n; i++) out[i] = in[i];
  }
}
template <bool fault>
bool run() {
  int* out = unwritten(128);
  copy<fault><<<1, 32>>>(counting(102), out, 102);
  return holds(out, 102, [](int i) { return i; });
}
}
FAULT(vector_load_over_the_tail)

namespace overrun_into_another_allocation {
__global__ void mark(int* table, long long index) {
  table[index] = 7;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int *table = zeros(128), *neighbour = zeros(128);
  mark<<<1, 1>>>(table, fault ? neighbour - table : 0);
  return is(table, 7) && is(neighbour, 0);
}
}
FAULT(overrun_into_another_allocation)

namespace overrun_through_a_table_of_pointers {
__global__ void fill(int* const* rows, int width) {
  if (threadIdx.x < width) rows[blockIdx.x][threadIdx.x] = 1;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int *host[] = {unwritten(48), unwritten(fault ? 40 : 48)}, **rows = unwritten<int*>(2);
  cudaMemcpy(rows, host, sizeof host, cudaMemcpyHostToDevice);
  fill<<<2, 64>>>(rows, 48);
  return holds(host[1], 40, [](int) { return 1; });
}
}
FAULT(overrun_through_a_table_of_pointers)

namespace atomic_past_the_last_bin {
template <bool fault>
__global__ void histogram(const int* in, int* bins, int largest) {
  int bin = in[threadIdx.x] * 8 / (fault ? largest : largest + 1);
  atomicAdd(&bins[bin], 1);  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int* bins = zeros(8);
  histogram<fault><<<1, 64>>>(counting(64), bins, 63);
  return holds(bins, 8, [](int) { return 8; });
}
}
FAULT(atomic_past_the_last_bin)

namespace device_array_overrun {
__device__ int counts[32], totals[32];
__global__ void tally(int* out, int n) {
  if (threadIdx.x < n) counts[threadIdx.x] = 1;  // finds out_of_bounds of counts
  __syncthreads();
  if (threadIdx.x == 0) *out = counts[5] + totals[0]++;
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  tally<<<1, 64>>>(out, fault ? 33 : 32);
  return is(out, 1);
}
}
FAULT(device_array_overrun)

namespace constant_array_overrun {
__constant__ int weights[3] = {1, 2, 1};
__global__ void weigh(int* out, int taps) {
  out[threadIdx.x] = weights[threadIdx.x % taps];  // finds out_of_bounds of weights
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  weigh<<<1, 32>>>(out, fault ? 4 : 3);
  return holds(out, 32, [](int i) { return 1 + (i % 3 == 1); });
}
}
FAULT(constant_array_overrun)

namespace shared_halo_overrun {
template <bool fault>
__global__ void pairs(const int* in, int* out) {
  __shared__ int tile[fault ? 64 : 65];
  for (int i = threadIdx.x; i <= blockDim.x; i += blockDim.x) tile[i] = in[i];  // finds out_of_bounds of tile
  __syncthreads();
  out[threadIdx.x] = tile[threadIdx.x] + tile[threadIdx.x + 1];
}
template <bool fault>
bool run() {
  int* out = unwritten(64);
  pairs<fault><<<1, 64>>>(counting(65), out);
  return holds(out, 64, [](int i) { return 2 * i + 1; });
}
}
FAULT(shared_halo_overrun)

namespace shared_array_into_the_next {
template <bool fault>
__global__ void rotate(const int* in, int* out) {
  __shared__ int keys[32], values[32];
  int i = threadIdx.x;
  keys[i] = in[i];
  values[i] = 100 + in[i];
  __syncthreads();
  int key = keys[fault ? i + 1 : (i + 1) % 32];  // finds out_of_bounds of keys
  out[i] = key + values[31 - i];
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  rotate<fault><<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return (i + 1) % 32 + 131 - i; });
}
}
FAULT(shared_array_into_the_next)

namespace dynamic_shared_sized_in_elements {
__global__ void reverse(int* data) {
  extern __shared__ int staged[];
  staged[threadIdx.x] = data[threadIdx.x];  // finds out_of_bounds
  __syncthreads();
  data[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}
template <bool fault>
bool run() {
  int* data = counting(128);
  reverse<<<1, 128, fault ? 128 : 128 * sizeof(int)>>>(data);
  return holds(data, 128, [](int i) { return 127 - i; });
}
}
FAULT(dynamic_shared_sized_in_elements)

namespace shared_overrun_in_a_callee {
__device__ __noinline__ void clear(int* row, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) row[i] = 0;  // finds out_of_bounds
}
__global__ void both(int* out, int n) {
  __shared__ int low[40], high[40];
  clear(low, n);
  __syncthreads();
  clear(high, 40);
  __syncthreads();
  out[threadIdx.x] = low[threadIdx.x] + high[threadIdx.x];
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  both<<<1, 32>>>(out, fault ? 41 : 40);
  return holds(out, 32, [](int) { return 0; });
}
}
FAULT(shared_overrun_in_a_callee)

namespace local_array_overrun {
__global__ void pick(const int* in, int* out, int k) {
  int best[8];
#pragma unroll 1
  for (int i = 0; i < k; i++) best[i] = in[i] + threadIdx.x;  // finds out_of_bounds
  out[threadIdx.x] = best[in[threadIdx.x] % 8];
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  pick<<<1, 32>>>(counting(32), out, fault ? 9 : 8);
  return holds(out, 32, [](int i) { return i % 8 + i; });
}
}
FAULT(local_array_overrun)

namespace local_array_into_the_next {
__global__ void look_up(const int* in, int* out, int period) {
  int squares[8], cubes[8];
  for (int i = 0; i < 8; i++) squares[i] = in[i] * in[i], cubes[i] = in[i] * in[i] * in[i];
  int square = squares[threadIdx.x % period];  // finds out_of_bounds
  out[threadIdx.x] = square + cubes[in[threadIdx.x] % 2];
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  look_up<<<1, 32>>>(counting(32), out, fault ? 9 : 8);
  return holds(out, 32, [](int i) { return (i % 8) * (i % 8) + i % 2; });
}
}
FAULT(local_array_into_the_next)

namespace misaligned_vector {
__global__ void copy(const float* in, float4* out) {
  out[threadIdx.x] = reinterpret_cast<const float4*>(in)[threadIdx.x];  // finds crash
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(128);
  int skip = fault ? 2 : 4;
  copy<<<1, 32>>>(counting<float>(132) + skip, reinterpret_cast<float4*>(out));
  return holds(out, 128, [=](int i) { return i + skip; });
}
}
FAULT(misaligned_vector)

namespace misaligned_shared_partition {
__global__ void carve(int* out, int flags) {
  extern __shared__ __align__(8) char pool[];
  double* sums = reinterpret_cast<double*>(pool + flags * sizeof(int));
  sums[threadIdx.x] = threadIdx.x;  // finds crash
  __syncthreads();
  out[threadIdx.x] = sums[31 - threadIdx.x];
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  carve<<<1, 32, 512>>>(out, fault ? 3 : 4);
  return holds(out, 32, [](int i) { return 31 - i; });
}
}
FAULT(misaligned_shared_partition)

namespace use_after_free {
__global__ void copy(const int* in, int* out) {
  out[threadIdx.x] = in[threadIdx.x];  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int *in = counting(32), *out = unwritten(32);
  if (fault) cudaFree(in);
  copy<<<1, 32>>>(in, out);
  return holds(out, 32, [](int i) { return i; });
}
}
FAULT(use_after_free)

namespace stale_pointer_after_regrowth {
__global__ void fill(int* out) {
  out[threadIdx.x] = 1;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int* old = zeros(32);
  cudaFree(old);
  int* grown = zeros(64);  // a GPU gives the same address again
  fill<<<1, 32>>>(fault ? old : grown);
  return is(grown, 1);
}
}
FAULT(stale_pointer_after_regrowth)

namespace null_bias {
template <bool fault>
__global__ void add(int* data, const int* bias) {
  if (fault || bias) data[threadIdx.x] += bias[threadIdx.x];  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int* data = counting(32);
  add<fault><<<1, 32>>>(data, nullptr);
  return holds(data, 32, [](int i) { return i; });
}
}
FAULT(null_bias)

namespace host_pointer {
__global__ void copy(const int* in, int* out) {
  out[threadIdx.x] = in[threadIdx.x];  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int *in = static_cast<int*>(calloc(32, sizeof(int))), *out = unwritten(32);
  if (!fault) cudaMallocHost(&in, 32 * sizeof(int));
  memset(in, 0, 32 * sizeof(int));
  copy<<<1, 32>>>(in, out);
  return holds(out, 32, [](int) { return 0; });
}
}
FAULT(host_pointer)

namespace offset_wraps_in_int32 {
template <bool fault>
__global__ void mark_rows(char* matrix, int stride) {
  int row = threadIdx.x;
  matrix[fault ? row * stride : (long long)row * stride] = 1;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  const size_t stride = 1 << 30;
  char* matrix = unwritten<char>(2 * stride + 1);
  mark_rows<fault><<<1, 3>>>(matrix, stride);
  return is(matrix + 2 * stride, 1);
}
}
FAULT(offset_wraps_in_int32)

// The wrapped offset is inside the allocation, and nothing else touches that byte.
namespace offset_wraps_in_uint32 {
template <bool fault>
__global__ void mark_rows(char* matrix, unsigned stride) {
  matrix[fault ? threadIdx.x * stride : (size_t)threadIdx.x * stride] = 1;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  const size_t stride = (1 << 30) + 16;
  char* matrix = unwritten<char>(4 * stride + 1);
  cudaMemset(matrix + 4 * stride, 0, 1);
  mark_rows<fault><<<1, 5>>>(matrix, stride);
  return is(matrix + 4 * stride, 1);
}
}
FAULT(offset_wraps_in_uint32)

namespace unsigned_index_below_zero {
template <bool fault>
__global__ void shift(const int* in, int* out, unsigned by) {
  unsigned from = threadIdx.x - by;
  out[threadIdx.x] = fault || from < blockDim.x ? in[from] : 0;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  shift<fault><<<1, 32>>>(counting(32), out, 1);
  return holds(out, 32, [](int i) { return i ? i - 1 : 0; });
}
}
FAULT(unsigned_index_below_zero)

namespace device_heap_overrun {
__global__ void list(int* out, int n) {
  int* cells = static_cast<int*>(malloc(8 * sizeof(int)));
  for (int i = 0; i < n; i++) cells[i] = i;  // finds out_of_bounds
  out[threadIdx.x] = cells[threadIdx.x];
  free(cells);
}
template <bool fault>
bool run() {
  int* out = unwritten(4);
  list<<<1, 4>>>(out, fault ? 9 : 8);
  return holds(out, 4, [](int i) { return i; });
}
}
FAULT(device_heap_overrun)

namespace overrun_of_a_pointer_in_a_struct {
struct Pair {
  int *keys, *values;
  int n;
};
__global__ void fill(Pair pair, long long gap) {
  pair.values[threadIdx.x] = pair.n;
  pair.keys[threadIdx.x + gap] = pair.n;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  Pair pair{zeros(128), zeros(128), 3};
  fill<<<1, 32>>>(pair, fault ? pair.values - pair.keys + 64 : 0);
  return is(pair.keys, 3);
}
}
FAULT(overrun_of_a_pointer_in_a_struct)

namespace managed_memory_overrun {
__global__ void fill(int* out, int stride) {
  out[threadIdx.x * stride] = 1;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int* out;
  cudaMallocManaged(&out, 62 * sizeof(int));
  fill<<<1, 32>>>(out, fault ? 2 : 1);
  return cudaDeviceSynchronize() == cudaSuccess && out[30] == 1;
}
}
FAULT(managed_memory_overrun)

namespace parameter_array_overrun {
struct Shape {
  int sizes[4];
};
__global__ void volume(const __grid_constant__ Shape shape, int* out, int rank) {
  int product = 1;
  for (int i = 0; i < rank; i++) product *= shape.sizes[i];  // finds out_of_bounds
  *out = product;
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  volume<<<1, 1>>>({{2, 3, 4, 5}}, out, fault ? 5 : 4);
  return is(out, 120);
}
}
FAULT(parameter_array_overrun)

namespace device_heap_used_after_free {
template <bool fault>
__global__ void keep(int** slot, int* out) {
  int* cell = *slot = static_cast<int*>(malloc(sizeof(int)));
  *cell = 5;
  if (fault) free(cell);
  __syncthreads();
  *out = **slot;  // finds out_of_bounds
}
template <bool fault>
bool run() {
  int* out = unwritten(1);
  keep<fault><<<1, 1>>>(unwritten<int*>(1), out);
  return is(out, 5);
}
}
FAULT(device_heap_used_after_free)
