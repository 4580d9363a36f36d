// In place of c10/cuda/CUDACachingAllocator.h. Nothing is cached, so a use after free shows.
#pragma once

#include <c10/core/Allocator.h>
#include <gpuemu/streams.h>

#pragma GCC visibility push(hidden)

namespace c10::cuda::CUDACachingAllocator {

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(stream, &status) == cudaSuccess && status != cudaStreamCaptureStatusNone;
}

inline void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
  void* memory = nullptr;
  if (bytes) C10_CUDA_CHECK(is_capturing(stream) ? cudaMallocAsync(&memory, bytes, stream) : cudaMalloc(&memory, bytes));
  return memory;
}

inline void* raw_alloc(size_t bytes) { return raw_alloc_with_stream(bytes, getCurrentCUDAStream()); }

// cudaFree waits for every stream, which covers what recordStream asks for. A graph keeps its memory.
inline void raw_delete(void* memory) {
  if (!is_capturing(getCurrentCUDAStream())) (void)cudaFree(memory);
}

inline void emptyCache() {}
inline void recordStream(const DataPtr&, CUDAStream) {}

struct CUDAAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* memory = raw_alloc(bytes);
    return {memory, memory, CUDACachingAllocator::raw_delete, gpuemu::the_gpu()};
  }
  DeleterFnPtr raw_deleter() const override { return CUDACachingAllocator::raw_delete; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }
};

inline CUDAAllocator* get() {
  static CUDAAllocator allocator;
  return &allocator;
}

}  // namespace c10::cuda::CUDACachingAllocator

#pragma GCC visibility pop
