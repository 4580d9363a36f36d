// What torch's inline functions call once headers.py has patched them.
//
// An emulated "cuda" tensor is a CPU tensor to libtorch. Only the extension's own copy of those functions
// says otherwise, so tensors need no wrapping, and may come from anywhere: autograd, a class, a global.
#pragma once

#include <c10/core/Device.h>

namespace at {
class Tensor;
class TensorBase;
}  // namespace at
namespace c10::impl {
struct DeviceGuardImplInterface;
}

namespace gpuemu {

bool on_device(const at::TensorBase& tensor);
at::Tensor moved(const at::Tensor& tensor, c10::Device device, bool async = false);  // or itself, if it is there
at::Tensor unwritten(const at::Tensor& tensor);
at::Tensor pinned(const at::Tensor& tensor);
bool is_pinned(const at::Tensor& tensor);
const c10::impl::DeviceGuardImplInterface* device_guard();
// torch's current stream, as its handle.
int64_t current_stream();
void set_stream(int64_t stream);
void record_stream(const at::Tensor& tensor, int64_t stream);
void synchronize();

inline c10::Device the_gpu() { return c10::Device(c10::kCUDA, 0); }

// libtorch would ask the driver for a missing index. The CPU's index tells a tensor that the extension wants
// on the host from one that libtorch makes beside a "cuda" tensor.
inline c10::Device with_index(c10::Device device) {
  return (device.is_cuda() || device.is_cpu()) && !device.has_index() ? c10::Device(device.type(), 0) : device;
}

inline c10::Device as_shown(c10::Device device) { return device.is_cpu() ? c10::Device(c10::kCPU) : device; }

// These stand where an operator's `call` stood, and take its arguments.
template <class Operator>
struct Allocating {
  template <class... Arguments>
  static auto call(Arguments&&... arguments) {
    return unwritten(Operator::call(static_cast<Arguments&&>(arguments)...));
  }
};

template <class Operator>
struct Moving {
  template <class Tensor, class Type, class Layout, class Device, class Pin, class Format>
  static Tensor call(Tensor& self, Type dtype, Layout layout, Device device, Pin, bool async, bool copy,
                     Format format) {
    return Operator::call(device ? moved(self, *device, async) : self, dtype, layout, {}, {}, async, copy, format);
  }

  template <class Tensor, class Type, class Format>
  static Tensor call(Tensor& self, c10::Device device, Type dtype, bool async, bool copy, Format format) {
    return moved(self, device, async).to(dtype, async, copy, format);
  }

  template <class Tensor, class... Rest>
  static Tensor call(Tensor& self, const Tensor& other, Rest... rest) {
    return Operator::call(moved(self, other.device()), other, rest...);
  }
};

}  // namespace gpuemu
