// Kernels with one bug each. A comment names each line that a test looks for.
#include <cuda_fp16.h>
#include <torch/extension.h>

enum Bug { SHUFFLE, TAIL, NARROW, STRIDE };

template <Bug BUG>
__global__ void row_sum(const float* x, float* y, int width) {
  const float* row = x + blockIdx.x * (BUG == STRIDE ? width - 1 : width);  // the row
  const int stop = BUG == TAIL ? width / 32 * 32 : width;  // the bound
  float total = 0;
  for (int i = threadIdx.x; i < stop; i += 32) {  // the loop
    total += row[i];  // the running sum
    if (BUG == NARROW) total = __half2float(__float2half(total));  // narrow
  }
  for (int step = BUG == SHUFFLE ? 8 : 16; step > 0; step /= 2) {  // the steps
    total += __shfl_down_sync(~0u, total, step);  // the shuffle
  }
  if (threadIdx.x == 0) y[blockIdx.x] = total;  // the sum's store
}

__global__ void row_max(const float* x, float* y, int width) {
  float top = 0;  // starts at zero
  for (int i = threadIdx.x; i < width; i += 32) {
    top = fmaxf(top, x[blockIdx.x * width + i]);  // the maximum
  }
  for (int step = 16; step > 0; step /= 2) {
    top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
  }
  if (threadIdx.x == 0) y[blockIdx.x] = top;
}

__global__ void pairs(const float* x, float* y, int width) {
  const int start = blockIdx.x * width;
  for (int i = 2 * threadIdx.x; i + 1 < width; i += 64) {  // whole pairs
    y[start + i] = 2 * x[start + i];
    y[start + i + 1] = 2 * x[start + i + 1];
  }
}

__global__ void tree_sum(const float* x, float* y, int width) {
  __shared__ float parts[32];
  float total = 0;
  for (int i = threadIdx.x; i < width; i += 32) {
    total += x[blockIdx.x * width + i];
  }
  parts[threadIdx.x] = total;
  for (int step = 16; step > 1; step /= 2) {  // stops early
    __syncthreads();
    if (threadIdx.x < step) parts[threadIdx.x] += parts[threadIdx.x + step];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = parts[0];
}

__global__ void softmax(const float* x, float* y, int width) {
  const int start = blockIdx.x * width;
  float total = 0;
  for (int i = 0; i < width; ++i) total += expf(x[start + i]);
  for (int i = threadIdx.x; i < width; i += 32) {
    const float power = expf(x[start + i]);  // overflows
    y[start + i] = power / total;  // divides
  }
}

template <bool CHECK>
__global__ void unchecked(const float* x, float* y, int width) {
  for (int start = 0; start < width; start += 32) {
    const int column = start + threadIdx.x;
    if (!CHECK || column < width) {  // always true
      y[blockIdx.x * width + column] = 2 * x[blockIdx.x * width + column];
    }
  }
}

__global__ void wrong_axis(const float* x, float* y, int width) {
  const int row = blockIdx.x * width;
  for (int i = 0; i < width; i += 32) {
    const int column = i + threadIdx.y;  // the wrong axis
    if (column < width) y[row + column] = 2 * x[row + column] + threadIdx.x;
  }
}

void launch(const std::string& name, torch::Tensor x, torch::Tensor y) {
  const std::map<std::string, void (*)(const float*, float*, int)> kernels = {
      {"shuffle", row_sum<SHUFFLE>}, {"tail", row_sum<TAIL>}, {"narrow", row_sum<NARROW>},
      {"stride", row_sum<STRIDE>},   {"start", row_max},      {"pairs", pairs},
      {"tree", tree_sum},            {"overflow", softmax},   {"unchecked", unchecked<false>},
      {"axis", wrong_axis}};
  const auto kernel = kernels.at(name);
  kernel<<<x.size(0), 32>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("launch", launch); }
