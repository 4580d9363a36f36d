// Sums 1 to N on the device, and checks the result: gpuemu run examples/reduce.cu 1000
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

constexpr int threads = 128;

__global__ void reduce(const int* values, int count, unsigned long long* total) {
  __shared__ long long partial[threads];
  int index = blockIdx.x * threads + threadIdx.x;
  partial[threadIdx.x] = index < count ? values[index] : 0;
  for (int half = threads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) atomicAdd(total, partial[0]);
}

int main(int argc, char** argv) {
  int count = argc > 1 ? atoi(argv[1]) : 1000;
  std::vector<int> host(count);
  std::iota(host.begin(), host.end(), 1);

  int* values;
  unsigned long long *total, sum = 0;
  cudaMalloc(&values, count * sizeof(int));
  cudaMalloc(&total, sizeof sum);
  cudaMemcpy(values, host.data(), count * sizeof(int), cudaMemcpyHostToDevice);
  cudaMemset(total, 0, sizeof sum);
  reduce<<<(count + threads - 1) / threads, threads>>>(values, count, total);
  cudaMemcpy(&sum, total, sizeof sum, cudaMemcpyDeviceToHost);
  cudaFree(values);
  cudaFree(total);

  printf("sum of 1 to %d: %llu\n", count, sum);
  return sum == count * (count + 1ull) / 2 ? 0 : 1;
}
