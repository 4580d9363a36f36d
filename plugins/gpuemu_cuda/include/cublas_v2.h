// The part of cuBLAS that gpuemu computes. Symbols and values are the library's, so its own header works too.
#pragma once
// Code tests these to learn that cuBLAS was included.
#define CUBLAS_API_H_
#define CUBLAS_V2_H_
#define CUBLAS_VER_MAJOR 13
#define CUBLAS_VERSION 130000

#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <library_types.h>

typedef struct cublasContext* cublasHandle_t;
typedef cudaDataType cublasDataType_t;

typedef enum {
  CUBLAS_STATUS_SUCCESS = 0,
  CUBLAS_STATUS_NOT_INITIALIZED = 1,
  CUBLAS_STATUS_ALLOC_FAILED = 3,
  CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_ARCH_MISMATCH = 8,
  CUBLAS_STATUS_MAPPING_ERROR = 11,
  CUBLAS_STATUS_EXECUTION_FAILED = 13,
  CUBLAS_STATUS_INTERNAL_ERROR = 14,
  CUBLAS_STATUS_NOT_SUPPORTED = 15,
  CUBLAS_STATUS_LICENSE_ERROR = 16
} cublasStatus_t;
typedef enum { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1, CUBLAS_OP_C = 2 } cublasOperation_t;
typedef enum { CUBLAS_POINTER_MODE_HOST = 0, CUBLAS_POINTER_MODE_DEVICE = 1 } cublasPointerMode_t;
typedef enum { CUBLAS_ATOMICS_NOT_ALLOWED = 0, CUBLAS_ATOMICS_ALLOWED = 1 } cublasAtomicsMode_t;
typedef enum {
  CUBLAS_GEMM_DFALT = -1,
  CUBLAS_GEMM_DEFAULT = -1,
  CUBLAS_GEMM_ALGO0 = 0,
  CUBLAS_GEMM_DFALT_TENSOR_OP = 99,
  CUBLAS_GEMM_DEFAULT_TENSOR_OP = 99,
  CUBLAS_GEMM_ALGO0_TENSOR_OP = 100
} cublasGemmAlgo_t;
typedef enum {
  CUBLAS_DEFAULT_MATH = 0,
  CUBLAS_TENSOR_OP_MATH = 1,
  CUBLAS_PEDANTIC_MATH = 2,
  CUBLAS_TF32_TENSOR_OP_MATH = 3,
  CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
} cublasMath_t;
typedef enum {
  CUBLAS_COMPUTE_16F = 64,
  CUBLAS_COMPUTE_16F_PEDANTIC = 65,
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_32F_PEDANTIC = 69,
  CUBLAS_COMPUTE_64F = 70,
  CUBLAS_COMPUTE_64F_PEDANTIC = 71,
  CUBLAS_COMPUTE_32I = 72,
  CUBLAS_COMPUTE_32I_PEDANTIC = 73,
  CUBLAS_COMPUTE_32F_FAST_16F = 74,
  CUBLAS_COMPUTE_32F_FAST_16BF = 75,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77
} cublasComputeType_t;

#define cublasCreate cublasCreate_v2
#define cublasDestroy cublasDestroy_v2
#define cublasGetVersion cublasGetVersion_v2
#define cublasSetStream cublasSetStream_v2
#define cublasGetStream cublasGetStream_v2
#define cublasSetWorkspace cublasSetWorkspace_v2
#define cublasSetPointerMode cublasSetPointerMode_v2
#define cublasGetPointerMode cublasGetPointerMode_v2
#define cublasSgemm cublasSgemm_v2
#define cublasDgemm cublasDgemm_v2
#define cublasSgemv cublasSgemv_v2
#define cublasDgemv cublasDgemv_v2
#define cublasSger cublasSger_v2
#define cublasDger cublasDger_v2
#define cublasSaxpy cublasSaxpy_v2
#define cublasDaxpy cublasDaxpy_v2
#define cublasSdot cublasSdot_v2
#define cublasDdot cublasDdot_v2
#define cublasSscal cublasSscal_v2
#define cublasDscal cublasDscal_v2
#define cublasSnrm2 cublasSnrm2_v2
#define cublasDnrm2 cublasDnrm2_v2
#define cublasSasum cublasSasum_v2
#define cublasDasum cublasDasum_v2
#define cublasScopy cublasScopy_v2
#define cublasDcopy cublasDcopy_v2
#define cublasIsamax cublasIsamax_v2
#define cublasIdamax cublasIdamax_v2

#define GPUEMU_GEMM cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int
#define GPUEMU_PRODUCTS(X, T)                                                                              \
  cublasStatus_t cublas##X##gemmBatched(GPUEMU_GEMM, const T*, const T* const*, int, const T* const*, int, \
                                        const T*, T* const*, int, int);                                    \
  cublasStatus_t cublas##X##gemmStridedBatched(GPUEMU_GEMM, const T*, const T*, int, long long, const T*,  \
                                               int, long long, const T*, T*, int, long long, int);
