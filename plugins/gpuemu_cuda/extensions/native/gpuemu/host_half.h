// For g++, in place of what nvcc gives the host code of a .cu file. See splitting.py.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <math.h>
#include <stdlib.h>

#include <algorithm>
#include <cfloat>

#undef __launch_bounds__
#define __launch_bounds__(...)
#ifndef __grid_constant__
#define __grid_constant__
#endif

namespace cooperative_groups {}
namespace cub {}
namespace nvcuda::wmma {}

// CUDA's own overloads, each of which converts both numbers to the result's type first.
#define GPUEMU_EXTREMES(Result, A, B)                               \
  static inline Result min(A a, B b) { return std::min<Result>(a, b); } \
  static inline Result max(A a, B b) { return std::max<Result>(a, b); }
#define GPUEMU_INTEGER_EXTREMES(Signed)                                \
  GPUEMU_EXTREMES(Signed, Signed, Signed)                              \
  GPUEMU_EXTREMES(unsigned Signed, unsigned Signed, unsigned Signed)   \
  GPUEMU_EXTREMES(unsigned Signed, Signed, unsigned Signed)            \
  GPUEMU_EXTREMES(unsigned Signed, unsigned Signed, Signed)
#define GPUEMU_FLOAT_EXTREMES(Result, A, B)                 \
  static inline Result min(A a, B b) { return fmin(a, b); } \
  static inline Result max(A a, B b) { return fmax(a, b); }
GPUEMU_INTEGER_EXTREMES(int)
GPUEMU_INTEGER_EXTREMES(long)
GPUEMU_INTEGER_EXTREMES(long long)
GPUEMU_FLOAT_EXTREMES(float, float, float)
GPUEMU_FLOAT_EXTREMES(double, double, double)
GPUEMU_FLOAT_EXTREMES(double, float, double)
GPUEMU_FLOAT_EXTREMES(double, double, float)

// cuda_runtime.h has these overloads for nvcc alone. Each passes on the address of a variable or a kernel.
template <class T>
cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  return cudaMemcpyToSymbol((const void*)&symbol, from, bytes, offset, kind);
}
template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t stream = 0) {
  return cudaMemcpyToSymbolAsync((const void*)&symbol, from, bytes, offset, kind, stream);
}
template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                 cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  return cudaMemcpyFromSymbol(to, (const void*)&symbol, bytes, offset, kind);
}
template <class T>
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                      cudaMemcpyKind kind = cudaMemcpyDeviceToHost, cudaStream_t stream = 0) {
  return cudaMemcpyFromSymbolAsync(to, (const void*)&symbol, bytes, offset, kind, stream);
}
template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
  return cudaGetSymbolAddress(address, (const void*)&symbol);
}
template <class T>
cudaError_t cudaGetSymbolSize(size_t* bytes, const T& symbol) {
  return cudaGetSymbolSize(bytes, (const void*)&symbol);
}
template <class T>
cudaError_t cudaFuncSetAttribute(T* kernel, cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute((const void*)kernel, attribute, value);
}
template <class T>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, T* kernel) {
  return cudaFuncGetAttributes(attributes, (const void*)kernel);
}
template <class T>
cudaError_t cudaFuncSetCacheConfig(T* kernel, cudaFuncCache preference) {
  return cudaFuncSetCacheConfig((const void*)kernel, preference);
}
template <class T>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, T* kernel, int threads, size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, (const void*)kernel, threads, shared);
}

extern "C" {
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, struct CUstream_st* stream = 0);
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream);
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream);
void** __cudaRegisterFatBinary(void* wrapper);
void __cudaRegisterFunction(void** module, const void* key, const char* name, const char* again, int limit,
                            void*, void*, void*, void*, void*);
void __cudaRegisterVar(void** module, const void* key, const char* name, const char* again, int external,
                       size_t bytes, int constant, int global);
}

namespace gpuemu {

struct Symbol {
  const void* host;
  const char* name;
  size_t bytes;  // 0 for a kernel
  size_t constant;
};

// These three are settled in the assembly, once the PTX is known. The first stands for whichever kernel names it.
extern "C" char gpuemu_this_kernel;
extern "C" const char gpuemu_ptx[];
extern "C" const Symbol gpuemu_symbols[];

template <class... Parameters>
void launch(void* kernel, const Parameters&... parameters) {
  void* arguments[] = {(void*)&parameters..., nullptr};
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
  if (__cudaPopCallConfiguration(&grid, &block, &shared, &stream) == cudaSuccess)
    __cudaLaunchKernel((cudaKernel_t)kernel, grid, block, arguments, shared, stream);
}

static void** const module = [] {
  static struct {
    int magic, version;
    const void *data, *unused;
  } wrapper = {0x466243b1, 1, gpuemu_ptx, nullptr};
  void** handle = __cudaRegisterFatBinary(&wrapper);
  for (const Symbol* each = gpuemu_symbols; each->host; ++each) {
    if (each->bytes)
      __cudaRegisterVar(handle, each->host, each->name, each->name, 0, each->bytes, each->constant, 0);
    else
      __cudaRegisterFunction(handle, each->host, each->name, each->name, -1, 0, 0, 0, 0, 0);
  }
  return handle;
}();

}  // namespace gpuemu
