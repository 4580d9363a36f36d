#include <torch/extension.h>

at::Tensor shift(const at::Tensor& x, int64_t by, int64_t count);

TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) { m.def("shift(Tensor x, int by, int count) -> Tensor"); }
TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CUDA, m) { m.impl("shift", shift); }
