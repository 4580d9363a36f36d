// A little of everything that the compiler writes around instructions.
#include <cuda_fp16.h>

__device__ int table[3][2] = {{1, 2}, {3}};
__device__ int* row = &table[1][0];
__managed__ float managed = 2;
struct __attribute__((packed)) Packed { char tag; int* pointer; };
__device__ Packed packed = {1, &table[0][1]};
__device__ __noinline__ float twice(float x) { return 2 * x; }
__device__ float (*chosen)(float) = twice;

__device__ __forceinline__ float inner(const __half* x) { return float(hexp(x[0])); }
__device__ __forceinline__ float outer(const __half* x) { return inner(x) * inner(x + 1); }

namespace rows {
template <bool INCLUSIVE>
__global__ void __launch_bounds__(128)
scan(const __half* __restrict__ x,  // (a comment, with a comma)
     float out[], unsigned int, int n = 1 + 2) {
  __shared__ float partial[4];
  partial[threadIdx.x] = outer(x);
  __syncthreads();
  out[0] = chosen(partial[n]) + managed + *row + *packed.pointer;
}
template __global__ void scan<true>(const __half*, float*, unsigned, int);
}

#define BOTH float *a, float *b
extern "C" __global__ void hidden(BOTH, int n) { a[n] = b[n]; }
