// Stands for a torch extension, without the time that torch's headers take.
#include <cublas_v2.h>

__global__ void twice(float* y, const float* x) { y[threadIdx.x] = 2 * x[threadIdx.x]; }

extern "C" {
int through_scratch(float* y, float* x, int threads, int looks) {
  float* scratch;
  cudaMalloc(&scratch, 4096);
  twice<<<1, threads>>>(scratch, x);
  int status = looks ? cudaGetLastError() : 0;
  cudaMemcpy(y, scratch, 4 * threads % 4096, cudaMemcpyDeviceToDevice);
  cudaFree(scratch);
  return status;
}

void copy_fresh(float* y) {
  float* scratch;
  cudaMalloc(&scratch, 32);
  cudaMemcpy(y, scratch, 32, cudaMemcpyDeviceToDevice);
}

int square(void* c, void* a, int n, int type, int compute, int math) {
  cublasHandle_t blas;
  float one = 1, zero = 0;
  __half half_one = 1.f;
  cublasCreate(&blas);
  cublasSetMathMode(blas, cublasMath_t(math));
  auto data = cudaDataType(type);
  return cublasGemmEx(blas, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, compute == CUBLAS_COMPUTE_16F ? (void*)&half_one : &one,
                      a, data, n, a, data, n, &zero, c, data, n, cublasComputeType_t(compute), CUBLAS_GEMM_DEFAULT);
}

int until_done(float* x) {
  float seen = 0;
  try {
    while (!seen) twice<<<1, 64>>>(x, x), cudaMemcpy(&seen, x, 4, cudaMemcpyDeviceToHost);
  } catch (...) {  // as pybind11 does
    return 1;
  }
  return 0;
}

void clear(float* y, int bytes) { cudaMemset(y, 0, bytes); }
}

int main() {}

extern "C" int bus_id(char* text, int length, int device) {
  cudaDeviceGetPCIBusId(text, length, device);
  return cudaGetLastError();
}
