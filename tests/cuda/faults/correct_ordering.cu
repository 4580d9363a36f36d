// Synchronisation that looks wrong and is right. suite.cuh says how to read this.
#include "suite.cuh"

// As the CUDA programming guide has it: a fence before the ticket, and volatile reads after it.
namespace last_block_reduction {
__device__ unsigned tickets;
__global__ void total(const int* in, volatile int* partial, int* out) {
  __shared__ bool last;
  int sum = __reduce_add_sync(~0u, in[blockIdx.x * 32 + threadIdx.x]);
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = sum;
    __threadfence();
    last = atomicInc(&tickets, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (!last) return;
  sum = __reduce_add_sync(~0u, threadIdx.x < gridDim.x ? partial[threadIdx.x] : 0);
  if (threadIdx.x == 0) *out = sum, tickets = 0;
}
bool run() {
  int *in = counting(256), *partial = unwritten(8), *out = unwritten(1);
  for (int again = 0; again < 2; again++) total<<<8, 32>>>(in, partial, out);
  return is(out, sum_below(256));
}
}
CORRECT(last_block_reduction)

// As NVIDIA's sample has it: the last block reads through a plain pointer, with no second fence.
namespace last_block_with_plain_reads {
__global__ void total(int* partial, unsigned* tickets, int* out) {
  __shared__ bool last;
  partial[blockIdx.x * 64 + threadIdx.x] = blockIdx.x;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = atomicAdd(tickets, 1) == gridDim.x - 1;
  __syncthreads();
  if (!last) return;
  int sum = 0;
  for (int block = 0; block < gridDim.x; block++) sum += partial[block * 64 + 63 - threadIdx.x];
  out[threadIdx.x] = sum;
}
bool run() {
  int* out = unwritten(64);
  total<<<6, 64>>>(unwritten(6 * 64), zeros<unsigned>(1), out);
  return holds(out, 64, [](int) { return sum_below(6); });
}
}
CORRECT(last_block_with_plain_reads)

namespace lock_taken_by_every_lane {
__global__ void add(int* lock, int* total) {
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  *total += threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}
bool run() {
  int* total = zeros(1);
  add<<<3, 40>>>(zeros(1), total);
  return is(total, 3 * sum_below(40));
}
}
CORRECT(lock_taken_by_every_lane)

namespace lock_held_for_a_whole_block {
__global__ void add(int* lock, int* totals) {
  if (threadIdx.x == 0) {
    while (atomicCAS(lock, 0, 1)) __nanosleep(20);
    __threadfence();
  }
  __syncthreads();
  totals[(threadIdx.x + blockIdx.x) % 64] += 1;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    atomicExch(lock, 0);
  }
}
bool run() {
  int* totals = zeros(64);
  add<<<5, 64>>>(zeros(1), totals);
  return holds(totals, 64, [](int) { return 5; });
}
}
CORRECT(lock_held_for_a_whole_block)

namespace ticket_lock_in_shared_memory {
__global__ void add(int* out) {
  __shared__ int next, total;
  __shared__ volatile int serving;
  if (threadIdx.x == 0) next = serving = total = 0;
  __syncthreads();
  int ticket = atomicAdd_block(&next, 1);
  while (serving != ticket) {}
  __threadfence_block();
  total += threadIdx.x;
  __threadfence_block();
  serving = ticket + 1;
  __syncthreads();
  if (threadIdx.x == 0) *out = total;
}
bool run() {
  int* out = unwritten(1);
  add<<<1, 48>>>(out);
  return is(out, sum_below(48));
}
}
CORRECT(ticket_lock_in_shared_memory)

namespace swap_loop_from_a_plain_read {
__global__ void largest(const float* in, float* out) {
  int *bits = reinterpret_cast<int*>(out), seen = *bits, assumed;
  float mine = in[blockIdx.x * blockDim.x + threadIdx.x];
  do {
    assumed = seen;
    seen = atomicCAS(bits, assumed, __float_as_int(fmaxf(mine, __int_as_float(assumed))));
  } while (seen != assumed);
}
bool run() {
  float* out = zeros<float>(1);
  largest<<<4, 64>>>(counting<float>(256), out);
  return is(out, 255);
}
}
CORRECT(swap_loop_from_a_plain_read)

namespace stores_of_equal_bits {
__global__ void any_odd(const int* in, int* found, int* out) {
  __shared__ int seen;
  seen = 0;
  __syncthreads();
  if (in[threadIdx.x] % 2) seen = 1, *found = 1;
  __syncthreads();
  out[blockIdx.x] = seen;
}
bool run() {
  int *found = zeros(1), *out = unwritten(3);
  any_odd<<<3, 96>>>(counting(96), found, out);
  return is(found, 1) && holds(out, 3, [](int) { return 1; });
}
}
CORRECT(stores_of_equal_bits)

