struct Plus {
  __device__ element operator()(element a, element b) const { return a + b; }
};

__global__ void scan(element* y, const element* x, uint32_t rows, uint32_t width, uint32_t log_lanes) {
  __shared__ element buffer[1024];
  tensor_kernel_scan_innermost_dim_impl<element, uint32_t>(
      buffer + (2 * threadIdx.y << log_lanes), y, x, rows, width, log_lanes, 0, Plus());
}

// As in torch, a block has 512 threads, and from 16 to all of them share a row.
void launch(void** tensors, const int64_t* sizes) {
  const int rows = sizes[0], width = sizes[1], log_lanes = sizes[2];
  const dim3 threads(1 << log_lanes, 512 >> log_lanes);
  scan<<<(rows + threads.y - 1) / threads.y, threads>>>(
      (element*)tensors[1], (const element*)tensors[0], rows, width, log_lanes);
}
