// Four kernels as people first write them, for cuda_speed.py.
constexpr int TILE = 16;

extern "C" __global__ void add(const float* a, const float* b, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}

extern "C" __global__ void matmul(const float* a, const float* b, float* out, int m, int n, int k) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float total = 0;
  for (int start = 0; start < k; start += TILE) {
    left[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
    right[y][x] = column < n && start + y < k ? b[(start + y) * n + column] : 0;
    __syncthreads();
    for (int i = 0; i < TILE; i++) total += left[y][i] * right[i][x];
    __syncthreads();
  }
  if (row < m && column < n) out[row * n + column] = total;
}

// A warp takes a row.
extern "C" __global__ void softmax(const float* x, float* out, int rows, int width) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  x += row * width;
  out += row * width;
  float top = -INFINITY, total = 0;
  for (int i = lane; i < width; i += 32) top = fmaxf(top, x[i]);
  for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
  for (int i = lane; i < width; i += 32) total += expf(x[i] - top);
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  for (int i = lane; i < width; i += 32) out[i] = expf(x[i] - top) / total;
}

// 3 × 3 with padding, as many channels out as in, and a thread for each result.
extern "C" __global__ void conv2d(const float* x, const float* w, float* out, int images, int channels, int side) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= images * channels * side * side) return;
  int column = i % side, row = i / side % side;
  int filter = i / (side * side) % channels, image = i / (side * side * channels);
  float total = 0;
  for (int channel = 0; channel < channels; channel++)
    for (int dy = 0; dy < 3; dy++)
      for (int dx = 0; dx < 3; dx++) {
        int r = row + dy - 1, c = column + dx - 1;
        if (r >= 0 && r < side && c >= 0 && c < side)
          total += x[((image * channels + channel) * side + r) * side + c] *
                   w[((filter * channels + channel) * 3 + dy) * 3 + dx];
      }
  out[i] = total;
}
