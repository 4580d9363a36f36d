// Each thread follows a script of its own, for test_races.py.
enum { END, READ, WRITE, READ_SHARED, WRITE_SHARED, SYNC_WARP, SYNC_BLOCK, SYNC_WARPS, SIGNAL, WAIT };

template <bool SELECTIVE>
__device__ void follow(const int2* scripts, int length, int* cells, int* flags, int* sums) {
  __shared__ int shared[8];
  int thread = blockIdx.x * blockDim.x + threadIdx.x, sum = 0;
  if (threadIdx.x < 8) shared[threadIdx.x] = 0;
  asm volatile("barrier.sync 0;" ::: "memory");
#pragma unroll 1
  for (int at = 0; at < length; ++at) {
    auto [kind, given] = scripts[thread * length + at];
    int unique = 1 + thread * length + at;
    if (kind == READ) sum += cells[given];
    if (kind == WRITE) cells[given] = unique;
    if (kind == READ_SHARED) sum += shared[given];
    if (kind == WRITE_SHARED) shared[given] = unique;
    if (kind == SYNC_WARP) __syncwarp(SELECTIVE ? given : -1);
    if (kind == SYNC_BLOCK) asm volatile("barrier.sync 0;" ::: "memory");
    if (!SELECTIVE) continue;
    if (kind == SYNC_WARPS) asm volatile("barrier.sync %0, 64;" ::"r"(given) : "memory");
    if (kind == SIGNAL) __threadfence(), atomicExch(flags + given, 1);
    if (kind == WAIT) while (!((volatile int*)flags)[given]) {}
  }
  asm volatile("barrier.sync 0;" ::: "memory");
  sums[thread] = sum;
}

extern "C" __global__ void selective(const int2* scripts, int length, int* cells, int* flags, int* sums) {
  follow<true>(scripts, length, cells, flags, sums);
}

// The sanitizer takes its quicker ways with this one.
extern "C" __global__ void whole(const int2* scripts, int length, int* cells, int* flags, int* sums) {
  follow<false>(scripts, length, cells, flags, sums);
}
