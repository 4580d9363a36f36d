// In place of c10/cuda/CUDAException.h.
#pragma once

#include <c10/cuda/CUDAMacros.h>
#include <c10/macros/Macros.h>
#include <c10/util/Exception.h>
#include <c10/util/irange.h>
#include <cuda.h>
#include <cuda_runtime.h>

#define C10_CUDA_CHECK(EXPR)                                                 \
  do {                                                                       \
    const cudaError_t gpuemu_status = EXPR;                                  \
    if (gpuemu_status != cudaSuccess) {                                      \
      (void)cudaGetLastError();                                              \
      TORCH_CHECK(false, "CUDA error: ", cudaGetErrorString(gpuemu_status)); \
    }                                                                        \
  } while (0)

#define C10_CUDA_CHECK_WARN(EXPR)                                      \
  do {                                                                 \
    const cudaError_t gpuemu_status = EXPR;                            \
    if (gpuemu_status != cudaSuccess) {                                \
      (void)cudaGetLastError();                                        \
      TORCH_WARN("CUDA warning: ", cudaGetErrorString(gpuemu_status)); \
    }                                                                  \
  } while (0)

#define C10_CUDA_IGNORE_ERROR(EXPR)                    \
  do {                                                 \
    if ((EXPR) != cudaSuccess) C10_CUDA_CLEAR_ERROR(); \
  } while (0)

#define C10_CUDA_ERROR_HANDLED(EXPR) EXPR
#define C10_CUDA_CLEAR_ERROR() (void)cudaGetLastError()
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
