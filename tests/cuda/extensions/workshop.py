"""One extension with a little of everything, since each build takes seconds."""

from torch.utils.cpp_extension import load_inline

KERNELS = r"""
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

__constant__ float gains[4];

namespace {
template <typename T>
__device__ __forceinline__ T twice(T value) { return value + value; }

template <typename T>
__global__ void __launch_bounds__(64) doubled(const T* __restrict__ x, T* y, int64_t n) {
  const int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = twice(x[i]);  // doubles
}
}  // namespace

template <typename T>
__global__ void row_sums(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x, T* sums) {
  gpuAtomicAdd(sums + blockIdx.x, x[blockIdx.x][threadIdx.x]);
}

extern "C" __global__ void gained(float* y) { y[threadIdx.x] = gains[threadIdx.x] * GAIN; }

static __global__ void staged(float* y) {
  extern __shared__ float stage[];
  stage[16000 + threadIdx.x] = threadIdx.x;
  __syncthreads();
  y[threadIdx.x] = stage[16003 - threadIdx.x];
}

template <bool WAIT>
__global__ void scan(const float* x, const float* steps, float* y, int length, int width) {
  __shared__ float step;
  float state = 0.f;
  for (int t = 0; t < length; ++t) {
    if (threadIdx.x == 0) step = steps[t];  // refills
    __syncthreads();
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel < width) y[t * width + channel] = state = 0.5f * state + step * x[t * width + channel];
    if (WAIT) __syncthreads();
  }
}
"""

