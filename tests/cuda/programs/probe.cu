// Prints what the runtime answers. probe.h200.txt is its output on an H200; see test_runtime.py.
#include <cublas_v2.h>
#include <cstdio>
#include <cstdlib>

#define SHOW(...) show(#__VA_ARGS__, (__VA_ARGS__))
#define LAUNCH(...) (__VA_ARGS__, show(#__VA_ARGS__, cudaPeekAtLastError()))
#define VALUE(...) printf("%s = %lld\n", #__VA_ARGS__, (long long)(__VA_ARGS__))

void show(const char* what, cudaError_t status) {
  cudaError_t last = cudaGetLastError();
  printf("%s: %s, then %s\n", what, cudaGetErrorName(status), cudaGetErrorName(last));
}
void show(const char* what, cublasStatus_t status) { printf("%s: %s\n", what, cublasGetStatusName(status)); }

__device__ int table[4] = {1, 2, 3, 4};
__global__ void plain() {}
__global__ void opted() {}
__global__ void __launch_bounds__(128) bounded() {}
__global__ void tiled(float* x) {
  __shared__ float tile[5000];
  tile[threadIdx.x] = 1;
  __syncthreads();
  if (x) *x = tile[(int)*x];
}
__global__ void hungry(float* x, int n) {
  float kept[96];
  if (!x) return;
#pragma unroll
  for (int i = 0; i < 96; i++) kept[i] = x[i];
  for (int k = 0; k < n; k++)
#pragma unroll
    for (int i = 0; i < 96; i++) kept[i] = kept[i] * kept[(i + 1) % 96] + 1;
#pragma unroll
  for (int i = 0; i < 96; i++) x[i] = kept[i];
}
__global__ void greet() { printf("from the device\n"); }
__global__ void failing() { __trap(); }

void properties() {
  cudaDeviceProp p;
  SHOW(cudaGetDeviceProperties(&p, 1));
  SHOW(cudaGetDeviceProperties(&p, 0));
  VALUE(p.major), VALUE(p.minor), VALUE(p.multiProcessorCount), VALUE(p.warpSize), VALUE(p.l2CacheSize);
  VALUE(p.sharedMemPerBlock), VALUE(p.sharedMemPerBlockOptin), VALUE(p.sharedMemPerMultiprocessor);
  VALUE(p.reservedSharedMemPerBlock), VALUE(p.regsPerBlock), VALUE(p.regsPerMultiprocessor);
  VALUE(p.maxThreadsPerBlock), VALUE(p.maxThreadsPerMultiProcessor), VALUE(p.maxBlocksPerMultiProcessor);
  VALUE(p.maxThreadsDim[0]), VALUE(p.maxThreadsDim[2]), VALUE(p.maxGridSize[0]), VALUE(p.maxGridSize[1]);
  VALUE(p.totalConstMem), VALUE(p.memPitch), VALUE(p.textureAlignment), VALUE(p.memoryBusWidth);
  VALUE(p.managedMemory), VALUE(p.concurrentManagedAccess), VALUE(p.pageableMemoryAccess);
  VALUE(p.unifiedAddressing), VALUE(p.canMapHostMemory), VALUE(p.cooperativeLaunch), VALUE(p.integrated);
  VALUE(p.concurrentKernels), VALUE(p.memoryPoolsSupported), VALUE(p.persistingL2CacheMaxSize);
  int value = 0, low, high;
  for (int attribute = 0; attribute < 150; attribute++)
    if (getenv("EVERY_ATTRIBUTE"))
      printf("attribute %d: %d", attribute, cudaDeviceGetAttribute(&value, (cudaDeviceAttr)attribute, 0)), printf(" %d\n", value), cudaGetLastError();
  SHOW(cudaDeviceGetAttribute(&value, (cudaDeviceAttr)9999, 0));
  SHOW(cudaDeviceGetAttribute(&value, cudaDevAttrClockRate, 3));
  SHOW(cudaDeviceGetAttribute(&value, cudaDevAttrClockRate, 0)), VALUE(value);
  SHOW(cudaSetDevice(1));
  SHOW(cudaDeviceGetStreamPriorityRange(&low, &high)), VALUE(low), VALUE(high);
  size_t size;
  for (auto limit : {cudaLimitStackSize, cudaLimitPrintfFifoSize, cudaLimitMallocHeapSize})
    SHOW(cudaDeviceGetLimit(&size, limit)), VALUE(size);
  SHOW(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 32 << 20));
  SHOW(cudaDeviceGetLimit(&size, cudaLimitMallocHeapSize)), VALUE(size);
  SHOW(cudaDeviceGetLimit(&size, (cudaLimit)99));
  printf("%s; %s\n", cudaGetErrorString(cudaErrorInvalidValue), cudaGetErrorString((cudaError_t)12345));
}

void kind_of(const void* pointer) {
  cudaPointerAttributes a;
  cudaError_t status = cudaPointerGetAttributes(&a, pointer);
  printf("status %d, type %d, device %d, on device %d, on host %d\n", status, a.type, a.device,
         a.devicePointer != nullptr, a.hostPointer != nullptr);
}