namespace neighbouring_bytes {
__global__ void interleave(char* out) {
  __shared__ char bytes[64];
  bytes[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x * gridDim.x + blockIdx.x] = bytes[63 - threadIdx.x];
}
bool run() {
  char* out = unwritten<char>(192);
  interleave<<<3, 64>>>(out);
  return holds(out, 192, [](int i) { return 63 - i / 3; });
}
}
CORRECT(neighbouring_bytes)

namespace return_before_a_barrier {
__global__ void reverse(int* data, int n) {
  __shared__ int staged[128];
  if (threadIdx.x >= n) return;
  staged[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = staged[n - 1 - threadIdx.x];
}
bool run() {
  int* data = counting(50);
  reverse<<<1, 128>>>(data, 50);
  return holds(data, 50, [](int i) { return 49 - i; });
}
}
CORRECT(return_before_a_barrier)

// The state and the sum share a word, so no fence is needed.
namespace decoupled_look_back {
constexpr unsigned long long OWN = 1ull << 32, INCLUSIVE = 2ull << 32;
__global__ void scan(volatile unsigned long long* states, int* out) {
  int block = blockIdx.x, before = 0;
  states[block] = (block ? OWN : INCLUSIVE) | block;
  for (int other = block - 1; other >= 0; other--) {
    unsigned long long state;
    while (!(state = states[other])) {}
    before += int(state);
    if (state & INCLUSIVE) break;
  }
  states[block] = INCLUSIVE | (before + block);
  out[block] = before;
}
bool run() {
  int* out = unwritten(40);
  scan<<<40, 1>>>(zeros<unsigned long long>(40), out);
  return holds(out, 40, sum_below);
}
}
CORRECT(decoupled_look_back)

namespace first_block_waits_for_the_last {
__global__ void pass(int* message, volatile int* ready, int* out) {
  if (blockIdx.x == gridDim.x - 1) {
    *message = 42;
    __threadfence();
    *ready = 1;
  } else if (blockIdx.x == 0) {
    while (!*ready) {}
    __threadfence();
    *out = *message;
  }
}
bool run() {
  int* out = unwritten(1);
  pass<<<20, 1>>>(unwritten(1), zeros(1), out);
  return is(out, 42);
}
}
CORRECT(first_block_waits_for_the_last)

namespace producer_and_consumer_by_named_barriers {
__global__ void relay(const int* in, int* out, int rounds) {
  __shared__ int slots[32];
  int lane = threadIdx.x % 32, sum = 0;
  for (int round = 0; round < rounds; round++) {
    if (threadIdx.x < 32) {
      if (round) asm volatile("bar.sync 2, 64;" ::: "memory");
      slots[lane] = in[32 * round + lane];
      asm volatile("bar.arrive 1, 64;" ::: "memory");
    } else {
      asm volatile("bar.sync 1, 64;" ::: "memory");
      sum += slots[31 - lane];
      if (round + 1 < rounds) asm volatile("bar.arrive 2, 64;" ::: "memory");
    }
  }
  if (threadIdx.x >= 32) out[lane] = sum;
}
bool run() {
  int* out = unwritten(32);
  relay<<<1, 64>>>(counting(96), out, 3);
  return holds(out, 32, [](int i) { return 3 * (31 - i) + 96; });
}
}
CORRECT(producer_and_consumer_by_named_barriers)

namespace shuffles_that_meet_from_two_branches {
__global__ void exchange(const int* in, int* out) {
  if (threadIdx.x % 2) out[threadIdx.x] = __shfl_xor_sync(~0u, in[threadIdx.x], 1);
  else atomicAdd(&out[threadIdx.x], __shfl_xor_sync(~0u, -(int)threadIdx.x, 1));
}
bool run() {
  int* out = zeros(32);
  exchange<<<1, 32>>>(counting(32), out);
  return holds(out, 32, [](int i) { return i % 2 ? 1 - i : i + 1; });
}
}
CORRECT(shuffles_that_meet_from_two_branches)

// The compiler merges the two stores into one, behind the barrier.
namespace store_and_return_before_a_barrier {
__global__ void reverse(const int* in, int* out, int n) {
  __shared__ int staged[128];
  if (threadIdx.x >= n) {
    out[threadIdx.x] = 0;
    return;
  }
  staged[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = staged[n - 1 - threadIdx.x];
}
bool run() {
  int* out = unwritten(128);
  reverse<<<1, 128>>>(counting(64), out, 64);
  return holds(out, 128, [](int i) { return i < 64 ? 63 - i : 0; });
}
}
CORRECT(store_and_return_before_a_barrier)

namespace threads_leave_a_reduction_as_they_finish {
__global__ void total(const int* in, int* out) {
  __shared__ int partial[128];
  partial[threadIdx.x] = in[threadIdx.x];
  for (int step = 64; step; step /= 2) {
    __syncthreads();
    if (threadIdx.x >= step) return;
    partial[threadIdx.x] += partial[threadIdx.x + step];
  }
  *out = partial[0];
}
bool run() {
  int* out = unwritten(1);
  total<<<1, 128>>>(counting(128), out);
  return is(out, sum_below(128));
}
}
CORRECT(threads_leave_a_reduction_as_they_finish)

namespace hash_table_by_compare_and_swap {
__global__ void insert(int* keys, int* counts) {
  int key = 1 + threadIdx.x % 20;
  for (int slot = key * 8 % 32;; slot = (slot + 1) % 32) {
    int seen = keys[slot];
    if (seen == 0) seen = atomicCAS(&keys[slot], 0, key);
    if (seen == 0) atomicAdd(counts, 1);
    if (seen == 0 || seen == key) return;
  }
}
bool run() {
  int* counts = zeros(1);
  insert<<<3, 64>>>(zeros(32), counts);
  return is(counts, 20);
}
}
CORRECT(hash_table_by_compare_and_swap)

// As frameworks add to a byte or a half: the loop swaps the whole word around it.
namespace swap_loop_on_part_of_a_word {
__device__ void add(unsigned char* byte, unsigned amount) {
  size_t offset = reinterpret_cast<size_t>(byte) & 3;
  unsigned *word = reinterpret_cast<unsigned*>(byte - offset), seen = *word, assumed, shift = 8 * offset;
  do {
    assumed = seen;
    unsigned sum = ((assumed >> shift) + amount) & 255;
    seen = atomicCAS(word, assumed, (assumed & ~(255u << shift)) | sum << shift);
  } while (seen != assumed);
}
__global__ void count(unsigned char* bins) { add(bins + threadIdx.x % 8, 1); }
bool run() {
  unsigned char* bins = zeros<unsigned char>(8);
  count<<<2, 64>>>(bins);
  return holds(bins, 8, [](int) { return 16; });
}
}
CORRECT(swap_loop_on_part_of_a_word)

// As split-K products do it: each block waits for its turn, and passes it on with a release.
namespace blocks_take_turns_by_a_semaphore {
__global__ void accumulate(int* turn, int* totals) {
  int seen = -1;
  while (__syncthreads_and(seen != blockIdx.x))
    if (threadIdx.x == 0) asm volatile("ld.global.acquire.gpu.b32 %0, [%1];" : "=r"(seen) : "l"(turn) : "memory");
  totals[(threadIdx.x + blockIdx.x) % 64] += blockIdx.x;
  __syncthreads();
  if (threadIdx.x == 0) asm volatile("st.global.release.gpu.b32 [%0], %1;" ::"l"(turn), "r"(blockIdx.x + 1) : "memory");
}
bool run() {
  int* totals = zeros(64);
  accumulate<<<6, 64>>>(zeros(1), totals);
  return holds(totals, 64, [](int) { return sum_below(6); });
}
}
CORRECT(blocks_take_turns_by_a_semaphore)

namespace search_stopped_by_a_volatile_flag {
__global__ void search(const int* in, int* out, int n) {
  __shared__ volatile int found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  if (found) return;
  for (int i = threadIdx.x; i < n && !found; i += blockDim.x)
    if (in[i] == 100) found = 1, *out = i;
}
bool run() {
  int* out = unwritten(1);
  search<<<1, 64>>>(counting(256), out, 256);
  return is(out, 100);
}
}
CORRECT(search_stopped_by_a_volatile_flag)

namespace work_taken_from_a_queue {
__global__ void squares(int* next, int* out, int n) {
  __shared__ int task;
  for (;;) {
    if (threadIdx.x == 0) task = atomicAdd(next, 1);
    __syncthreads();
    int mine = task;
    __syncthreads();
    if (mine >= n) return;
    out[32 * mine + threadIdx.x] = mine * mine;
  }
}
bool run() {
  int* out = unwritten(320);
  squares<<<3, 32>>>(zeros(1), out, 10);
  return holds(out, 320, [](int i) { return (i / 32) * (i / 32); });
}
}
CORRECT(work_taken_from_a_queue)

// Of two children, the second to arrive goes on to the parent.
namespace tree_summed_from_its_leaves {
__global__ void climb(int* sums, int* arrivals) {
  int node = 64 + blockIdx.x * blockDim.x + threadIdx.x;
  sums[node] = node - 64;
  for (node /= 2; node; node /= 2) {
    __threadfence();
    if (atomicAdd(&arrivals[node], 1) == 0) return;
    __threadfence();
    sums[node] = sums[2 * node] + sums[2 * node + 1];
  }
}
bool run() {
  int* sums = unwritten(128);
  climb<<<4, 16>>>(sums, zeros(64));
  return is(sums + 1, sum_below(64));
}
}
CORRECT(tree_summed_from_its_leaves)
