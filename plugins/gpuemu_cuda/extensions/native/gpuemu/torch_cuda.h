// In place of torch/cuda.h.
#pragma once

#include <c10/core/Device.h>
#include <gpuemu/device.h>

#include <cstdint>

namespace torch::cuda {

inline c10::DeviceIndex device_count() { return 1; }
inline bool is_available() { return true; }
inline bool cudnn_is_available() { return false; }
inline void synchronize(int64_t = -1) { gpuemu::synchronize(); }
// "cuda" draws come from the CPU's generator, which `torch::manual_seed` seeds.
inline void manual_seed(uint64_t) {}
inline void manual_seed_all(uint64_t) {}

}  // namespace torch::cuda
