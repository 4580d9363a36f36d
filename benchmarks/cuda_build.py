"""Building a typical extension for the emulator, beside stock `load_inline`.

    python -m benchmarks.cuda_build [--skip-stock]

Each build has a process of its own, and the caches start empty. The stock build needs the CUDA build of
torch, ninja and a CUDA installation, but no GPU. Memory is the peak of the largest compiler.
Exits 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

FASTER_THAN_STOCK = 4
MAX_BYTES = 2 * 10**9
MAX_CACHED_SECONDS = 1.0

CUDA = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void row_sums(const float* x, float* y, int width) {
  __shared__ float partial[THREADS];
  float sum = 0.f;
  for (int i = threadIdx.x; i < width; i += THREADS) sum += x[blockIdx.x * width + i];
  partial[threadIdx.x] = sum;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = partial[0];
}

torch::Tensor run(torch::Tensor x) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be contiguous and on the GPU");
  auto y = torch::empty({x.size(0)}, x.options());
  row_sums<<<x.size(0), THREADS>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
  return y;
}
"""


def build(emulated, threads):
    """Seconds on the clock, CPU seconds, and bytes."""
    import torch
    from torch.utils.cpp_extension import load_inline

    if emulated:
        import gpuemu
    began, own = time.perf_counter(), time.process_time()
    source = f"#define THREADS {threads}\n{CUDA}"
    extension = load_inline("typical", "torch::Tensor run(torch::Tensor x);", source, functions=["run"])
    seconds, own = time.perf_counter() - began, time.process_time() - own
    compilers = resource.getrusage(resource.RUSAGE_CHILDREN)
    if emulated:
        with gpuemu.emulate():
            assert extension.run(torch.ones(2, 300, device="cuda")).tolist() == [300, 300]
    return seconds, own + compilers.ru_utime + compilers.ru_stime, compilers.ru_maxrss << 10


def measured(label, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, cpu, size = pool.submit(build, *arguments).result()
    print(f"{label:42} {seconds:6.2f} s {cpu:7.2f} CPU s {size / 1e9:5.2f} GB", flush=True)
    return seconds, cpu, size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--skip-stock", action="store_true")
    skip_stock = parser.parse_args().skip_stock
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("TRITON_CACHE_DIR", None)
        os.environ.update(
            XDG_CACHE_HOME=folder,
            TORCH_EXTENSIONS_DIR=folder,
            CUDA_VISIBLE_DEVICES="",
            TORCH_CUDA_ARCH_LIST="9.0",
        )
        stock = None if skip_stock else measured("stock load_inline", False, 128)
        first = measured("gpuemu, the first build on a machine", True, 64)
        typical = measured("gpuemu, each build after that", True, 128)
        cached = measured("gpuemu, from the cache", True, 128)
        met = max(first[2], typical[2]) < MAX_BYTES and cached[0] < MAX_CACHED_SECONDS
        if stock:
            clock, cpu = stock[0] / typical[0], stock[1] / typical[1]
            print(f"{clock:.1f} times as fast as stock on the clock, and {cpu:.1f} in CPU time")
            met &= min(clock, cpu) >= FASTER_THAN_STOCK
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
