// Each kernel is correct if `fault` is 0, and otherwise has the fault of that number.
#include "hopper.cuh"
#define KERNEL extern "C" __global__ void
#define MAP const __grid_constant__ Map map
struct alignas(64) Map { char bytes[128]; };

__device__ void multiply(float (&d)[4], u64 a, u64 b) {
  asm volatile("wgmma.fence.sync.aligned;"
               "wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3}, %4, %5, 1, 1, 1;"
               "wgmma.commit_group.sync.aligned;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b) : "memory");
}
template <int left>
__device__ void await(float (&d)[4]) {
  asm volatile("wgmma.wait_group.sync.aligned %4;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "n"(left) : "memory");
}

// Two warpgroups multiply tiles of ones, from two buffers in turn.
KERNEL products(float* out, int fault) {
  __shared__ __align__(128) float a[2][512], b[2][64];
  float d[4] = {};
  for (int turn = 0; turn < 4; ++turn) {
    a[turn % 2][tid] = a[turn % 2][256 + tid] = 1;
    if (tid < 64 && !(fault == 1 && tid == 9)) b[turn % 2][tid] = 1;
    if (fault != 2) fence_proxy();
    if (fault != 3) __syncthreads();
    multiply(d, descriptor(at(a[turn % 2]), 128, 256), descriptor(at(b[turn % 2]) + (fault == 4 ? tid / 32 % 2 * 16 : 0), fault == 5 ? 512 : 128, 256));
    if (fault == 6) await<2>(d);
    else await<1>(d);
    if (fault != 7) __syncthreads();
  }
  if (fault != 8) await<0>(d);
  out[tid] = d[0] + d[1] + d[2] + d[3];
}

// A warp loads tiles for a warpgroup, of which one thread gives each buffer back.
KERNEL specialised(float* out, int fault, const float* in) {
  __shared__ u64 full[2], empty[2];
  if (!tid)
    for (int i = 0; i < 2; ++i) init(full + i, 1), init(empty + i, 1);
  if (fault != 1) __syncthreads();
  float d[4] = {};
  for (int turn = 0; turn < 6; ++turn) {
    unsigned tile = at(smem + turn % 2 * 512);
    if (tid == 128) {
      if (fault != 2) wait(empty + turn % 2, turn / 2 % 2 ^ 1);
      expect(full + turn % 2, fault == 3 ? 2064 : fault == 4 ? 1024 : 2048);
      for (int half = 0; half < 2; ++half) bulk_load(tile + 1024 * half, in, fault == 5 ? 1020 : 1024, at(full + turn % 2));
    } else if (tid < 128) {
      if (fault != 6 || tid < 96) wait(full + turn % 2, turn / 2 % 2);
      multiply(d, descriptor(tile, 128, 256), descriptor(tile, 128, 256));
      if (fault != 7) await<0>(d);
      if (tid == 40) arrive(empty + turn % 2);
    }
  }
  if (tid < 128) await<0>(d), out[tid] = d[0] + d[1] + d[2] + d[3];
}

KERNEL leaves_early(float* out, int fault) {
  __shared__ u64 bar;
  if (!tid) init(&bar, 1), expect(&bar, 64), bulk_load(at(smem), out, 64, at(&bar));
}

// Stores two rows through one buffer, and reads the second back.
KERNEL stores(float* out, int fault) {
  for (int turn = 0; turn < 2; ++turn) {
    reinterpret_cast<float*>(smem)[tid] = turn + 1;
    if (fault != 1) fence_proxy();
    if (fault != 2) __syncthreads();
    if (tid == 63) {
      bulk_store(out + 64 * turn + (fault == 3) + (fault == 4) * 132, at(smem), 256);
      if (fault != 5) asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      if (fault != 6) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
    if (fault != 7) __syncthreads();
  }
  if (tid == 63 && fault != 8) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  __syncthreads();
  out[128 + tid] = out[64 + tid];
}

// Moves a box of 8 rows of 16 from one corner to another.
KERNEL boxes(float* out, int fault, MAP) {
  __shared__ u64 bar;
  if (tid) return;
  init(&bar, 1), expect(&bar, 512);
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(at(smem) + 64 * (fault == 1)), "l"(&map), "r"(fault == 2 ? 1 : 0), "r"(-4), "r"(at(&bar)) : "memory");
  if (fault != 3) wait(&bar, 0);
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2];"
               ::"l"(fault == 4 ? (const void*)out : &map), "r"(fault == 5 ? -1 : fault == 6 ? 10 : 4), "r"(at(smem)) : "memory");
  if (fault == 7) asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];" ::"l"(&map), "r"(at(smem)));
}

KERNEL tail(float* out, int adds, MAP) {
  reinterpret_cast<float*>(smem)[tid] = 1;
  fence_proxy(), __syncthreads();
  if (!tid && adds) asm volatile("cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.bulk_group [%0, {0}], [%1];" ::"l"(&map), "r"(at(smem)));
  if (!tid && !adds) asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];" ::"l"(&map), "r"(at(smem)));
}

// Each block of a pair reads the other's array.
KERNEL __cluster_dims__(2) pairs(float* out, int fault) {
  __shared__ float own[64];
  own[tid] = blockIdx.x;
  if (fault == 1) __syncthreads();
  else sync_cluster();
  unsigned other = fault == 2 ? 2 : SPECIAL("cluster_ctarank") ^ 1;
  if (fault != 3 || !blockIdx.x)
    out[64 * blockIdx.x + tid] = static_cast<float*>(__cluster_map_shared_rank(own, other))[tid + (fault == 4)];
  if (fault == 5) __syncthreads(), own[63 - tid] = 7;
  if (fault != 3 && fault != 6) sync_cluster();
}

// The first block of a pair loads twice for both.
KERNEL __cluster_dims__(2) multicast(float* out, int fault, const float* in) {
  __shared__ u64 full, empty;
  if (!tid) init(&full, 1), init(&empty, fault == 1 ? 1 : 2);
  if (fault == 2) __syncthreads();
  else sync_cluster();
  float sum = 0;
  for (int turn = 0; turn < 2; ++turn) {
    if (!tid) expect(&full, 256);
    if (!tid && blockIdx.x % 2 == 0) {
      wait(&empty, turn ^ 1);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                   " [%0], [%1], 256, [%2], 3;" ::"r"(at(smem)), "l"(in), "r"(at(&full)) : "memory");
    }
    wait(&full, turn);
    sum += reinterpret_cast<float*>(smem)[tid];
    if (fault != 3) __syncthreads();
    if (!tid) asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(at(&empty), 0)) : "memory");
  }
  out[64 * blockIdx.x + tid] = sum;
  sync_cluster();
}
