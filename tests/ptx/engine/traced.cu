// Kernels whose traces test_tracing.py reads. It finds lines by their text.
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>

extern "C" __global__ void padded(const float* x, float* y, int n, float scale) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float v = 0.f;
  if (i < n)  // pads
    v = x[i];  // fetches
  y[i] = 2.5f / (v * scale);
}

extern "C" __global__ void row_sums(const float* x, float* y, int width) {
  __shared__ float partial[2];
  float sum = 0.f;
#pragma unroll 1
  for (int i = threadIdx.x; i < width; i += 64)  // trips
    sum += x[blockIdx.x * width + i];
  for (int lanes = 16; lanes > 0; lanes /= 2)
    sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) y[blockIdx.x] = fmaxf(partial[0], partial[1]);
}

extern "C" __global__ void repeats(const float* x, float* y, int n) {
  float total = 1.f;
#pragma unroll 1
  for (int k = 0; k < n; ++k) total *= x[k];
  *y = total;
}

extern "C" __global__ void stops_short(const float* x, float* y, float* z, int n) {
  int i = threadIdx.x;
  z[i] = 1.f;
  if (i < n - 1)  // short
    y[i] = x[i];
}

extern "C" __global__ void two_ways(float* y, float* z, int* flags, int way) {
  float* either = way == 1 ? y : z;
  either[threadIdx.x] = 1.f;
  if (way == 2) y[threadIdx.x + 32] = 2.f;
  if (way == 3) atomicAdd(y + 63, 3.f);
  flags[threadIdx.x] = way;
}

extern "C" __global__ void gathers(const float* x, const int* indices, float* y) {
  y[threadIdx.x] = x[indices[threadIdx.x]];
}

extern "C" __global__ void races(int* y) {
  __shared__ int slots[64];
  slots[threadIdx.x] = threadIdx.x;
  y[threadIdx.x] = slots[63 - threadIdx.x];
}

extern "C" __global__ void goes_round(int* y, int n) {
  if (threadIdx.x < n)
    __syncthreads();  // skipped
  y[threadIdx.x] = 1;
}

extern "C" __global__ void tests_unwritten(const int* x, int* y) {
  if (x[threadIdx.x] > 3)  // undefined
    y[threadIdx.x] = 1;
}

extern "C" __global__ void halves(const int4* x, int4* y) {
  int4 eight = x[threadIdx.x];
  half2* pairs = reinterpret_cast<half2*>(&eight);
  pairs[0] = __hmul2(pairs[0], pairs[1]);
  pairs[1] = __lowhigh2highlow(pairs[1]);
  pairs[2] = __floats2half2_rn(__high2float(pairs[3]), __low2float(pairs[2]) + 1.f);
  pairs[3] = __hadd2(pairs[3], pairs[3]);
  y[threadIdx.x] = eight;
}

// Its mangled name is all that says what it moves.
__global__ void reverses(const float* x, float* y) {
  __shared__ float tile[32];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = tile[31 - threadIdx.x];
}

struct Pair {
  float first, second;
};

__device__ __noinline__ float power(Pair pair, int times) {
  return times ? pair.first * power(pair, times - 1) : pair.second;
}

extern "C" __global__ void calls(const float* x, float* y, int pick) {
  float own[8];
  for (int k = 0; k < 8; ++k) own[(k + pick) % 8] = x[8 * threadIdx.x + k];
  y[threadIdx.x] = power({own[pick], own[(pick + 3) % 8]}, 2);
}

extern "C" __global__ void counts(const float* x, float* total, int* votes) {
  atomicAdd(total, x[threadIdx.x]);
  votes[threadIdx.x] = __any_sync(~0u, x[threadIdx.x] > 30.f);
}

extern "C" __global__ void borders(const float* x, float* y, int n) {
  int i = threadIdx.x - 1;
  float v = -1.f;
  if (i >= 2 && i < n && x[i] < 20.f)  // three tests
    v = sqrtf(x[i + 1]);
  y[threadIdx.x] = v;
}

extern "C" __global__ void activates(const float* x, float* y, long n) {
  y[0] = 1.f + expf(x[0]);
  y[1] = expf(x[1]);
  y[2] = tanhf(x[2]);
  y[3] = int(n / 3);
}

extern "C" __global__ void multiplies(const half* a, const half* b, float* c) {
  using namespace nvcuda::wmma;
  __shared__ __align__(32) half tile[256];
  __pipeline_memcpy_async(tile + 8 * threadIdx.x, b + 8 * threadIdx.x, 16);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0.f);
  load_matrix_sync(left, a, 16);
  load_matrix_sync(right, tile, 16);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(c, sums, 16, mem_row_major);
}
