// What the kernels need from torch's headers, which take nvcc most of a minute to read.
#undef __CUDA_NO_HALF_CONVERSIONS__
#undef __CUDA_NO_BFLOAT16_CONVERSIONS__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>

#define C10_WARP_SIZE 32
#define WARP_SHFL_DOWN(value, offset) __shfl_down_sync(0xffffffff, value, offset)

__device__ inline float max_propagate_nan(float a, float b) { return a != a || a > b ? a : b; }

// Like torch's half types, it converts to and from float alone, so that mixed arithmetic is not ambiguous.
template <typename Stored>
struct Narrow {
  Stored stored;
  __device__ Narrow(float value) : stored(value) {}
  __device__ operator float() const { return stored; }
};

using float32 = float;
using float16 = Narrow<__half>;
using bfloat16 = Narrow<__nv_bfloat16>;
