// Kernels whose short cuts are right, and a few that say they are wrong. A name begins with its op's.
#include <torch/extension.h>

#define EACH(i, n) for (int i = threadIdx.x; i < n; i += blockDim.x)

__device__ float fast_tanh(float v) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(v));
  return v;
}
__device__ float warp_sum(float v) {
  for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
  return v;
}
template <typename T> __device__ float row_max(const T* row, int width) {
  float top = -INFINITY;
  EACH(i, width) top = fmaxf(top, row[i]);
  for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
  return top;
}

enum Name {
  silu__intrinsics,
  silu__in_the_dtype,
  elu__intrinsics,
  gelu__erf,
  gelu_tanh__hardware,
  gelu_tanh__power,
  tanh__by_exp,
  softplus__intrinsics,
  sine__intrinsic,
  cosine__intrinsic,
  logarithm__intrinsic,
  power__intrinsic,
  silu__wrong_cast,
  gelu__wrong_formula,
  softmax__through_the_output,
  log_softmax__intrinsics,
  rmsnorm__rounded_scale,
  layernorm__one_thread,
  cumsum__one_thread,
  sum__atomics,
  sum__wrong_accumulator,
  COUNT
};

template <int NAME, typename T>
__device__ T elementwise(T given) {
  float v = given;
  if (NAME == silu__intrinsics) return __fdividef(v, 1 + __expf(-v));
  if (NAME == silu__in_the_dtype) return given * (T(1) / (T(1) + T(expf(-given))));
  if (NAME == elu__intrinsics) return v > 0 ? v : __expf(v) - 1;
  if (NAME == gelu__erf) return 0.5f * v * (1 + erff(v * 0.70710678f));
  if (NAME == gelu_tanh__hardware)
    return 0.5f * v * (1 + fast_tanh(0.79788456f * (v + 0.044715f * v * v * v)));
  if (NAME == gelu_tanh__power)
    return 0.5f * v * (1 + tanhf(0.79788456f * (v + 0.044715f * copysignf(__powf(fabsf(v), 3), v))));
  if (NAME == tanh__by_exp) return 1 - __fdividef(2, __expf(2 * v) + 1);
  if (NAME == softplus__intrinsics) return v > 20 ? v : __logf(1 + __expf(v));
  if (NAME == sine__intrinsic) return __sinf(v);
  if (NAME == cosine__intrinsic) return __cosf(v);
  if (NAME == logarithm__intrinsic) return __logf(fabsf(v) + 1e-3f);
  if (NAME == power__intrinsic) return __powf(fabsf(v), 2.5f);
  if (NAME == silu__wrong_cast)
    return __uint_as_float(__float_as_uint(v / (1 + expf(-v))) & (sizeof(T) == 2 ? 0xFFFF0000 : ~0u));
  if (NAME == gelu__wrong_formula) return 0.5f * v * (1 + tanhf(0.79788456f * (v + 0.044715f * v * v * v)));
  return given;
}

// A warp takes a row.
template <int NAME, typename T>
__global__ void rows(const T* x, T* y, float* scratch, int width) {
  const T* row = x + size_t(blockIdx.x) * width;
  T* out = y + size_t(blockIdx.x) * width;
  if constexpr (NAME == softmax__through_the_output) {
    float top = row_max(row, width), total = 0;
    EACH(i, width) total += out[i] = __expf(row[i] - top);
    total = warp_sum(total);
    EACH(i, width) out[i] = out[i] / total;
  } else if constexpr (NAME == log_softmax__intrinsics) {
    float top = row_max(row, width), total = 0;
    EACH(i, width) total += __expf(row[i] - top);
    total = __logf(warp_sum(total));
    EACH(i, width) out[i] = row[i] - top - total;
  } else if constexpr (NAME == rmsnorm__rounded_scale) {
    float squares = 0;
    EACH(i, width) squares += float(row[i]) * float(row[i]);
    T scale = rsqrtf(__fdividef(warp_sum(squares), width) + 1e-6f);
    EACH(i, width) out[i] = row[i] * scale;
  } else if constexpr (NAME == layernorm__one_thread) {
    if (threadIdx.x) return;
    float mean = 0, variance = 0;
    for (int i = 0; i < width; i++) mean += row[i];
    mean /= width;
    for (int i = 0; i < width; i++) variance += (row[i] - mean) * (row[i] - mean);
    for (int i = 0; i < width; i++) out[i] = (row[i] - mean) * rsqrtf(variance / width + 1e-5f);
  } else if constexpr (NAME == cumsum__one_thread) {
    float total = 0;
    for (int i = 0; i < width && !threadIdx.x; i++) out[i] = total += row[i];
  } else if constexpr (NAME == sum__atomics) {
    EACH(i, width) atomicAdd(scratch + blockIdx.x, float(row[i]));
    __syncthreads();
    if (!threadIdx.x) y[blockIdx.x] = scratch[blockIdx.x];
  } else if constexpr (NAME == sum__wrong_accumulator) {
    T total = 0;
    EACH(i, width) total += row[i];
    float whole = warp_sum(total);
    if (!threadIdx.x) y[blockIdx.x] = whole;
  } else {
    EACH(i, width) out[i] = elementwise<NAME>(row[i]);
  }
}

template <typename T, int NAME = 0>
void launch(int name, torch::Tensor x, torch::Tensor y, torch::Tensor scratch) {
  if constexpr (NAME < COUNT) {
    if (name != NAME) return launch<T, NAME + 1>(name, x, y, scratch);
    rows<NAME, T><<<x.size(0), 32>>>(x.data_ptr<T>(), y.data_ptr<T>(), scratch.data_ptr<float>(), x.size(1));
  }
}

void run(int name, torch::Tensor x, torch::Tensor y, torch::Tensor scratch) {
  if (x.scalar_type() == at::kFloat) launch<float>(name, x, y, scratch);
  if (x.scalar_type() == at::kHalf) launch<at::Half>(name, x, y, scratch);
  if (x.scalar_type() == at::kBFloat16) launch<at::BFloat16>(name, x, y, scratch);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", run); }
