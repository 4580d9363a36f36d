// Clusters and tensor maps through the host's API. It prints only what an H100 and an H200 agree on.
#include <cooperative_groups.h>
#include <cudaTypedefs.h>

#include <cstdio>
#include <cuda/barrier>
#include <cuda/ptx>
#include <vector>

namespace cg = cooperative_groups;
using Barrier = cuda::barrier<cuda::thread_scope_block>;

__global__ void histogram(int* counts) {
  __shared__ int bins[8];
  cg::cluster_group cluster = cg::this_cluster();
  if (threadIdx.x < 8) bins[threadIdx.x] = 0;
  cluster.sync();
  int bin = (blockIdx.x * blockDim.x + threadIdx.x) * 7 / 5 % (8 * cluster.num_blocks());
  atomicAdd(cluster.map_shared_rank(bins, bin / 8) + bin % 8, 1);
  cluster.sync();
  if (threadIdx.x < 8) atomicAdd(counts + 8 * cluster.block_rank() + threadIdx.x, bins[threadIdx.x]);
}

__global__ void __cluster_dims__(2) paired(int* counts) { atomicAdd(counts + cg::this_cluster().block_rank(), 1); }
__global__ void __cluster_dims__() in_any_cluster(int* counts) { atomicAdd(counts, 1); }
__global__ void __launch_bounds__(64, 1, 2) bounded(int* counts) { atomicAdd(counts, 1); }

__global__ void doubled(const __grid_constant__ CUtensorMap map) {
  __shared__ alignas(1024) int tile[8 * 32];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ Barrier barrier;
  if (!threadIdx.x) init(&barrier, blockDim.x), cuda::ptx::fence_proxy_async();
  __syncthreads();
  int corner[] = {int(32 * blockIdx.x), int(8 * blockIdx.y)};
  if (!threadIdx.x)
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, tile, &map, corner,
                                    cuda::device::barrier_native_handle(barrier));
  barrier.wait(threadIdx.x ? barrier.arrive() : cuda::device::barrier_arrive_tx(barrier, 1, sizeof tile));
  tile[threadIdx.x] = 2 * tile[threadIdx.x] + threadIdx.x;
  cuda::ptx::fence_proxy_async();
  __syncthreads();
  if (threadIdx.x) return;
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, corner, tile);
  cuda::ptx::cp_async_bulk_commit_group();
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>());
}

__global__ void reversed(int* data) {
  __shared__ alignas(16) int tile[256];
  __shared__ Barrier barrier;
  cg::thread_block block = cg::this_thread_block();
  if (!threadIdx.x) init(&barrier, blockDim.x);
  block.sync();
  cuda::memcpy_async(block, tile, data, cuda::aligned_size_t<16>(sizeof tile), barrier);
  barrier.arrive_and_wait();
  data[threadIdx.x] = tile[255 - threadIdx.x];
}

int* data;

void show(const char* what, cudaError_t status) {
  unsigned digest = 0;
  cudaGetLastError(), cudaDeviceSynchronize();
  for (int at = 0; at < 1024; ++at) digest = 31 * digest + data[at], data[at] = at;
  printf("%s: %s %08x\n", what, cudaGetErrorName(status), digest);
}

