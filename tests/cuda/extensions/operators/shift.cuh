#pragma once

template <typename T>
__global__ void shifted(const T* x, T* y, int64_t by) {
  y[threadIdx.x] = x[threadIdx.x + by];
}
