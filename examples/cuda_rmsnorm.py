"""RMSNorm in CUDA C++, through torch's own load_inline: once right, and once with a barrier missing.

gpuemu fuzz examples/cuda_rmsnorm.py:rmsnorm
gpuemu fuzz examples/cuda_rmsnorm.py:rmsnorm_buggy --op rmsnorm
"""

from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <ATen/cuda/CUDAContext.h>

constexpr int THREADS = 128;

template <bool WAIT>
__global__ void row_norm(const float* x, const float* w, float* y, int64_t width, float eps) {
  __shared__ float partial[THREADS / 32];
  x += blockIdx.x * width;
  y += blockIdx.x * width;

  float squares = 0.f;
  for (int64_t i = threadIdx.x; i < width; i += THREADS) squares += x[i] * x[i];
  for (int lanes = 16; lanes > 0; lanes /= 2) squares += __shfl_down_sync(0xffffffff, squares, lanes);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = squares;
  if (WAIT) __syncthreads();

  float total = 0.f;
  for (int warp = 0; warp < THREADS / 32; ++warp) total += partial[warp];
  const float scale = rsqrtf(total / width + eps);
  for (int64_t i = threadIdx.x; i < width; i += THREADS) y[i] = x[i] * scale * w[i];
}

torch::Tensor run(torch::Tensor x, torch::Tensor w, double eps, bool wait) {
  TORCH_CHECK(x.is_cuda() && w.is_cuda(), "the tensors must be on the GPU");
  auto rows = x.to(torch::kFloat32).contiguous(), gains = w.to(torch::kFloat32).contiguous();
  auto y = torch::empty_like(rows);
  if (y.numel()) {
    auto kernel = wait ? row_norm<true> : row_norm<false>;
    kernel<<<y.numel() / w.numel(), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(
        rows.data_ptr<float>(), gains.data_ptr<float>(), y.data_ptr<float>(), w.numel(), eps);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
  return y.to(x.scalar_type());
}
"""
CPP = "torch::Tensor run(torch::Tensor x, torch::Tensor w, double eps, bool wait);"

extension = load_inline("cuda_rmsnorm", CPP, CUDA, functions=["run"])


def rmsnorm(x, w, eps=1e-6):
    return extension.run(x, w, eps, True)


def rmsnorm_buggy(x, w, eps=1e-6):
    return extension.run(x, w, eps, False)
