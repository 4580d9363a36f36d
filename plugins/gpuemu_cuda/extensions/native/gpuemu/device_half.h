// For the device code of a .cu file: the part of torch/types.h that a kernel can use. See splitting.py.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <type_traits>

#ifdef GPUEMU_NEEDS_HALVES
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#ifdef GPUEMU_NEEDS_STD
#include <algorithm>
#include <array>
#include <tuple>
#include <utility>
#endif

#ifdef GPUEMU_NEEDS_TORCH
#include <ATen/core/TensorAccessor.h>
#include <c10/core/ScalarType.h>
namespace at {
using namespace c10;
}
namespace torch {
using namespace at;
}
#endif