struct Launch : cudaLaunchConfig_t {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  Launch(dim3 grid, dim3 cluster) : cudaLaunchConfig_t{grid, 64, 0, 0, &attribute, 1} {
    attribute.val.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
};

void launch(const char* what, void (*kernel)(int*), dim3 grid, dim3 cluster) {
  Launch configuration(grid, cluster);
  show(what, cudaLaunchKernelEx(&configuration, kernel, data));
}

#define CHEVRONS(what, kernel, grid) kernel<<<grid, 64>>>(data), show(what, cudaGetLastError())

void clusters() {
  CHEVRONS("no cluster", histogram, 3);
  launch("four", histogram, 8, 4);
  launch("two by three", histogram, {4, 3}, {2, 3});
  launch("ragged", histogram, 6, 4);
  launch("empty", histogram, 6, {0, 0, 0});
  launch("partly empty", histogram, 6, {2, 0, 1});
  launch("sixteen", histogram, 16, 16);
  CHEVRONS("paired", paired, 6);
  CHEVRONS("paired and ragged", paired, 3);
  launch("paired twice", paired, 4, 2);
  launch("paired in fours", paired, 4, 4);
  launch("paired in ones", paired, 4, 1);
  CHEVRONS("any in none", in_any_cluster, 4);
  launch("any in two", in_any_cluster, 4, 2);
  launch("any in one", in_any_cluster, 4, 1);
  launch("within its bound", bounded, 4, 2);
  launch("past its bound", bounded, 4, 4);
  int most = 0, active = 0;
  Launch configuration(16, 2);
  cudaError_t status = cudaOccupancyMaxPotentialClusterSize(&most, histogram, &configuration);
  printf("largest: %s %d\n", cudaGetErrorName(status), most);
  show("allow", cudaFuncSetAttribute(histogram, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  status = cudaOccupancyMaxPotentialClusterSize(&most, histogram, &configuration);
  printf("largest: %s %d\n", cudaGetErrorName(status), most);
  status = cudaOccupancyMaxActiveClusters(&active, histogram, &configuration);
  printf("active: %s %d\n", cudaGetErrorName(status), active >= 66);
  launch("sixteen", histogram, 16, 16);
  launch("eighteen", histogram, 18, 18);
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, paired);
  printf("attributes: %d %d %d %d\n", attributes.clusterDimMustBeSet, attributes.requiredClusterWidth,
         attributes.requiredClusterHeight, attributes.requiredClusterDepth);
  int supported;
  cudaDeviceGetAttribute(&supported, cudaDevAttrClusterLaunch, 0);
  printf("supported: %d\n", supported);
}

struct Tensor {
  void* address = data;
  int type = CU_TENSOR_MAP_DATA_TYPE_INT32, rank = 2, swizzle = 3, fill = 0;
  cuuint64_t sizes[6] = {40, 20, 1, 1, 1, 1}, strides[5] = {192};
  cuuint32_t box[6] = {32, 8, 1, 1, 1, 1}, steps[6] = {1, 1, 1, 1, 1, 1};

  int encode(CUtensorMap* map, PFN_cuTensorMapEncodeTiled_v12000 function = cuTensorMapEncodeTiled) {
    return function(map, CUtensorMapDataType(type), rank, address, sizes, strides, box, steps,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CUtensorMapFloatOOBfill(fill));
  }
};

#define TRY(...) { Tensor t; __VA_ARGS__; printf("%s: %d\n", #__VA_ARGS__, t.encode(&map)); }

void tensor_maps() {
  CUtensorMap map;
  TRY(t.address = data + 1) TRY(t.address = data + 4) TRY(t.address = nullptr)
  TRY(t.rank = 0) TRY(t.rank = 1) TRY(t.rank = 5) TRY(t.rank = 6)
  TRY(t.type = 13) TRY(t.type = 16) TRY(t.swizzle = 2) TRY(t.swizzle = 4) TRY(t.fill = 1) TRY(t.fill = 1, t.type = 7)
  TRY(t.sizes[1] = 0) TRY(t.sizes[1] = 1ull << 32) TRY(t.sizes[1] = (1ull << 32) + 1) TRY(t.sizes[0] = 3)
  TRY(t.strides[0] = 0) TRY(t.strides[0] = 16) TRY(t.strides[0] = 200) TRY(t.strides[0] = 200, t.sizes[1] = 1)
  TRY(t.strides[0] = 1ull << 40) TRY(t.box[0] = 0) TRY(t.box[0] = 4) TRY(t.box[0] = 6) TRY(t.box[1] = 256)
  TRY(t.box[1] = 257) TRY(t.steps[1] = 0) TRY(t.steps[1] = 8) TRY(t.steps[1] = 9) TRY(t.steps[0] = 2)
  for (int rows : {227, 228, 229}) TRY(t.swizzle = 0, t.box[0] = 256, t.box[1] = rows)
  printf("last error: %s\n", cudaGetErrorName(cudaGetLastError()));

  void* found;
  cudaDriverEntryPointQueryResult result;
  cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, 0, &result);
  printf("entry point: %s %d\n", cudaGetErrorName(status), result);
  printf("encoded: %d\n", Tensor().encode(&map, PFN_cuTensorMapEncodeTiled_v12000(found)));
  doubled<<<dim3(2, 3), 256>>>(map), show("doubled", cudaGetLastError());
  printf("moved: %d\n", cuTensorMapReplaceAddress(&map, data + 8));
  doubled<<<dim3(2, 3), 256>>>(map), show("doubled further on", cudaGetLastError());
  reversed<<<1, 256>>>(data), show("reversed", cudaGetLastError());
}

int main() {
  cudaMallocManaged(&data, 4096);
  for (int at = 0; at < 1024; ++at) data[at] = at;
  clusters();
  tensor_maps();
}
