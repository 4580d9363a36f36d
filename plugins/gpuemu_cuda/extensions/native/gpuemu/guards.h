// In place of c10/cuda/CUDAGuard.h.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <gpuemu/streams.h>

#include <optional>

namespace c10::cuda {

struct CUDAGuard {
  explicit CUDAGuard(DeviceIndex index) { set_index(index); }
  explicit CUDAGuard(Device device) { set_device(device); }
  CUDAGuard(const CUDAGuard&) = delete;

  void set_index(DeviceIndex index) { TORCH_CHECK(index <= 0, "CUDA error: invalid device ordinal"); }
  void set_device(Device device) {
    TORCH_CHECK(device.is_cuda(), "CUDA error: a CUDAGuard was given the device ", device);
    set_index(device.index());
  }
  void reset_device(Device device) { set_device(device); }
  Device original_device() const { return gpuemu::the_gpu(); }
  Device current_device() const { return gpuemu::the_gpu(); }
};

struct OptionalCUDAGuard {
  explicit OptionalCUDAGuard() = default;
  explicit OptionalCUDAGuard(std::optional<Device> device) {
    if (device) set_device(*device);
  }
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) {
    if (index) set_index(*index);
  }

  void set_index(DeviceIndex index) { guard_.emplace(index); }
  void set_device(Device device) { guard_.emplace(device); }
  void reset_device(Device device) { set_device(device); }
  void reset() { guard_.reset(); }
  std::optional<Device> original_device() const { return current_device(); }
  std::optional<Device> current_device() const {
    return guard_ ? std::make_optional(gpuemu::the_gpu()) : std::nullopt;
  }

 private:
  std::optional<CUDAGuard> guard_;
};

struct CUDAStreamGuard {
  explicit CUDAStreamGuard(Stream stream) : original_(getCurrentCUDAStream()) { reset_stream(stream); }
  CUDAStreamGuard(const CUDAStreamGuard&) = delete;
  ~CUDAStreamGuard() { setCurrentCUDAStream(original_); }

  void reset_stream(Stream stream) { setCurrentCUDAStream(CUDAStream(stream)); }
  CUDAStream original_stream() const { return original_; }
  CUDAStream current_stream() const { return getCurrentCUDAStream(); }
  Device original_device() const { return gpuemu::the_gpu(); }
  Device current_device() const { return gpuemu::the_gpu(); }

 private:
  CUDAStream original_;
};

struct OptionalCUDAStreamGuard {
  explicit OptionalCUDAStreamGuard() = default;
  explicit OptionalCUDAStreamGuard(Stream stream) { reset_stream(stream); }
  explicit OptionalCUDAStreamGuard(std::optional<Stream> stream) {
    if (stream) reset_stream(*stream);
  }

  void reset_stream(Stream stream) { guard_.emplace(stream); }
  void reset() { guard_.reset(); }

 private:
  std::optional<CUDAStreamGuard> guard_;
};

}  // namespace c10::cuda
