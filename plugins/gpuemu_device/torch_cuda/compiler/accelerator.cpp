// Lets torch's C++ work on fake "cuda" tensors with no GPU. Indexing takes a device guard, and the
// autograd engine asks the accelerator for streams. Neither has a Python hook.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

namespace {

const c10::Device kDevice(c10::kCUDA, 0);

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
};

struct Hooks final : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};

// Torch keeps its one hooks object for good. It has no state, so its bytes say only which class it is.
static_assert(sizeof(Hooks) == sizeof(void*));

const Guard guard;
const Hooks hooks;
const c10::impl::DeviceGuardImplInterface* torchs_guard;
char torchs_hooks[sizeof(Hooks)];

auto& guard_slot() { return c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)]; }
void* hooks_slot() { return const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks()); }

}  // namespace

extern "C" void gpuemu_install() {
  torchs_guard = guard_slot().exchange(&guard);
  std::memcpy(torchs_hooks, hooks_slot(), sizeof(Hooks));
  std::memcpy(hooks_slot(), static_cast<const void*>(&hooks), sizeof(Hooks));
}

extern "C" void gpuemu_remove() {
  std::memcpy(hooks_slot(), torchs_hooks, sizeof(Hooks));
  guard_slot().store(torchs_guard);
}
