#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>

#include "shift.cuh"

at::Tensor shift(const at::Tensor& x, int64_t by, int64_t count) {
  const c10::cuda::CUDAGuard guard(x.device());
  auto y = at::empty({count}, x.options());
  shifted<<<1, count, 0, c10::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>(), y.data_ptr<float>(), by);
  return y;
}
