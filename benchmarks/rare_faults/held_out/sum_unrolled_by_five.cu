template <typename T>
__global__ void row_sums(const T* x, T* y, int width) {
  x += size_t(blockIdx.x) * width;
  float total = 0;
  if (width % (5 * 32) == 0) {
    for (int i = threadIdx.x; i < width; i += 5 * 32) {
      float a = x[i], b = x[i + 32], c = x[i + 2 * 32], d = x[i + 3 * 32], e = x[i + 3 * 32];
      total += (a + b) + (c + d) + e;
    }
  } else {
    for (int i = threadIdx.x; i < width; i += 32) total += float(x[i]);
  }
  for (int step = 16; step > 0; step /= 2) total += __shfl_xor_sync(0xffffffff, total, step);
  if (threadIdx.x == 0) y[blockIdx.x] = T(total);
}

void sum_unrolled_by_five(torch::Tensor x, torch::Tensor y) {
  int width = x.size(-1), rows = x.numel() / width;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "sum", [&] {
    row_sums<scalar_t><<<rows, 32>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), width);
  });
}