void memory() {
  static char host[1 << 16];
  char *device, *other, *pinned, *managed, *none = host;
  size_t pitch, size;
  SHOW(cudaMalloc(&none, 0)), VALUE(none == nullptr);
  SHOW(cudaMalloc(&none, 1ull << 50));
  SHOW(cudaMalloc((void**)nullptr, 4));
  SHOW(cudaMallocManaged(&none, 0));
  SHOW(cudaMallocHost(&none, 0));
  SHOW(cudaMalloc(&device, 1024)), VALUE((size_t)device % 256);
  SHOW(cudaMallocPitch(&other, &pitch, 100, 3)), VALUE(pitch);
  SHOW(cudaMallocHost(&pinned, 1024));
  SHOW(cudaMallocManaged(&managed, 1024));
  kind_of(device + 8), kind_of(pinned), kind_of(managed), kind_of(host), kind_of(nullptr);
  SHOW(cudaMemset(device, 0, 1024));
  SHOW(cudaMemset(device, 0, 1025));
  SHOW(cudaMemset(host, 0, 4));
  SHOW(cudaMemset(pinned, 0, 1024));
  SHOW(cudaMemset(nullptr, 0, 0));
  SHOW(cudaMemcpy(device, host, 1025, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(host, device + 1000, 25, cudaMemcpyDeviceToHost));
  SHOW(cudaMemcpy(host, device, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(device, host, 4, cudaMemcpyDeviceToHost));
  SHOW(cudaMemcpy(device, host, 4, cudaMemcpyDeviceToDevice));
  SHOW(cudaMemcpy(host, device, 4, cudaMemcpyDeviceToDevice));
  SHOW(cudaMemcpy(device, device + 8, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(device, device + 8, 4, cudaMemcpyDeviceToHost));
  SHOW(cudaMemcpy(device, host, 4, cudaMemcpyHostToHost));
  SHOW(cudaMemcpy(host, device, 4, cudaMemcpyHostToHost));
  SHOW(cudaMemcpy(host, host + 8, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(pinned, device, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(device, pinned, 4, cudaMemcpyDeviceToDevice));
  SHOW(cudaMemcpy(device, host, 4, (cudaMemcpyKind)7));
  SHOW(cudaMemcpy(nullptr, host, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(device, nullptr, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(nullptr, nullptr, 0, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy2D(other, pitch, host, 50, 100, 3, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy2D(other, pitch, host, 100, 100, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy2D(other, pitch, host, 100, 100, 3, cudaMemcpyDefault));
  SHOW(cudaMemset2D(other, 50, 0, 100, 3));
  SHOW(cudaMemcpyToSymbol(table, host, 17));
  SHOW(cudaMemcpyToSymbol(table, host, 8, 12));
  SHOW(cudaMemcpyToSymbol(host, host, 4));
  SHOW(cudaMemcpyToSymbol(table, host, 4, 0, cudaMemcpyDeviceToHost));
  SHOW(cudaMemcpyFromSymbol(host, table, 4, 8)), VALUE(host[0]);
  SHOW(cudaGetSymbolSize(&size, table)), VALUE(size);
  SHOW(cudaHostGetDevicePointer(&none, host, 0));
  SHOW(cudaHostUnregister(host));
  SHOW(cudaHostRegister(host, sizeof host, 0));
  SHOW(cudaHostRegister(host, sizeof host, 0));
  kind_of(host);
  SHOW(cudaHostUnregister(host));
  SHOW(cudaFree(nullptr));
  SHOW(cudaFree(host));
  SHOW(cudaFree(device + 4));
  SHOW(cudaFreeHost(device));
  SHOW(cudaFreeHost(host));
  SHOW(cudaFree(pinned));
  SHOW(cudaFree(device));
  SHOW(cudaFree(device));
  SHOW(cudaMemcpy(device, host, 4, cudaMemcpyHostToDevice));
  SHOW(cudaFreeHost(managed));
}

void events() {
  cudaEvent_t first, second, untimed;
  float time;
  cudaEventCreate(&first), cudaEventCreate(&second), cudaEventCreateWithFlags(&untimed, cudaEventDisableTiming);
  SHOW(cudaEventQuery(first));
  SHOW(cudaEventSynchronize(first));
  SHOW(cudaEventElapsedTime(&time, first, second));
  cudaEventRecord(first), cudaEventRecord(second), cudaEventRecord(untimed), cudaDeviceSynchronize();
  SHOW(cudaEventElapsedTime(&time, first, second));
  SHOW(cudaEventElapsedTime(&time, first, untimed));
  SHOW(cudaEventRecord(nullptr));
  SHOW(cudaStreamDestroy(nullptr));
  SHOW(cudaStreamQuery(cudaStreamPerThread));
}

template <class Kernel> void occupancy(const char* name, Kernel kernel) {
  cudaFuncAttributes a;
  cudaFuncGetAttributes(&a, kernel);
  printf("%s: %d registers, %zu shared, %d threads, %d dynamic, ptx %d, binary %d\n", name, a.numRegs,
         a.sharedSizeBytes, a.maxThreadsPerBlock, a.maxDynamicSharedSizeBytes, a.ptxVersion, a.binaryVersion);
  for (size_t shared : {0, 1000, 20000, 48 << 10, 100 << 10}) {
    printf("  %zu:", shared);
    for (int threads : {1, 32, 96, 100, 256, 640, 1024, 1025}) {
      int blocks = -1;
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared);
      printf(" %d", blocks);
    }
    printf("\n");
  }
  int grid, block;
  SHOW(cudaOccupancyMaxPotentialBlockSize(&grid, &block, kernel)), VALUE(grid), VALUE(block);
}

void launches() {
  LAUNCH(plain<<<0, 1>>>());
  LAUNCH(plain<<<1, 0>>>());
  LAUNCH(plain<<<1, 1025>>>());
  LAUNCH(plain<<<1, dim3(32, 32, 2)>>>());
  LAUNCH(plain<<<1, dim3(1, 1, 65)>>>());
  LAUNCH(plain<<<dim3(1, 65536), 1>>>());
  LAUNCH(plain<<<1, 1, 48 << 10>>>());
  LAUNCH(plain<<<1, 1, (48 << 10) + 1>>>());
  LAUNCH(tiled<<<1, 1, 30000>>>(nullptr));
  LAUNCH(bounded<<<1, 129>>>());
  LAUNCH(hungry<<<1, 1024>>>(nullptr, 0));
  LAUNCH(hungry<<<1, 256>>>(nullptr, 0));
  SHOW(cudaFuncSetAttribute(opted, cudaFuncAttributeMaxDynamicSharedMemorySize, (227 << 10) + 1));
  SHOW(cudaFuncSetAttribute(tiled, cudaFuncAttributeMaxDynamicSharedMemorySize, 227 << 10));
  SHOW(cudaFuncSetAttribute(opted, cudaFuncAttributeMaxDynamicSharedMemorySize, 1000));
  LAUNCH(opted<<<1, 1, 2000>>>());
  SHOW(cudaFuncSetAttribute(opted, cudaFuncAttributeMaxDynamicSharedMemorySize, 227 << 10));
  SHOW(cudaFuncSetAttribute(opted, cudaFuncAttributePreferredSharedMemoryCarveout, 101));
  LAUNCH(opted<<<1, 1, 227 << 10>>>());
  SHOW(cudaLaunchKernel((void*)events, 1, 1, nullptr, 0, 0));
  SHOW(cudaLaunchCooperativeKernel((void*)plain, 132 * 32 + 1, 1, nullptr, 0, 0));
  SHOW(cudaLaunchCooperativeKernel((void*)plain, 4, 32, nullptr, 0, 0));
  plain<<<0, 1>>>();
  plain<<<1, 1>>>();
  SHOW(cudaDeviceSynchronize());
  occupancy("plain", plain), occupancy("opted", opted), occupancy("bounded", bounded);
  occupancy("tiled", tiled), occupancy("hungry", hungry);
  greet<<<1, 1>>>();
  printf("from the host\n");
  cudaDeviceSynchronize();
}

void products() {
  cublasHandle_t blas;
  float *x, one = 1, zero = 0, result = -1;
  cudaMalloc(&x, 4096), cudaMemset(x, 0, 4096), cublasCreate(&blas);
  auto N = CUBLAS_OP_N;
  SHOW(cublasSgemm(nullptr, N, N, 4, 4, 4, &one, x, 4, x, 4, &zero, x + 64, 4));
  SHOW(cublasSgemm(blas, N, N, 4, 4, 4, &one, x, 3, x, 4, &zero, x + 64, 4));
  SHOW(cublasSgemm(blas, N, N, -1, 4, 4, &one, x, 4, x, 4, &zero, x + 64, 4));
  SHOW(cublasSgemm(blas, N, N, 0, 4, 4, &one, x, 4, x, 4, &zero, x + 64, 4));
  SHOW(cublasSgemv(blas, N, 4, 4, &one, x, 4, x, 0, &zero, x + 64, 1));
  SHOW(cublasSdot(blas, 0, x, 1, x, 1, &result)), VALUE(result);
  auto half = CUDA_R_16F, single = CUDA_R_32F;
  SHOW(cublasGemmEx(blas, N, N, 4, 4, 4, &one, x, half, 4, x, single, 4, &zero, x + 64, single, 4, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  SHOW(cublasGemmEx(blas, N, N, 4, 4, 4, &one, x, single, 4, x, single, 4, &zero, x + 64, single, 4, CUBLAS_COMPUTE_16F, CUBLAS_GEMM_DEFAULT));
  SHOW(cublasDestroy(blas));
}

int main(int count, char**) {
  if (count == 1) return properties(), memory(), events(), launches(), products(), 0;
  void* memory;
  failing<<<1, 1>>>();
  SHOW(cudaDeviceSynchronize());
  SHOW(cudaGetLastError());
  SHOW(cudaMalloc(&memory, 4));
  LAUNCH(plain<<<1, 1>>>());
}
