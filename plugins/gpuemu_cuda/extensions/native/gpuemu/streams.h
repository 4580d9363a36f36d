// In place of c10/cuda/CUDAFunctions.h and CUDAStream.h. There is one device, and a stream's id is its handle.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Stream.h>
#include <gpuemu/device.h>
#include <gpuemu/errors.h>

#include <atomic>
#include <tuple>

#pragma GCC visibility push(hidden)

namespace c10::cuda {

inline DeviceIndex device_count() noexcept { return 1; }
inline DeviceIndex device_count_ensure_non_zero() { return 1; }
inline DeviceIndex current_device() { return 0; }
inline void set_device(DeviceIndex device, bool = false) { C10_CUDA_CHECK(cudaSetDevice(device)); }
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
inline void stream_synchronize(cudaStream_t stream) { C10_CUDA_CHECK(cudaStreamSynchronize(stream)); }
inline cudaError_t SetDevice(DeviceIndex device, bool = false) { return cudaSetDevice(device); }
inline cudaError_t GetDevice(DeviceIndex* device) {
  *device = 0;
  return cudaSuccess;
}

class __attribute__((visibility("default"))) CUDAStream {
 public:
  enum Unchecked { UNCHECKED };

  explicit CUDAStream(Stream stream) : stream_(stream) { TORCH_CHECK(stream.device_type() == kCUDA); }
  explicit CUDAStream(Unchecked, Stream stream) : stream_(stream) {}

  bool operator==(const CUDAStream& other) const noexcept { return stream_ == other.stream_; }
  bool operator!=(const CUDAStream& other) const noexcept { return stream_ != other.stream_; }
  operator cudaStream_t() const { return stream(); }
  operator Stream() const { return stream_; }

  cudaStream_t stream() const { return reinterpret_cast<cudaStream_t>(id()); }
  Stream unwrap() const { return stream_; }
  StreamId id() const { return stream_.id(); }
  Device device() const { return stream_.device(); }
  DeviceType device_type() const { return kCUDA; }
  DeviceIndex device_index() const { return stream_.device_index(); }
  bool query() const { return cudaStreamQuery(stream()) == cudaSuccess; }
  void synchronize() const { stream_synchronize(stream()); }
  int priority() const { return 0; }
  static std::tuple<int, int> priority_range() { return {0, -3}; }

 private:
  Stream stream_;
};

inline CUDAStream getStreamFromExternal(cudaStream_t handle, DeviceIndex device) {
  TORCH_CHECK(device <= 0, "CUDA error: invalid device ordinal");
  return CUDAStream(Stream(Stream::UNSAFE, gpuemu::the_gpu(), reinterpret_cast<StreamId>(handle)));
}

inline CUDAStream getStreamFromPool(int /*priority*/, DeviceIndex device = -1) {
  static cudaStream_t pool[32];
  static std::atomic<unsigned> taken;
  cudaStream_t& handle = pool[taken++ % 32];
  if (!handle) C10_CUDA_CHECK(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
  return getStreamFromExternal(handle, device);
}

inline CUDAStream getStreamFromPool(bool urgent = false, DeviceIndex device = -1) {
  return getStreamFromPool(urgent ? -1 : 0, device);
}

inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) { return getStreamFromExternal(nullptr, device); }

inline CUDAStream getCurrentCUDAStream(DeviceIndex device = -1) {
  return getStreamFromExternal(reinterpret_cast<cudaStream_t>(gpuemu::current_stream()), device);
}

inline void setCurrentCUDAStream(CUDAStream stream) { gpuemu::set_stream(stream.id()); }

}  // namespace c10::cuda

#pragma GCC visibility pop

namespace at::cuda {
using namespace c10::cuda;
}
