// Each line that should be reported ends in the role of its narrowing. `stored` marks a last cast.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <mma.h>

using namespace nvcuda;
using bf16 = __nv_bfloat16;
#define KERNEL extern "C" __global__ void
#define EACH(i, n) for (int i = threadIdx.x; i < n; i += blockDim.x)

KERNEL all_float(const float* x, float* y, int n) {
  EACH(i, n) y[i] = expf(x[i]) + powf(x[i], 1.7f) + erfcf(x[i]) + sinf(x[i]) + tanhf(x[i]) + (n >> 16);
}

KERNEL one_last_cast(const __half* x, __half* y, long n) {
  __shared__ float parts[32];
  float total = 0;
  EACH(i, n) total += __expf(float(x[blockIdx.x * n + i]));
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  parts[threadIdx.x / 32] = total;
  __syncthreads();
  EACH(i, n) y[blockIdx.x * n + i] = __half(float(x[blockIdx.x * n + i]) / parts[0]);  // stored float16
}

KERNEL one_last_cast_of_bfloat16(const bf16* x, bf16* y, int n) {
  EACH(i, n) y[i] = bf16(float(x[i]) * 1.1f);  // stored bfloat16
}

KERNEL in_place(__half* x, int n) {
  EACH(i, n) x[i] = __half(float(x[i]) * 1.1f);  // stored float16
}

KERNEL packed(const uint4* x, uint4* y) {
  uint4 word = x[threadIdx.x];
  float2 pair = __half22float2(reinterpret_cast<const __half2&>(word.x));
  __half2 result = __floats2half2_rn(pair.x * 1.1f, pair.y * 1.2f);  // stored float16
  y[threadIdx.x] = make_uint4(reinterpret_cast<unsigned&>(result), 0, 0, 0);
}

KERNEL staged_for_the_store(const float* x, __half* y) {
  __shared__ __half tile[128];
  tile[threadIdx.x] = __half(x[threadIdx.x]);  // stored float16
  __syncthreads();
  y[threadIdx.x] = tile[127 - threadIdx.x];
}

KERNEL only_chooses(const __half* x, __half* y, int n) {
  float top = -INFINITY;
  EACH(i, n) top = fmaxf(top, fabsf(float(x[i])));
  y[threadIdx.x] = __half(top);
}

KERNEL exact_constant(const __half* x, __half* y) {
  float half_of_it = float(x[threadIdx.x]) * float(__float2half(0.5f));
  y[threadIdx.x] = __half(half_of_it);  // stored float16
}

KERNEL rounded_constant(const __half* x, __half* y) {
  __half tenth = __float2half(0.1f);  // intermediate float16
  y[threadIdx.x] = __hmul(x[threadIdx.x], tenth);  // stored float16
}

KERNEL rounded_argument(const float* x, float* y, __half scale) {  // intermediate float16
  y[threadIdx.x] = x[threadIdx.x] * float(scale);
}

KERNEL round_trip(const float* x, float* y) {
  y[threadIdx.x] = float(bf16(x[threadIdx.x])) * 1.1f;  // intermediate bfloat16
}

KERNEL through_fp8(const float* x, float* y) {
  y[threadIdx.x] = float(__nv_fp8_e4m3(x[threadIdx.x])) * 1.1f;  // intermediate float8_e4m3fn
}

KERNEL by_hand(const float* x, float* y) {
  unsigned bits = __float_as_uint(x[threadIdx.x] * 1.1f);
  bits = (bits + 0x7FFF) & 0xFFFF0000;  // intermediate bfloat16
  y[threadIdx.x] = __uint_as_float(bits) * 1.2f;
}

KERNEL formula_in_a_loop(const __half* x, const __half* bias, __half* y, int n) {
  EACH(i, n) {
    __half value = x[i];
    value = value + bias[i];  // intermediate float16
    value = value + bias[0];  // stored float16
    y[i] = value;
  }
}

KERNEL formula_on_a_reused_tile(const __half* x, const __half* bias, float* y, int n) {
  __shared__ __half tile[128];
  for (int i = 0; i < n; i++) {
    tile[127 - threadIdx.x] = x[i];
    __syncthreads();
    tile[threadIdx.x] += bias[i];  // intermediate float16
    __syncthreads();
    y[i] = float(tile[threadIdx.x ^ 1]) * 1.1f;
    __syncthreads();
  }
}

KERNEL through_shared(const float* x, float* y) {
  extern __shared__ __half dynamic[];
  dynamic[threadIdx.x] = __half(x[threadIdx.x]);  // intermediate float16
  __syncthreads();
  y[threadIdx.x] = float(dynamic[threadIdx.x ^ 1]) * 1.1f;
}