HOST = r"""
using torch::Tensor;

#define LAUNCH(T, count) \
  doubled<T><<<max(1, int(count + 63) / 64), 64, 0, at::cuda::getCurrentCUDAStream()>>>( \
      x.data_ptr<T>(), y.data_ptr<T>(), count)

Tensor double_into(const Tensor& x, Tensor y, int64_t count) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "doubled", [&] {
    LAUNCH(scalar_t, count);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

Tensor double_some(Tensor x, int64_t extra) {
  TORCH_CHECK(x.is_cuda(), "x must be on the GPU");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  return double_into(x.contiguous(), torch::empty(x.sizes(), x.options()), x.numel() + extra);
}

Tensor double_floats(Tensor x) {
  TORCH_CHECK(x.scalar_type() == torch::kFloat32, "only float32");
  return double_some(x, 0);
}

Tensor sum_rows(Tensor x) {
  auto sums = torch::zeros({x.size(0)}, x.options());
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "row_sums", [&] {
    row_sums<<<x.size(0), x.size(1)>>>(
        x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(), sums.data_ptr<scalar_t>());
  });
  return sums;
}

Tensor from_constants(std::vector<float> values) {
  auto y = torch::empty({4}, torch::kCUDA);
  C10_CUDA_CHECK(cudaMemcpyToSymbol(gains, values.data(), sizeof gains));
  at::cuda::CUDAStreamGuard on_another(at::cuda::getStreamFromPool());
  gained<<<1, 4, 0, at::cuda::getCurrentCUDAStream()>>>(y.data_ptr<float>());
  at::cuda::getCurrentCUDAStream().synchronize();
  return y;
}

Tensor double_aside(Tensor x, bool wait_before, bool wait_after) {
  auto y = torch::empty_like(x);
  auto main = at::cuda::getCurrentCUDAStream(), side = at::cuda::getStreamFromPool();
  at::cuda::CUDAEvent ready, done;
  ready.record(main);
  if (wait_before) ready.block(side);
  {
    at::cuda::CUDAStreamGuard on_side(side);
    double_into(x, y, x.numel()).add_(0);
  }
  done.record(side);
  if (wait_after) done.block(main);
  return y;
}

float fetch_first(Tensor x, bool wait) {
  auto copy = x.to(torch::kCPU, x.scalar_type(), true);
  if (wait) torch::cuda::synchronize();
  return *copy.data_ptr<float>();  // fetches
}

Tensor through_shared(bool opt_in) {
  auto y = torch::zeros({4}, torch::device(torch::kCUDA));
  if (opt_in) C10_CUDA_CHECK(cudaFuncSetAttribute(staged, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
  staged<<<1, 4, 65536>>>(y.data_ptr<float>());
  return y;
}

Tensor run_scan(Tensor x, Tensor steps, bool wait) {
  auto y = torch::empty_like(x);
  auto kernel = wait ? scan<true> : scan<false>;
  kernel<<<(x.size(1) + 63) / 64, 64>>>(
      x.data_ptr<float>(), steps.data_ptr<float>(), y.data_ptr<float>(), x.size(0), x.size(1));
  return y;
}

Tensor product(Tensor a, Tensor b) {
  auto c = a.new_empty({a.size(0), b.size(1)});
  const float one = 1, zero = 0;
  TORCH_CUDABLAS_CHECK(cublasSgemm(
      at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_N, b.size(1), a.size(0), a.size(1), &one,
      b.data_ptr<float>(), b.size(1), a.data_ptr<float>(), a.size(1), &zero, c.data_ptr<float>(), b.size(1)));
  return c;
}

std::map<std::string, Tensor> made_beside(Tensor x) {
  const c10::DeviceGuard guard(x.device());
  return {
      {"cuda matmul", torch::matmul(x, x.t())},
      {"cuda ones", torch::ones({2}, torch::TensorOptions().device(torch::kCUDA))},
      {"cuda arange", torch::arange(3, x.options())},
      {"cuda data", torch::tensor({1.f, 2.f}, x.options())},
      {"cuda one_hot", torch::one_hot(torch::arange(2, x.options().dtype(torch::kLong)), 3)},
      {"cuda moved", torch::ones({2}).to(torch::kCUDA)},
      {"cuda moved and cast", torch::ones({2}).to(x.device(), torch::kHalf)},
      {"cuda type_as", torch::ones({2}).type_as(x)},
      {"cuda indexed", x.index({torch::indexing::Slice(), 0}).contiguous()},
      {"cuda same", x.to(x.device()).cuda()},
      {"cpu copy", x.cpu()},
      {"cpu default", torch::zeros({2})},
      {"cpu like", torch::zeros_like(x, torch::kCPU)},
      {"cpu named", torch::zeros({2}, x.options().device(torch::kCPU))},
      {"cpu data", torch::tensor({1.f, 2.f})},
  };
}

float on_host(Tensor x, std::string how) {
  float value = 0;
  if (how == "index") value = x.data_ptr<float>()[1];  // indexes
  if (how == "accessor") x.accessor<float, 1>()[0] = 1;
  if (how == "new") { auto y = x + 1; value = *y.data_ptr<float>(); }
  if (how == "copy") value = std::vector<float>(x.data_ptr<float>(), x.data_ptr<float>() + x.numel())[1];
  if (how == "cudaMalloc") { float* own; cudaMalloc(&own, 4); value = *own; }
  if (how == "fetch") value = x.cpu().data_ptr<float>()[1] + x[0].item<float>();
  return value;
}

std::string describe(Tensor x) {
  return c10::str(x.device(), " ", x.options().device(), " ", x.is_cuda(), x.is_cpu(), x.type().is_cuda(), " ",
                  int(x.get_device()), " sm_", at::cuda::getCurrentDeviceProperties()->major);
}

struct Doubling : torch::autograd::Function<Doubling> {
  static Tensor forward(torch::autograd::AutogradContext* context, Tensor x, int64_t extra) {
    context->saved_data["extra"] = extra;
    return double_some(x, 0);
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context, std::vector<Tensor> grads) {
    return {double_some(grads[0], context->saved_data["extra"].toInt()), Tensor()};
  }
};

struct Holder {
  Tensor kept;
  Tensor doubled(int64_t extra) { return double_some(kept, extra); }
};

TORCH_LIBRARY(workshop, m) {
  m.def("double_some(Tensor x, int extra) -> Tensor");
  m.def("either(Tensor x) -> Tensor");
  m.def("composite", double_some);
  m.def("tracked(Tensor x, int extra) -> Tensor");
}
TORCH_LIBRARY_IMPL(workshop, CPU, m) { m.impl("either", [](Tensor x) { return x * 3; }); }
TORCH_LIBRARY_IMPL(workshop, CUDA, m) {
  m.impl("double_some", double_some);
  m.impl("either", double_floats);
}
TORCH_LIBRARY_IMPL(workshop, AutogradCUDA, m) {
  m.impl("tracked", [](Tensor x, int64_t extra) { return Doubling::apply(x, extra); });
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("on_host", on_host).def("double_aside", double_aside).def("fetch_first", fetch_first);
  m.def("double_into", double_into).def("double_some", double_some).def("double_floats", double_floats);
  m.def("sum_rows", sum_rows).def("from_constants", from_constants).def("through_shared", through_shared);
  m.def("run_scan", run_scan).def("product", product).def("made_beside", made_beside).def("describe", describe);
  m.def("differentiable", [](Tensor x, int64_t extra) { return Doubling::apply(x, extra); });
  m.def("crash", [] { *(volatile int*)nullptr = 1; });
  py::class_<Holder>(m, "Holder").def(py::init<Tensor>()).def("doubled", &Holder::doubled);
}
"""

extension = load_inline(
    "workshop", "", ["#include <torch/extension.h>", KERNELS, HOST], extra_cuda_cflags=["-O3 -DGAIN=10"]
)
