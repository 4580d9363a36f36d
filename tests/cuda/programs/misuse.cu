// Each case is run by its name. A comment marks each line that a test expects to be blamed.
#include <cublas_v2.h>
#include <cuda.h>
#include <cudnn.h>
#include <curand_kernel.h>
#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <string>

__global__ void fill(float* x) { x[threadIdx.x] = 1; }  // fill
__global__ void twice(float* x, const float* y) { x[threadIdx.x] = 2 * y[threadIdx.x]; }
__global__ void endless(float* x) { for (;;) atomicAdd(x, 1); }
__global__ void oversized(float* x) { __shared__ volatile float tile[20000]; tile[threadIdx.x] = 1; }
__global__ void doubting(int n) { assert(n == 1); }

int main(int count, char** words) {
  std::string name = words[1];
  float host[64] = {}, one = 1, *x, *y, *managed;
  cublasHandle_t blas;
  cublasCreate(&blas);
  cudaMalloc(&x, 128);  // x
  cudaMalloc(&y, 128), cudaMallocManaged(&managed, 128);
  auto N = CUBLAS_OP_N;

  if (name == "echo") {
    for (int i = 2; i < count; i++) printf("[%s]", words[i]);
    for (int c; (c = getchar()) != EOF;) putchar(c);
    return 7;
  }
  if (name == "unseen_launch") fill<<<1, 2048>>>(x);  // unseen_launch
  if (name == "unseen_shared") fill<<<1, 32, 64 << 10>>>(x), cudaDeviceSynchronize();  // unseen_shared
  if (name == "seen_launch") {
    fill<<<1, 2048>>>(x);
    if (cudaGetLastError()) fill<<<1, 32>>>(x);
  }
  if (name == "double_free") cudaFree(x), cudaFree(x);  // double_free
  if (name == "long_copy") cudaMemcpy(x, host, 256, cudaMemcpyHostToDevice);  // long_copy
  if (name == "after_free") cudaFree(x), cudaMalloc(&y, 128), fill<<<1, 32>>>(x);
  if (name == "host_pointer") fill<<<1, 32>>>(host);
  if (name == "host_reads") fill<<<1, 32>>>(x), printf("before"), printf("%f", x[3]);  // host_reads
  if (name == "segfault") *(volatile int*)(size_t)count = 1;  // segfault
  if (name == "wild_copy") cudaMemcpy(x, (void*)(size_t)count, 4, cudaMemcpyHostToDevice);  // wild_copy
  if (name == "reads_late") {
    cudaMalloc(&x, 1 << 20);
    for (int i = 0; i < 8; i++) fill<<<1, 32>>>(x + 200000);
    one = *(volatile float*)x;  // reads_late
  }
  if (name == "oversized") oversized<<<1, 1>>>(x);
  if (name == "abort") abort();  // abort
  if (name == "tainted") {
    twice<<<1, 32>>>(x, y);
    cudaMemcpy(y, x, 128, cudaMemcpyDeviceToDevice);
    cudaMemcpy(host, y, 128, cudaMemcpyDeviceToHost);  // tainted
  }
  if (name == "half_written") {
    fill<<<1, 16>>>(x);
    cudaMemcpy(host, x, 128, cudaMemcpyDeviceToHost);
    printf("%.0f %d", host[15], host[16] != host[16]);
  }
  if (name == "managed_unset") managed[0] = managed[1] = 0, twice<<<1, 4>>>(managed + 8, managed), cudaDeviceSynchronize();
  if (name == "blas_bounds") cublasSgemm(blas, N, N, 4, 4, 9, &one, x, 4, y, 9, &one, x, 4);  // blas_bounds
  if (name == "blas_beta") {
    fill<<<1, 32>>>(x);
    cublasSgemm(blas, N, N, 4, 4, 4, &one, x, 4, x, 4, &one, y, 4);  // blas_beta
    cudaMemcpy(host, y, 64, cudaMemcpyDeviceToHost);
  }
  if (name == "endless") cudaMemset(x, 0, 4), endless<<<1, 1>>>(x);
  if (name == "deaf") {
    doubting<<<1, 1>>>(count);
    printf("%s", cudaGetErrorName(cudaDeviceSynchronize()));
    while (!host[0]) fill<<<1, 1>>>(x), cudaMemcpy(host, x, 4, cudaMemcpyDeviceToHost);
  }
  cudaGraph_t graph;
  if (name == "graph") cudaGraphDebugDotPrint(graph, "graph.dot", 0);  // graph
  if (name == "driver") cuCtxSynchronize();  // driver
}
