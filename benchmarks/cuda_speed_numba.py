"""The kernels of cuda_speed.cu for Numba's CUDA simulator, which has no shuffles and so no softmax."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

from numba import cuda, float32

TILE = 16


@cuda.jit
def add(a, b, out, n):
    i = cuda.grid(1)
    if i < n:
        out[i] = a[i] + b[i]


@cuda.jit
def matmul(a, b, out, m, n, k):
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    column, row = cuda.grid(2)
    total = float32(0)
    for start in range(0, k, TILE):
        left[y, x] = a[row, start + x] if row < m and start + x < k else 0
        right[y, x] = b[start + y, column] if column < n and start + y < k else 0
        cuda.syncthreads()
        for i in range(TILE):
            total += left[y, i] * right[i, x]
        cuda.syncthreads()
    if row < m and column < n:
        out[row, column] = total


@cuda.jit
def conv2d(x, w, out, images, channels, side):
    i = cuda.grid(1)
    if i >= images * channels * side * side:
        return
    column, row = i % side, i // side % side
    filter, image = i // (side * side) % channels, i // (side * side * channels)
    total = float32(0)
    for channel in range(channels):
        for dy in range(3):
            for dx in range(3):
                r, c = row + dy - 1, column + dx - 1
                if 0 <= r < side and 0 <= c < side:
                    total += x[image, channel, r, c] * w[filter, channel, dy, dx]
    out[image, filter, row, column] = total
