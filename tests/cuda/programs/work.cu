// Correct code that uses much of the runtime and cuBLAS. work.h200.txt is its output on an H200.
// The numbers are small integers, so every order of summation gives the same bits.
#include <cooperative_groups.h>
#include <cublas_v2.h>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define OK(...) if (int status = (__VA_ARGS__)) printf("line %d: status %d\n", __LINE__, status), exit(9)

template <class T> struct Array {
  T* data;
  int size;
  Array(int size, int seed) : size(size) {
    std::vector<T> host(size);
    for (int i = 0; i < size; i++) host[i] = T(float((i * i * 3 + seed * (i + 1)) % 7 - 3));
    OK(cudaMalloc(&data, size * sizeof(T)));
    OK(cudaMemcpy(data, host.data(), size * sizeof(T), cudaMemcpyHostToDevice));
  }
  ~Array() { cudaFree(data); }
  operator T*() { return data; }
  void show(const char* what) {
    std::vector<T> host(size);
    OK(cudaMemcpy(host.data(), data, size * sizeof(T), cudaMemcpyDefault));
    double sum = 0;
    for (int i = 0; i < size; i++) sum += double(float(host[i])) * (i % 31 + 1);
    printf("%s: %.1f\n", what, sum);
  }
};

struct Lifelong {
  Array<int> array{8, 1};
  Lifelong() { array.show("before main"); }
  ~Lifelong() { printf("after main\n"); }
};

__constant__ int factors[4];
__device__ int total;
__managed__ int calls = 5;
struct Step { char padded; double by; short times; };

__global__ void scale(int* x, Step step) {
  x[threadIdx.x] = x[threadIdx.x] * factors[threadIdx.x % 4] + step.by * step.times;
  atomicAdd(&total, x[threadIdx.x]);
  if (threadIdx.x == 0) calls++;
}
__global__ void add(int* x, int n) { x[threadIdx.x] += n; }
__global__ void rotate(int* x) {
  auto grid = cooperative_groups::this_grid();
  int kept = x[(grid.thread_rank() + 33) % grid.size()];
  grid.sync();
  x[grid.thread_rank()] = kept;
}

void launches() {
  Array<int> x(64, 2);
  int host[4] = {1, 2, 3, 4}, *address, n = 3;
  OK(cudaMemcpyToSymbol(factors, host, sizeof host));
  scale<<<1, 64>>>(x, {'a', 2.0, 3});
  OK(cudaMemcpyFromSymbol(host, total, 4));
  printf("total %d, calls %d\n", host[0], calls);
  OK(cudaGetSymbolAddress((void**)&address, total));
  add<<<1, 1>>>(address, 100);
  OK(cudaMemcpy(host, address, 4, cudaMemcpyDeviceToHost));
  printf("total %d\n", host[0]);
  void* arguments[] = {&x.data, &n};
  OK(cudaLaunchKernel(add, 1, 32, arguments));
  OK(cudaLaunchCooperativeKernel(rotate, 2, 32, arguments));
  cudaLaunchAttribute together = {cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  cudaLaunchConfig_t configuration = {2, 32, 0, 0, &together, 1};
  OK(cudaLaunchKernelEx(&configuration, rotate, x.data));
  x.show("launched");
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; i++) threads.emplace_back([&, i] { add<<<1, 16, 0, cudaStreamPerThread>>>(x + 16 * i, i); OK(cudaStreamSynchronize(cudaStreamPerThread)); });
  for (auto& thread : threads) thread.join();
  x.show("threads");
}

void memories() {
  int *managed, *pinned, *mapped, *pooled;
  static int registered[1024] = {7};
  cudaStream_t stream;
  cudaMemPool_t pool;
  unsigned long long threshold = 1 << 20;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  OK(cudaDeviceGetDefaultMemPool(&pool, 0));
  OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  OK(cudaMallocManaged(&managed, 12));
  OK(cudaHostAlloc(&pinned, 8, cudaHostAllocMapped));
  OK(cudaHostRegister(registered, sizeof registered, cudaHostRegisterMapped));
  OK(cudaHostGetDevicePointer(&mapped, registered, 0));
  OK(cudaMallocAsync(&pooled, 8, stream));
  managed[0] = 1, managed[1] = 2, managed[2] = 3, pinned[0] = 4;
  OK(cudaMemsetAsync(pooled, 1, 4, stream));
  for (int* each : {managed + 2, pinned, mapped, pooled}) add<<<1, 1, 0, stream>>>(each, 10);
  OK(cudaMemcpyAsync(pinned + 1, pooled, 4, cudaMemcpyDeviceToHost, stream));
  OK(cudaLaunchHostFunc(stream, [](void* p) { printf("host function %d\n", *(int*)p); }, pinned));
  OK(cudaStreamAddCallback(stream, [](cudaStream_t, cudaError_t e, void*) { printf("callback %d\n", e); }, 0, 0));
  OK(cudaFreeAsync(pooled, stream));
  OK(cudaStreamSynchronize(stream));
  printf("%d %d %d %x\n", managed[2], pinned[0], registered[0], pinned[1]);
  OK(cudaStreamDestroy(stream) || cudaFree(managed) || cudaFreeHost(pinned) || cudaHostUnregister(registered));

  Array<int> flat(4 * 5 * 6, 3);
  cudaPitchedPtr cube;
  OK(cudaMalloc3D(&cube, make_cudaExtent(16, 5, 6)));
  OK(cudaMemset3D(cube, 0, make_cudaExtent(16, 5, 6)));
  cudaMemcpy3DParms copy = {};
  copy.srcPtr = make_cudaPitchedPtr(flat.data, 16, 16, 5), copy.srcPos = make_cudaPos(4, 2, 1);
  copy.dstPtr = cube, copy.dstPos = make_cudaPos(8, 1, 3);
  copy.extent = make_cudaExtent(8, 3, 2), copy.kind = cudaMemcpyDeviceToDevice;
  OK(cudaMemcpy3D(&copy));
  OK(cudaMemcpy2D(flat, 16, cube.ptr, cube.pitch, 16, 30, cudaMemcpyDeviceToDevice));
  flat.show("pitched");
}

