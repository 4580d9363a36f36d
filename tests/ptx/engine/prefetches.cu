// Each warp sums the tiles through a register pipeline that runs one load ahead, and the last load is dropped.
// Then the tiles' memory is used again, with no barrier first.
enum Twist { NONE, LAST_IS_USED, USED_AFTER_THE_BARRIER, ANOTHER_LOAD_IS_USED, BARRIERS_DIFFER };

__device__ __forceinline__ int fetch(const int* from) {
  int value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(unsigned(__cvta_generic_to_shared(from))));
  return value;
}

template <Twist twist>
__device__ __forceinline__ void pipeline(int* out, int steps) {
  __shared__ int tiles[2][64];
  int me = threadIdx.x, other = 63 - me, sum = 0;
  tiles[0][me] = tiles[1][me] = me;
  __syncthreads();
  int next = fetch(&tiles[0][other]);
#pragma unroll 1
  do {
    sum += next;
    __syncthreads();
    next = fetch(&tiles[steps % 2][other]);
    if (twist == ANOTHER_LOAD_IS_USED) sum += fetch(&tiles[1][me ^ 32]);
  } while (--steps);
  if (twist == LAST_IS_USED) sum += next;
  if (twist == BARRIERS_DIFFER && me < 32) {
    asm volatile("bar.sync 0; // the first warp's");
    out[me] = next;
    return;
  }
  tiles[1][me] = sum + 1;
  __syncthreads();
  out[me] = tiles[1][other] + (twist == USED_AFTER_THE_BARRIER ? next : 0);
}

#define KERNEL(twist) extern "C" __global__ void with_##twist(int* out, int steps) { pipeline<twist>(out, steps); }
KERNEL(NONE)
KERNEL(LAST_IS_USED)
KERNEL(USED_AFTER_THE_BARRIER)
KERNEL(ANOTHER_LOAD_IS_USED)
KERNEL(BARRIERS_DIFFER)

// The outer loop tests the spent counter again, so only its being zero shows that `next` is dropped.
extern "C" __global__ void in_rounds(int* out, int steps, int later_steps) {
  __shared__ int tile[64];
  int me = threadIdx.x, sum = 0;
  tile[me] = me;
  __syncthreads();
  int next = fetch(&tile[63 - me]);
#pragma unroll 1
  for (;;) {
    asm volatile("" : "+r"(steps));
    if (!steps) break;
    sum += next;
    __syncthreads();
    next = fetch(&tile[63 - me]);
    if (--steps) continue;
    tile[me] = me + 1;
    __syncthreads();
    out[me] = sum + tile[63 - me];
    if (later_steps) {
      steps = later_steps, later_steps = 0;
      next = fetch(&tile[63 - me]);
    }
  }
}
