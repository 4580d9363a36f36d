// Kernels for test_launches.py.
#include <cstdio>

#define KERNEL extern "C" __global__ void

KERNEL formats(const char* text) {
  char own[4] = {'a', char('b' + threadIdx.x), 0, 0};
  printf("%d|%5u|%-4x|%lld|%c|%.2f|%8.3e|%s|%s|%.2s|%*d|%hhd|100%%\n", -1, 7u, 255, -(1ll << 40), 'q', 1.5f, 1234.5, "word", own,
         text, 3, 9, 257);
}

KERNEL print_unwritten(const float* x) { printf("%f\n", x[0]); }

KERNEL allocate(int** table) {
  int* own = table[threadIdx.x] = new int[4];
  for (int i = 0; i < 4; ++i) own[i] = threadIdx.x + i;
}

KERNEL consume(int** table, int* out, int index, int frees) {
  int* own = table[threadIdx.x];
  for (int i = 0; i < frees; ++i) delete[] own;
  out[threadIdx.x] = own[index];
}

KERNEL endless(volatile int* out) {
  for (;;) ++out[threadIdx.x];
}

__device__ __noinline__ int descend(int* out, int depth) { return depth ? out[depth & 1] * descend(out, depth - 1) + 1 : 0; }

KERNEL recurse(int* out, int depth) { out[2] = descend(out, depth); }

// Each block adds its part, and the last to finish totals them.
KERNEL last_block(int* parts, unsigned* count, int* total) {
  __shared__ bool is_last;
  if (threadIdx.x == 0) {
    parts[blockIdx.x] = 1;
    __threadfence();
    is_last = atomicAdd(count, 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last)
    for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) atomicAdd(total, parts[i]);
}

// Every block waits for all the others.
KERNEL rendezvous(unsigned* count) {
  if (threadIdx.x == 0) {
    atomicAdd(count, 1);
    while (*(volatile unsigned*)count < gridDim.x) {}
  }
  __syncthreads();
}

// It looks at a flag that never changes, but it is working, not waiting.
KERNEL search(const volatile int* stop, int* out, int steps) {
  int state = threadIdx.x;
  for (int i = 0; i < steps && !*stop; ++i) state = state * 5 + 1;
  out[blockIdx.x * blockDim.x + threadIdx.x] = state;
}

KERNEL copy(const int* from, int* to, const int* unused, int count) {
  if (threadIdx.x < count) to[threadIdx.x] = from[threadIdx.x];
}

KERNEL sample(cudaTextureObject_t texture, float* out) {
  out[1] = 1;
  if (texture) out[0] = tex1Dfetch<float>(texture, 0);
}
