// Kernels for test_idioms.py. Each runs as three blocks of 64 threads, on two arrays.
#define KERNEL extern "C" __global__ void

// Flags that a loop sets itself, after thousands of turns in which no memory changes.

KERNEL stops_itself(volatile int* stop, int* out) {
  if (threadIdx.x) return;
  int turns = 0;
  while (!stop[blockIdx.x]) {
    out[blockIdx.x] = ++turns;
    if (turns == 5000) stop[blockIdx.x] = 1;
  }
}

KERNEL converges(int*, int* out) {
  volatile __shared__ int done;
  if (threadIdx.x == 0) done = 0;
  __syncthreads();
  int turns = 0;
  while (!done) {
    ++turns;
    __syncthreads();
    if (threadIdx.x == 0 && turns == 5000) done = 1;
    __syncthreads();
  }
  out[blockIdx.x] = turns;
}

KERNEL waits_in_vain(volatile int* flag, int* out) {
  while (!*flag) atomicExch(out, 0);
}

KERNEL ticket_lock(int* lock, int* out) {
  volatile int* serving = lock + 1;
  int ticket = atomicAdd(lock, 1);
  while (*serving != ticket) {}
  __threadfence();
  ++*out;
  __threadfence();
  *serving = *serving + 1;
}

// One step of Floyd-Warshall for each block's 8 by 8 matrix. It is a race unless the diagonal is zero.
KERNEL shortest_paths(int*, int* all) {
  int* d = all + 64 * blockIdx.x;
  int i = threadIdx.x / 8, j = threadIdx.x % 8, k = blockIdx.x;
  d[i * 8 + j] = min(d[i * 8 + j], d[i * 8 + k] + d[k * 8 + j]);
}

KERNEL scatter_maximum(int* in, int* out) { out[threadIdx.x % 4] = max(out[threadIdx.x % 4], in[threadIdx.x] + 1); }

KERNEL append_then_count(int* count, int* out) {
  int at = *count;
  if (at < 100) {
    out[at] = threadIdx.x;
    atomicAdd(count, 1);
  }
}

KERNEL append_unless_full(int* count, int* out) {
  int at = *count;
  if (at < 100) at = atomicAdd(count, 1);
  if (at < 100) out[at] = 1;
}

KERNEL volatile_slots_collide(int*, int* out) {
  volatile __shared__ int slots[32];
  slots[threadIdx.x % 32] = threadIdx.x;
  __syncthreads();
  out[blockIdx.x * 64 + threadIdx.x] = slots[threadIdx.x % 32];
}

// The shift drops every bit of the unwritten bytes, but not what they carried.
KERNEL mean_of_bytes(const unsigned char* in, int* out) {
  __shared__ unsigned char bytes[256];
  bytes[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  int sum = 0;
#pragma unroll 1
  for (int i = 0; i < 256; ++i) sum += bytes[i];
  out[blockIdx.x * 64 + threadIdx.x] = sum >> 8;
}

KERNEL doubled(const int* in, int* out) { out[blockIdx.x * 64 + threadIdx.x] = 2 * in[threadIdx.x]; }

KERNEL gathered(const int* indices, int* out) { atomicAdd(out + indices[threadIdx.x], 1); }

// The first half of the warp has exited by the time that the second syncs, but nothing made it.
KERNEL halves_sync_apart(int* values, int* out) {
  int i = blockIdx.x * 64 + threadIdx.x;
  values[i] = i;
  __syncwarp(i & 16 ? 0xFFFF0000 : 0xFFFF);
  out[i] = values[i & ~16];
}

// Blocks take more ticks in the middle of the grid than at its ends.
KERNEL uneven_blocks(int* cell, int first, int second) {
  for (int i = 0; i < (blockIdx.x / 10 == 1 ? blockIdx.x % 3 + 1 : 0); ++i) __syncthreads();
  if (blockIdx.x == first || blockIdx.x == second) *cell = blockIdx.x + 1;
}

KERNEL polls_for_its_block(int* arrived, int* turns) {
  __shared__ int seen;
  if (!threadIdx.x) atomicAdd(arrived, 1);
  do {
    __syncthreads();
    if (!threadIdx.x) seen = atomicAdd(arrived, 0), ++turns[blockIdx.x];
    __syncthreads();
  } while (seen < gridDim.x);
}
