// Kernels that stop themselves, and errors that the host ignores. suite.cuh says how to read this.
#include <assert.h>

#include "suite.cuh"

namespace device_assert {
__global__ void embed(const int* tokens, int* out, int vocabulary) {
  assert(tokens[threadIdx.x] < vocabulary);  // finds crash
  out[threadIdx.x] = tokens[threadIdx.x];
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  embed<<<1, 32>>>(counting(32), out, fault ? 31 : 32);
  return holds(out, 32, [](int i) { return i; });
}
}
FAULT(device_assert)

namespace trap {
__global__ void check(const int* in, int* out, int limit) {
  if (in[threadIdx.x] >= limit) __trap();  // finds crash
  out[threadIdx.x] = 1;
}
template <bool fault>
bool run() {
  int* out = unwritten(32);
  check<<<1, 32>>>(counting(32), out, fault ? 31 : 32);
  return is(out, 1);
}
}
FAULT(trap)

// The results of these two are right by luck, so only the ignored error shows the fault.
namespace unchecked_launch_of_too_many_threads {
__global__ void clear(int* out) { out[blockIdx.x * blockDim.x + threadIdx.x] = 0; }
template <bool fault>
bool run() {
  int* out = zeros(2048);
  clear<<<fault ? 1 : 2, fault ? 2048 : 1024>>>(out);  // finds crash
  return is(out, 0);
}
}
FAULT(unchecked_launch_of_too_many_threads)

namespace unchecked_launch_without_opting_in {
__global__ void clear(int* out) {
  extern __shared__ int large[];
  large[16000 + threadIdx.x] = 0;
  __syncthreads();
  out[threadIdx.x] = large[16031 - threadIdx.x];
}
template <bool fault>
bool run() {
  int* out = zeros(32);
  if (!fault) cudaFuncSetAttribute(clear, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
  clear<<<1, 32, 65536>>>(out);  // finds crash
  return is(out, 0);
}
}
FAULT(unchecked_launch_without_opting_in)

namespace unchecked_launch_of_an_empty_grid {
__global__ void clear(int* out, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = 0;
}
template <bool fault>
bool run() {
  int *out = zeros(20), n = 20;
  clear<<<fault ? n / 32 : (n + 31) / 32, 32>>>(out, n);  // finds crash
  return is(out, 0);
}
}
FAULT(unchecked_launch_of_an_empty_grid)

namespace unchecked_copy_past_the_end {
template <bool fault>
bool run() {
  int host[64] = {}, *data = zeros(32);
  cudaMemcpy(data, host, fault ? sizeof host : 32 * sizeof(int), cudaMemcpyHostToDevice);  // finds out_of_bounds
  return is(data, 0);
}
}
FAULT(unchecked_copy_past_the_end)

namespace unchecked_second_free {
template <bool fault>
bool run() {
  int *first = zeros(32), *second = zeros(32);
  cudaFree(first);
  cudaFree(fault ? first : second);  // finds crash
  return true;
}
}
FAULT(unchecked_second_free)
