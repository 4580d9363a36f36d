// Three reductions in a row share a buffer, so that each barrier has work to do.
__global__ void summarise(const element* x, element* total, element* top, element* length, int64_t width) {
  __shared__ float shared[C10_WARP_SIZE];
  float sum = 0, most = -INFINITY, magnitude = 0;
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) {
    const float value = x[blockIdx.x * width + i];
    sum += value;
    most = max_propagate_nan(most, value);
    magnitude += fabsf(value);
  }
  sum = BlockReduceSum<float, Block1D>(sum, shared);
  most = BlockReduceMax<float, Block1D>(most, shared);
  magnitude = BlockReduceSum<float, Block1D>(magnitude, shared);
  if (threadIdx.x == 0) {
    total[blockIdx.x] = sum;
    top[blockIdx.x] = most;
    length[blockIdx.x] = magnitude;
  }
}

void launch(void** tensors, const int64_t* sizes) {
  const int64_t rows = sizes[0], width = sizes[1];
  const int warps = width < 512 ? (width + 31) / 32 : 16;
  element** each = (element**)tensors;
  summarise<<<rows, 32 * warps>>>(each[0], each[1], each[2], each[3], width);
}
