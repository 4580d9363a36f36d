// A subject for the CUDA operators: one block sums one row.
__global__ void row_sum(const element* x, element* y, int64_t row_stride, int64_t column_stride, int width) {
  constexpr int WARPS = 2 < 4 ? 2 : 4;
  __shared__ float parts[WARPS];
  const int lane = threadIdx.x, warp = threadIdx.y;
  float total = 0.f;
  for (int start = 0; start < width; start += 32 * WARPS) {
    const int at = start + 32 * warp + lane;  // a comment may say that at < width
    const bool is_inside = at < width;
    if (is_inside) total += x[blockIdx.x * row_stride + at * column_stride];
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) total += __shfl_down_sync(0xffffffff, total, lanes);
  if (lane == 0) parts[warp] = total;
  __syncthreads();
  if (WARPS > 8) return;
  if (lane + warp == 0) y[blockIdx.x] = parts[0] + parts[1];
}
