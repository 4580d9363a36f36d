struct Sizes {
  int64_t pixels, of[12];
};

__global__ void fold(const element* columns, element* image, Sizes sizes) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, *n = sizes.of;
  if (index < sizes.pixels) {
    col2im_device<float, element>(
        index, columns, n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10], n[11], image);
  }
}

void launch(void** tensors, const int64_t* sizes) {
  fold<<<(sizes[0] + 511) / 512, 512>>>((const element*)tensors[0], (element*)tensors[1], *(const Sizes*)sizes);
}
