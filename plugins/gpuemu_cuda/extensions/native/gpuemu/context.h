// In place of ATen/cuda/CUDAContext.h, Exceptions.h and CUDAEvent.h.
#pragma once

#include <ATen/Context.h>
#include <cublasLt.h>
#include <cublas_v2.h>
#include <gpuemu/allocator.h>
#include <gpuemu/streams.h>

#define AT_CUDA_CHECK(EXPR) C10_CUDA_CHECK(EXPR)

#define TORCH_CUDABLAS_CHECK(EXPR)                                                                 \
  do {                                                                                             \
    const cublasStatus_t gpuemu_status = EXPR;                                                     \
    TORCH_CHECK(gpuemu_status == CUBLAS_STATUS_SUCCESS, "CUDA error: ",                            \
                cublasGetStatusName(gpuemu_status), " when calling `" #EXPR "`");                  \
  } while (0)

#pragma GCC visibility push(hidden)

namespace at::cuda {

inline int64_t getNumGPUs() { return 1; }
inline bool is_available() { return true; }
inline int warp_size() { return 32; }
inline c10::Allocator* getCUDADeviceAllocator() { return c10::cuda::CUDACachingAllocator::get(); }

// Asked each time, since the next session may emulate another card.
inline cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device) {
  static cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device < 0 ? 0 : device));
  return &properties;
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }

inline cublasHandle_t getCurrentCUDABlasHandle() {
  static thread_local cublasHandle_t handle = nullptr;
  if (!handle) TORCH_CUDABLAS_CHECK(cublasCreate(&handle));
  TORCH_CUDABLAS_CHECK(cublasSetStream(handle, getCurrentCUDAStream()));
  return handle;
}

}  // namespace at::cuda

#pragma GCC visibility pop

namespace at::cuda {

class CUDAEvent {
 public:
  CUDAEvent(unsigned flags = cudaEventDisableTiming) : flags_(flags) {}
  CUDAEvent(CUDAEvent&& other) noexcept : flags_(other.flags_) { std::swap(event_, other.event_); }
  ~CUDAEvent() {
    if (event_) (void)cudaEventDestroy(event_);
  }

  operator cudaEvent_t() const { return event_; }
  cudaEvent_t event() const { return event_; }
  bool isCreated() const { return event_; }
  bool query() const { return !event_ || cudaEventQuery(event_) == cudaSuccess; }
  void record(const CUDAStream& stream = getCurrentCUDAStream()) {
    if (!event_) C10_CUDA_CHECK(cudaEventCreateWithFlags(&event_, flags_));
    C10_CUDA_CHECK(cudaEventRecord(event_, stream));
  }
  void block(const CUDAStream& stream) {
    if (event_) C10_CUDA_CHECK(cudaStreamWaitEvent(stream, event_, 0));
  }
  void synchronize() const {
    if (event_) C10_CUDA_CHECK(cudaEventSynchronize(event_));
  }
  float elapsed_time(const CUDAEvent& end) const {
    float milliseconds = 0;
    C10_CUDA_CHECK(cudaEventElapsedTime(&milliseconds, event_, end.event_));
    return milliseconds;
  }

 private:
  unsigned flags_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace at::cuda
