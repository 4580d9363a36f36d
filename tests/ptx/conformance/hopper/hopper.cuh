#define tid threadIdx.x
typedef unsigned long long u64;
extern __shared__ __align__(1024) unsigned smem[];

__device__ inline unsigned at(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ inline void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void copy(unsigned* to, const unsigned* from, int words) {
  for (int i = tid; i < words; i += blockDim.x) to[i] = from[i];
}
__device__ inline void stage(const unsigned* from, int words) {
  copy(smem, from, words);
  fence_proxy();
  __syncthreads();
}

__device__ inline u64 descriptor(unsigned address, u64 leading, u64 stride, u64 swizzle = 0, u64 phase = 0) {
  return (address & 0x3FFFF) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | phase << 49 | swizzle << 62;
}

__device__ inline void init(u64* bar, unsigned count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at(bar)), "r"(count) : "memory");
  fence_proxy();
}
__device__ inline void expect(u64* bar, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at(bar)), "r"(bytes) : "memory");
}
__device__ inline void arrive(u64* bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at(bar)) : "memory"); }
__device__ inline bool is_over(u64* bar, unsigned parity) {
  unsigned over;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(over) : "r"(at(bar)), "r"(parity) : "memory");
  return over;
}
__device__ inline void wait(u64* bar, unsigned parity) {
  for (long long start = clock64(); !is_over(bar, parity);)
    if (clock64() - start > 1 << 30) __trap();  // or a mistake would hang the GPU
}

__device__ inline void bulk_load(unsigned to, const void* from, unsigned bytes, unsigned bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(bar) : "memory");
}
__device__ inline void bulk_store(void* to, unsigned from, unsigned bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
__device__ inline void finish_stores() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory"); }

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
__device__ inline unsigned in_block(unsigned address, unsigned rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
#define SPECIAL(name) ({ unsigned value; asm("mov.u32 %0, %%" name ";" : "=r"(value)); value; })
