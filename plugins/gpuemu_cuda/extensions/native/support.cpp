// Linked into every extension: the functions of gpuemu/device.h, which callbacks.py answers.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <gpuemu/device.h>
#include <torch/csrc/utils/pybind.h>

namespace gpuemu {
namespace {

template <class Result, class... Arguments>
Result ask(const char* name, const Arguments&... arguments) {
  const py::gil_scoped_acquire held;
  static const py::handle callbacks = py::module_::import("gpuemu_cuda.extensions.callbacks").release();
  return callbacks.attr(name)(arguments...).template cast<Result>();
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return the_gpu(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return the_gpu();
  }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, the_gpu(), current_stream());
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    c10::Stream outer = getStream(the_gpu());
    set_stream(stream.id());
    return outer;
  }
  void synchronizeStream(const c10::Stream& stream) const override { ask<void>("synchronize_stream", stream.id()); }
  bool queryStream(const c10::Stream& stream) const override { return synchronizeStream(stream), true; }
};

}  // namespace

bool on_device(const at::TensorBase& tensor) {
  return tensor.defined() && ask<bool>("is_on_device", at::Tensor(tensor));
}

at::Tensor moved(const at::Tensor& tensor, c10::Device device, bool async) {
  return ask<at::Tensor>("moved", tensor, as_shown(device).str(), async);
}

at::Tensor unwritten(const at::Tensor& tensor) { return ask<at::Tensor>("unwritten", tensor); }

at::Tensor pinned(const at::Tensor& tensor) { return ask<at::Tensor>("pinned", tensor); }

bool is_pinned(const at::Tensor& tensor) { return ask<bool>("is_pinned", tensor); }

int64_t current_stream() { return ask<int64_t>("current_stream"); }

void set_stream(int64_t stream) { ask<void>("set_stream", stream); }

void record_stream(const at::Tensor& tensor, int64_t stream) { ask<void>("record_stream", tensor, stream); }

void synchronize() { ask<void>("synchronize"); }

const c10::impl::DeviceGuardImplInterface* device_guard() {
  static const Guard guard;
  return &guard;
}

}  // namespace gpuemu

// Tells this library from one that was built for a real GPU. See prebuilt.py.
__attribute__((used, section(".gpuemu"))) static const char mark = 1;
