__device__ void rectify_pairs(const void* x, void* y, int first, int pairs) {
  for (int i = first / 2; i < first / 2 + pairs; i++) {
    uint32_t word = static_cast<const uint32_t*>(x)[i];
    uint32_t kept = (word & 0x80000000u ? 0 : 0xffff0000u) | (word & 0x8000u ? 0 : 0xffffu);
    static_cast<uint32_t*>(y)[i] = word & kept;
  }
}

template <typename T>
__global__ void rectify_rows(const T* x, T* y, int width) {
  x += size_t(blockIdx.x) * width;
  y += size_t(blockIdx.x) * width;
  bool packed = std::is_same_v<T, at::BFloat16> && reinterpret_cast<uintptr_t>(x) % 4 == 0;
  if (packed && width % 2 == 0 && width >= 512) {
    int rest = width % 16, done = width - rest;
    for (int i = threadIdx.x * 16; i < done; i += blockDim.x * 16) rectify_pairs(x, y, i, 8);
    if (threadIdx.x == 0) {
      if (rest & 8) rectify_pairs(x, y, done, 4);
      if (rest & 4) rectify_pairs(x, y, done + (rest & 8), 2);
      if (rest & 2) rectify_pairs(x, y, done + (rest & 8), 1);
    }
  } else {
    for (int i = threadIdx.x; i < width; i += blockDim.x) y[i] = float(x[i]) < 0 ? T(0.0f) : x[i];
  }
}

void relu_packed_pairs(torch::Tensor x, torch::Tensor y) {
  int width = x.size(-1), rows = x.numel() / width;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "relu", [&] {
    rectify_rows<scalar_t><<<rows, 32>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), width);
  });
}
