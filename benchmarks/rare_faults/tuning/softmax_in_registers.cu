__device__ float warp_max(float value) {
  for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(0xffffffff, value, step));
  return value;
}

__device__ float warp_total(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  return value;
}

template <typename T, int EACH>
__global__ void in_registers(const T* x, T* y, int width) {
  size_t first = size_t(blockIdx.x) * width + threadIdx.x;
  float held[EACH], top = -INFINITY, total = 0;
  for (int i = 0; i < EACH; i++) top = fmaxf(top, held[i] = float(x[first + 32 * i]));
  top = warp_max(top);
  for (int i = 0; i < EACH; i++) total += held[i] = expf(held[i] - top);
  total = warp_total(total);
  for (int i = 0; i < EACH; i++) y[first + 32 * i] = T(held[i] / total);
}

template <typename T>
__global__ void any_width(const T* x, T* y, int width) {
  x += size_t(blockIdx.x) * width;
  y += size_t(blockIdx.x) * width;
  float top = -INFINITY, total = 0;
  for (int i = threadIdx.x; i < width; i += 32) top = fmaxf(top, float(x[i]));
  top = warp_max(top);
  for (int i = threadIdx.x; i < width; i += 32) total += expf(float(x[i]) - top);
  total = warp_total(total);
  for (int i = threadIdx.x; i < width; i += 32) y[i] = T(expf(float(x[i]) - top) / total);
}

void softmax_in_registers(torch::Tensor x, torch::Tensor y) {
  int width = x.size(-1), rows = x.numel() / width;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "softmax", [&] {
    const scalar_t* in = x.data_ptr<scalar_t>();
    scalar_t* out = y.data_ptr<scalar_t>();
    switch (width) {
      case 256: in_registers<scalar_t, 8><<<rows, 32>>>(in, out, width); break;
      case 320: in_registers<scalar_t, 8><<<rows, 32>>>(in, out, width); break;
      case 384: in_registers<scalar_t, 12><<<rows, 32>>>(in, out, width); break;
      default: any_width<scalar_t><<<rows, 32>>>(in, out, width);
    }
  });
}