void products() {
  cublasHandle_t blas;
  OK(cublasCreate(&blas));
  auto N = CUBLAS_OP_N, T = CUBLAS_OP_T;
  float two = 2, minus = -1, zero = 0, result;
  Array<float> a(400, 1), b(400, 2), c(400, 3);
  for (auto ta : {N, T})
    for (auto tb : {N, T}) {
      OK(cublasSgemm(blas, ta, tb, 3, 5, 7, &two, a, 8, b, 9, &minus, c, 4));
      c.show("gemm");
      OK(cublasSgeam(blas, ta, tb, 3, 5, &two, a, 8, &minus, b, 9, c, 4));
      c.show("geam");
    }
  OK(cublasSgemmStridedBatched(blas, N, T, 3, 5, 7, &two, a, 8, 60, b, 9, 0, &zero, c, 4, 25, 3));
  c.show("strided");
  float *host[6] = {a + 64, a, b, b + 16, c + 100, c + 200}, **table;
  OK(cudaMalloc(&table, sizeof host) || cudaMemcpy(table, host, sizeof host, cudaMemcpyHostToDevice));
  OK(cublasSgemmBatched(blas, T, N, 3, 5, 7, &two, table, 8, table + 2, 9, &minus, table + 4, 4, 2));
  c.show("batched");
  for (auto ta : {N, T}) {
    OK(cublasSgemv(blas, ta, 3, 5, &two, a, 8, b, 2, &minus, c, -3));
    c.show("gemv");
  }
  OK(cublasSger(blas, 3, 5, &two, a, 2, b, 1, c, 4) || cublasSaxpy(blas, 9, &two, a, -2, c, 3));
  OK(cublasSscal(blas, 9, &minus, c, 2) || cublasScopy(blas, 5, a, 3, c + 300, 2));
  c.show("vectors");
  int index;
  OK(cublasSdot(blas, 20, a, 1, b, 3, &result) || cublasIsamax(blas, 20, c, 1, &index));
  printf("dot %.1f, largest %d\n", result, index);
  OK(cublasSnrm2(blas, 20, a, 2, &result));
  printf("nrm2 %.3f\n", result);
  OK(cublasSasum(blas, 20, a, 2, &result));
  printf("asum %.1f\n", result);
  float square[12] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  OK(cublasSetMatrix(2, 3, 4, square, 4, c, 5) || cublasGetVector(3, 4, c, 5, square, 1));
  printf("%.0f %.0f %.0f\n", square[0], square[1], square[2]);
  OK(cublasSetPointerMode(blas, CUBLAS_POINTER_MODE_DEVICE));
  OK(cublasSdot(blas, 20, a, 1, b, 3, c + 399) || cublasSaxpy(blas, 9, c + 399, a, 1, c, 1));
  c.show("device scalars");
  OK(cublasSetPointerMode(blas, CUBLAS_POINTER_MODE_HOST));

  Array<double> da(99, 1), dc(99, 2);
  double three = 3;
  OK(cublasDgemm(blas, N, T, 3, 5, 7, &three, da, 8, da, 9, &three, dc, 4));
  dc.show("double");
  Array<__half> ha(256, 1), hc(256, 2);
  __half one = 1.f;
  OK(cublasHgemm(blas, T, N, 8, 8, 8, &one, ha, 8, ha + 64, 8, &one, hc, 8));
  hc.show("half");
  Array<__nv_bfloat16> ba(256, 4);
  OK(cublasGemmEx(blas, N, N, 8, 8, 8, &two, ba, CUDA_R_16BF, 8, ba + 64, CUDA_R_16BF, 8, &zero, c, CUDA_R_32F, 8,
                  CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  c.show("mixed");
  OK(cublasGemmStridedBatchedEx(blas, N, T, 8, 8, 8, &two, ha, CUDA_R_16F, 8, 64, ha, CUDA_R_16F, 8, 8, &zero, hc,
                                CUDA_R_16F, 8, 64, 2, CUDA_R_32F, CUBLAS_GEMM_DEFAULT_TENSOR_OP));
  hc.show("mixed, strided");
  Array<signed char> ia(256, 5);
  Array<int> ic(64, 6);
  int unit = 1;
  OK(cublasGemmEx(blas, T, N, 8, 8, 16, &unit, ia, CUDA_R_8I, 16, ia + 128, CUDA_R_8I, 16, &unit, ic, CUDA_R_32I, 8,
                  CUBLAS_COMPUTE_32I, CUBLAS_GEMM_DEFAULT));
  ic.show("integers");
  OK(cublasDestroy(blas));
}

Lifelong lifelong;

int main() {
  launches(), memories(), products();
  OK(cudaDeviceSynchronize() || cudaGetLastError());
  exit(0);
}