KERNEL through_local(const float* x, float* y, int n) {
  __half kept[64];
  for (int i = 0; i < n; i++) kept[i] = __half(x[i]);  // intermediate float16
  y[threadIdx.x] = float(kept[threadIdx.x]) * 1.1f;
}

KERNEL through_a_shuffle(const float* x, float* y) {
  __half mine = __half(x[threadIdx.x]);  // intermediate float16
  y[threadIdx.x] = float(__shfl_xor_sync(~0u, mine, 1)) * 1.1f;
}

KERNEL through_the_output(const float* x, __half* y, float* z, int n) {
  EACH(i, n) y[i] = __half(__expf(x[i]));  // stored float16
  __syncthreads();
  EACH(i, n) z[i] = float(y[i]) * 1.1f;
}

__device__ __noinline__ float scaled(__half value) { return float(value) * 1.1f; }
KERNEL through_a_call(const float* x, float* y) {
  y[threadIdx.x] = scaled(__half(x[threadIdx.x]));  // intermediate float16
}

__device__ float (*chosen)(__half) = scaled;
KERNEL through_a_pointer(const float* x, float* y) {
  y[threadIdx.x] = chosen(__half(x[threadIdx.x]));  // intermediate float16
}

KERNEL loop_sum(const __half* x, __half* y, int n) {
  __half total = 0;
  EACH(i, n) total += x[i];  // looped float16
  y[threadIdx.x] = total;
}

KERNEL loop_sum_of_bfloat16(const bf16* x, bf16* y, int n) {
  bf16 total = 0;
  EACH(i, n) total += x[i] * x[i];  // looped bfloat16
  y[threadIdx.x] = total;
}

KERNEL loop_sum_by_round_trips(const __half* x, float* y, int n, bool rounds) {
  float total = 0;
  EACH(i, n) {
    total += float(x[i]);
    if (rounds) total = float(__half(total));  // looped float16
  }
  y[threadIdx.x] = total;
}

KERNEL loop_sum_in_the_output(const __half* x, __half* y, int n) {
  __half* mine = y + threadIdx.x;
  for (int i = 0; i < n; i++) *mine = __hfma(x[i], x[i], *mine);  // looped float16
}

KERNEL unrolled_sum(const __half2* x, __half2* y) {
  __half2 total = x[0];
#pragma unroll
  for (int i = 1; i < 32; i++) total = __hadd2(total, x[i]);  // accumulator float16
  y[0] = total;
}

KERNEL iteration(const float* x, float* y, int n) {
  float root = 1;
  for (int i = 0; i < n; i++) root = float(__half(root + root * (x[0] - root * root)));  // intermediate float16
  y[0] = root;
}

KERNEL shuffle_tree(const __half* x, __half* y) {
  __half total = x[threadIdx.x];
  for (int step = 16; step; step /= 2) total += __shfl_down_sync(~0u, total, step);  // tree float16
  y[threadIdx.x] = total;
}

KERNEL shared_tree(const __half* x, __half* y) {
  __shared__ __half parts[256];
  __half* mine = parts + threadIdx.x;
  *mine = x[threadIdx.x];
  for (int step = blockDim.x / 2; step; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) *mine += mine[step];  // tree float16
  }
  y[0] = parts[0];
}

KERNEL atomic_sum(const float* x, __half* y) {
  atomicAdd(y, __half(x[threadIdx.x]));  // accumulator float16
}

KERNEL approximate(const float* x, float* y) {
  asm("tanh.approx.f32 %0, %1;" : "=f"(y[0]) : "f"(x[0]));  // approximation float16
}

template <typename Total>
using Totals = wmma::fragment<wmma::accumulator, 16, 16, 16, Total>;
using Left = wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major>;
using Right = wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::row_major>;

KERNEL narrowed_operand(const float* x, const __half* w, float* y) {
  __shared__ __half tile[256];
  EACH(i, 256) tile[i] = __half(x[i]);  // dot_operand float16
  __syncthreads();
  Left a;
  Right b;
  Totals<float> c;
  wmma::fill_fragment(c, 0.0f);
  wmma::load_matrix_sync(a, tile, 16);
  wmma::load_matrix_sync(b, w, 16);
  wmma::mma_sync(c, a, b, c);
  wmma::store_matrix_sync(y, c, 16, wmma::mem_row_major);
}

KERNEL half_product(const unsigned* x, unsigned* y) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %2}, {%2}, {%0, %1};"
      : "+r"(y[0]), "+r"(y[1]) : "r"(x[0]));  // accumulator float16
}

KERNEL tf32_product(const unsigned* x, float* y) {
  asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %4}, {%4}, {%0, %1, %2, %3};"
      : "+f"(y[0]), "+f"(y[1]), "+f"(y[2]), "+f"(y[3]) : "r"(x[0]));  // dot_operand tf32
}
