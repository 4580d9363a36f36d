// Faults around the tensor cores. suite.cuh says how to read this.
#include <mma.h>

#include "suite.cuh"

using namespace nvcuda::wmma;
using Left = fragment<matrix_a, 16, 16, 16, half, row_major>;
using Right = fragment<matrix_b, 16, 16, 16, half, col_major>;
using Sums = fragment<accumulator, 16, 16, 16, float>;

namespace fragment_stored_over_the_edge {
__global__ void clear(float* out) {
  Sums sums;
  fill_fragment(sums, 1);
  store_matrix_sync(out + 256 * blockIdx.x, sums, 16, mem_row_major);  // finds out_of_bounds
}
template <bool fault>
bool run() {
  float* out = unwritten<float>((fault ? 30 : 32) * 16);
  clear<<<2, 32>>>(out);
  return holds(out, 30 * 16, [](int) { return 1; });
}
}
FAULT(fragment_stored_over_the_edge)

// Unwritten rows would be harmless, since their results are not used. Unwritten columns are not.
namespace depth_not_padded_with_zeros {
template <bool fault>
__global__ void gram(float* out, int rows, int depth) {
  __shared__ __align__(32) half tile[16][16];
  __shared__ __align__(32) float result[16][16];
  for (int i = threadIdx.x; i < 16 * rows; i += 32)
    if (!fault || i % 16 < depth) tile[i / 16][i % 16] = i % 16 < depth;
  __syncwarp();
  Left left;
  Right right;
  Sums sums;
  load_matrix_sync(left, tile[0], 16);  // finds uninitialised_read
  load_matrix_sync(right, tile[0], 16);  // finds uninitialised_read
  fill_fragment(sums, 0);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(result[0], sums, 16, mem_row_major);
  __syncwarp();
  if (threadIdx.x < rows * rows) out[threadIdx.x] = result[threadIdx.x / rows][threadIdx.x % rows];  // finds uninitialised_read
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(25);
  gram<fault><<<1, 32>>>(out, 5, 15);
  return holds(out, 25, [](int) { return 15; });
}
}
FAULT(depth_not_padded_with_zeros)

namespace fragment_loaded_before_the_barrier {
template <bool fault>
__global__ void load(float* out) {
  __shared__ __align__(32) float tile[256];
  tile[threadIdx.x] = threadIdx.x;  // finds race of tile
  if (!fault) __syncthreads();
  if (threadIdx.x < 224) return;
  Sums sums;
  load_matrix_sync(sums, tile, 16, mem_row_major);  // finds race of tile
  store_matrix_sync(out, sums, 16, mem_row_major);
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(256);
  load<fault><<<1, 256>>>(out);
  return holds(out, 256, [](int i) { return i; });
}
}
FAULT(fragment_loaded_before_the_barrier)

namespace ldmatrix_rows_padded_by_four {
__global__ void load(int* out, int stride) {
  __shared__ __align__(16) short tile[8 * 16];
  for (int i = threadIdx.x; i < 8 * 16; i += 32) tile[i] = i / stride;
  __syncwarp();
  unsigned row = __cvta_generic_to_shared(tile + threadIdx.x % 8 * stride), pair;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(pair) : "r"(row) : "memory");  // finds crash
  out[threadIdx.x] = pair & 0xFFFF;
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  load<<<1, 32>>>(out, fault ? 12 : 16);
  return holds(out, 32, [](int i) { return i / 4; });
}
}
FAULT(ldmatrix_rows_padded_by_four)

namespace product_by_half_a_warp {
__global__ void gram(const half* in, float* out, int n) {
  if (threadIdx.x >= n) return;
  Left left;
  Right right;
  Sums sums;
  load_matrix_sync(left, in, 16);
  load_matrix_sync(right, in, 16);
  fill_fragment(sums, 0);
  mma_sync(sums, left, right, sums);  // finds uninitialised_read
  store_matrix_sync(out, sums, 16, mem_row_major);
}
template <bool fault>
bool run() {
  float* out = counting<float>(256);
  gram<<<1, 32>>>(zeros<half>(256), out, fault ? 16 : 32);
  return holds(out, 256, [](int) { return 0; });
}
}
HANG(product_by_half_a_warp)

// A GPU does not stop here. It drops the last bit of the stride, and reads other elements.
namespace fragment_from_rows_of_odd_length {
__global__ void gram(const half* in, float* out, int stride) {
  Left left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  Sums sums;
  fill_fragment(left, 1);
  load_matrix_sync(right, in, stride);  // finds crash
  fill_fragment(sums, 1);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(out, sums, 16, mem_row_major);
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(256);
  gram<<<1, 32>>>(zeros<half>(16 * 24), out, fault ? 17 : 24);
  return holds(out, 256, [](int) { return 1; });
}
}
FAULT(fragment_from_rows_of_odd_length)

namespace fragment_from_a_tile_padded_by_two {
template <int stride>
__global__ void gram(float* out) {
  __shared__ __align__(32) half tile[16 * stride];
  for (int i = threadIdx.x; i < 16 * stride; i += 32) tile[i] = 1;
  __syncwarp();
  Left left;
  Right right;
  Sums sums;
  load_matrix_sync(left, tile, stride);  // finds crash
  fill_fragment(right, 1);
  fill_fragment(sums, 0);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(out, sums, 16, mem_row_major);
}
template <bool fault>
bool run() {
  float* out = unwritten<float>(256);
  gram<fault ? 18 : 24><<<1, 32>>>(out);
  return holds(out, 256, [](int) { return 16; });
}
}
FAULT(fragment_from_a_tile_padded_by_two)
