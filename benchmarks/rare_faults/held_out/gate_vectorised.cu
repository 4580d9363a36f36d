template <typename T, int COUNT>
struct alignas(sizeof(T) * COUNT) Vector {
  T items[COUNT];
};

template <typename T, int COUNT>
__global__ void gate_rows(const T* x, T* y, int width) {
  using V = Vector<T, COUNT>;
  x += size_t(blockIdx.x) * 2 * width;
  y += size_t(blockIdx.x) * width;
  for (int i = threadIdx.x * COUNT; i < width; i += blockDim.x * COUNT) {
    V gate = *reinterpret_cast<const V*>(x + i), up = *reinterpret_cast<const V*>(x + width + i), out;
    for (int j = 0; j < COUNT; j++) {
      float g = gate.items[j];
      out.items[j] = T(g / (1 + expf(-g)) * float(up.items[j]));
    }
    *reinterpret_cast<V*>(y + i) = out;
  }
}

void gate_vectorised(torch::Tensor x, torch::Tensor y) {
  int width = y.size(-1), rows = y.numel() / width;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "gate", [&] {
    const scalar_t* in = x.data_ptr<scalar_t>();
    scalar_t* out = y.data_ptr<scalar_t>();
    bool aligned = reinterpret_cast<uintptr_t>(in) % 16 == 0 && 2 * width * sizeof(scalar_t) % 16 == 0 && width % 4 == 0;
    if (aligned && width >= 1024) {
      gate_rows<scalar_t, 16 / sizeof(scalar_t)><<<rows, 32>>>(in, out, width);
    } else {
      gate_rows<scalar_t, 1><<<rows, 32>>>(in, out, width);
    }
  });
}
