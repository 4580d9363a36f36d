// Row kernels in CUDA C++: one block a row. `faulty` switches each kernel's seeded fault on.
#include <c10/cuda/CUDAException.h>
#include <torch/extension.h>

constexpr int THREADS = 128;

template <bool MAXIMUM>
__device__ float across_block(float value) {
  __shared__ float parts[THREADS];
  __syncthreads();
  parts[threadIdx.x] = value;
  for (int step = THREADS / 2; step > 0; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) {
      float mine = parts[threadIdx.x], other = parts[threadIdx.x + step];
      parts[threadIdx.x] = MAXIMUM ? fmaxf(mine, other) : mine + other;
    }
  }
  __syncthreads();
  return parts[0];
}

// The fault: lanes past the end of the row count as logits of 0.
template <typename T>
__global__ void softmax(const T* x, T* y, int width, bool faulty) {
  x += size_t(blockIdx.x) * width;
  y += size_t(blockIdx.x) * width;
  int end = faulty ? (width + THREADS - 1) / THREADS * THREADS : width;
  float top = -INFINITY, total = 0;
  for (int i = threadIdx.x; i < end; i += THREADS) top = fmaxf(top, i < width ? float(x[i]) : 0.0f);
  top = across_block<true>(top);
  for (int i = threadIdx.x; i < end; i += THREADS) total += __expf((i < width ? float(x[i]) : 0.0f) - top);
  total = across_block<false>(total);
  for (int i = threadIdx.x; i < width; i += THREADS) y[i] = T(__expf(float(x[i]) - top) / total);
}

// The fault: no square root.
template <typename T>
__global__ void rmsnorm(const T* x, T* y, int width, bool faulty) {
  x += size_t(blockIdx.x) * width;
  y += size_t(blockIdx.x) * width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += THREADS) squares += float(x[i]) * float(x[i]);
  float power = across_block<false>(squares) / width + 1e-6f;
  float scale = faulty ? 1 / power : rsqrtf(power);
  for (int i = threadIdx.x; i < width; i += THREADS) y[i] = T(float(x[i]) * scale);
}

// The fault: each thread keeps its running sum in the input's type.
template <typename T>
__global__ void row_sum(const T* x, T* y, int width, bool faulty) {
  x += size_t(blockIdx.x) * width;
  float total = 0;
  for (int i = threadIdx.x; i < width; i += THREADS) {
    total += float(x[i]);
    if (faulty) total = float(T(total));
  }
  total = across_block<false>(total);
  if (threadIdx.x == 0) y[blockIdx.x] = T(total);
}

void launch(const std::string& name, torch::Tensor x, torch::Tensor y, bool faulty) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "launch", [&] {
    const scalar_t* in = x.data_ptr<scalar_t>();
    scalar_t* out = y.data_ptr<scalar_t>();
    int height = x.size(0), width = x.size(1);
    if (name == "softmax") softmax<scalar_t><<<height, THREADS>>>(in, out, width, faulty);
    if (name == "rmsnorm") rmsnorm<scalar_t><<<height, THREADS>>>(in, out, width, faulty);
    if (name == "row_sum") row_sum<scalar_t><<<height, THREADS>>>(in, out, width, faulty);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("launch", launch); }