#define GPUEMU_VECTORS(X, x, T)                                                                            \
  cublasStatus_t cublas##X##gemm(GPUEMU_GEMM, const T*, const T*, int, const T*, int, const T*, T*, int);  \
  cublasStatus_t cublas##X##geam(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, const T*, \
                                 const T*, int, const T*, const T*, int, T*, int);                         \
  cublasStatus_t cublas##X##gemv(cublasHandle_t, cublasOperation_t, int, int, const T*, const T*, int,     \
                                 const T*, int, const T*, T*, int);                                        \
  cublasStatus_t cublas##X##ger(cublasHandle_t, int, int, const T*, const T*, int, const T*, int, T*, int); \
  cublasStatus_t cublas##X##axpy(cublasHandle_t, int, const T*, const T*, int, T*, int);                   \
  cublasStatus_t cublas##X##dot(cublasHandle_t, int, const T*, int, const T*, int, T*);                    \
  cublasStatus_t cublas##X##scal(cublasHandle_t, int, const T*, T*, int);                                  \
  cublasStatus_t cublas##X##nrm2(cublasHandle_t, int, const T*, int, T*);                                  \
  cublasStatus_t cublas##X##asum(cublasHandle_t, int, const T*, int, T*);                                  \
  cublasStatus_t cublas##X##copy(cublasHandle_t, int, const T*, int, T*, int);                             \
  cublasStatus_t cublasI##x##amax(cublasHandle_t, int, const T*, int, int*);

#ifdef __cplusplus
extern "C" {
#endif
cublasStatus_t cublasCreate(cublasHandle_t*);
cublasStatus_t cublasDestroy(cublasHandle_t);
cublasStatus_t cublasGetVersion(cublasHandle_t, int*);
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t);
cublasStatus_t cublasGetStream(cublasHandle_t, cudaStream_t*);
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t);
cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t);
cublasStatus_t cublasGetPointerMode(cublasHandle_t, cublasPointerMode_t*);
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t);
cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t*);
cublasStatus_t cublasSetAtomicsMode(cublasHandle_t, cublasAtomicsMode_t);
const char* cublasGetStatusName(cublasStatus_t);
const char* cublasGetStatusString(cublasStatus_t);
cublasStatus_t cublasSetVector(int, int, const void*, int, void*, int);
cublasStatus_t cublasGetVector(int, int, const void*, int, void*, int);
cublasStatus_t cublasSetMatrix(int, int, int, const void*, int, void*, int);
cublasStatus_t cublasGetMatrix(int, int, int, const void*, int, void*, int);

GPUEMU_VECTORS(S, s, float)
GPUEMU_VECTORS(D, d, double)
GPUEMU_PRODUCTS(S, float)
GPUEMU_PRODUCTS(D, double)
cublasStatus_t cublasSgemmEx(GPUEMU_GEMM, const float*, const void*, cudaDataType, int, const void*,
                             cudaDataType, int, const float*, void*, cudaDataType, int);

cublasStatus_t cublasGemmEx(GPUEMU_GEMM, const void*, const void*, cudaDataType, int, const void*,
                            cudaDataType, int, const void*, void*, cudaDataType, int, cublasComputeType_t,
                            cublasGemmAlgo_t);
cublasStatus_t cublasGemmBatchedEx(GPUEMU_GEMM, const void*, const void* const*, cudaDataType, int,
                                   const void* const*, cudaDataType, int, const void*, void* const*,
                                   cudaDataType, int, int, cublasComputeType_t, cublasGemmAlgo_t);
cublasStatus_t cublasGemmStridedBatchedEx(GPUEMU_GEMM, const void*, const void*, cudaDataType, int,
                                          long long, const void*, cudaDataType, int, long long,
                                          const void*, void*, cudaDataType, int, long long, int,
                                          cublasComputeType_t, cublasGemmAlgo_t);

#ifdef __cplusplus
cublasStatus_t cublasHgemm(GPUEMU_GEMM, const __half*, const __half*, int, const __half*, int, const __half*,
                           __half*, int);
GPUEMU_PRODUCTS(H, __half)
}

// Older code names the compute type by a cudaDataType. The runtime tells the two apart by their values.
inline cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb, int m,
                                   int n, int k, const void* alpha, const void* a, cudaDataType at, int lda,
                                   const void* b, cudaDataType bt, int ldb, const void* beta, void* c,
                                   cudaDataType ct, int ldc, cudaDataType compute, cublasGemmAlgo_t algo) {
  return cublasGemmEx(handle, ta, tb, m, n, k, alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc,
                      static_cast<cublasComputeType_t>(compute), algo);
}
inline cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                                          int m, int n, int k, const void* alpha, const void* const* a,
                                          cudaDataType at, int lda, const void* const* b, cudaDataType bt,
                                          int ldb, const void* beta, void* const* c, cudaDataType ct, int ldc,
                                          int count, cudaDataType compute, cublasGemmAlgo_t algo) {
  return cublasGemmBatchedEx(handle, ta, tb, m, n, k, alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc, count,
                             static_cast<cublasComputeType_t>(compute), algo);
}
inline cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t ta,
                                                 cublasOperation_t tb, int m, int n, int k, const void* alpha,
                                                 const void* a, cudaDataType at, int lda, long long sa,
                                                 const void* b, cudaDataType bt, int ldb, long long sb,
                                                 const void* beta, void* c, cudaDataType ct, int ldc,
                                                 long long sc, int count, cudaDataType compute,
                                                 cublasGemmAlgo_t algo) {
  return cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, a, at, lda, sa, b, bt, ldb, sb, beta, c, ct,
                                    ldc, sc, count, static_cast<cublasComputeType_t>(compute), algo);
}
#endif
