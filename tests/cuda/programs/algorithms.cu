// Thrust's and CUB's device-wide algorithms, against the standard library's.
#include <thrust/device_vector.h>
#include <thrust/set_operations.h>
#include <thrust/sort.h>
#include <algorithm>
#include <cstdio>
#include <cub/device/device_scan.cuh>
#include <numeric>
#include <vector>

int main() {
  std::vector<int> host(20000), got(host.size());
  for (size_t i = 0; i < host.size(); i++) host[i] = i * 7919 % 1009 - 500;
  thrust::device_vector<int> values(host.begin(), host.end()), sums(host.size());
  printf("reduce %d\n", thrust::reduce(values.begin(), values.end()) == std::accumulate(host.begin(), host.end(), 0));

  thrust::sort(values.begin(), values.end());
  std::sort(host.begin(), host.end());
  thrust::copy(values.begin(), values.end(), got.begin());
  printf("sort %d\n", got == host);

  auto end = thrust::set_intersection(values.begin(), values.end(), values.begin() + 5, values.begin() + 77, sums.begin());
  printf("intersection %d\n", end - sums.begin() == 72);

  size_t bytes = 0;
  void* scratch = nullptr;
  for (int pass = 0; pass < 2; pass++) {
    if (pass) cudaMalloc(&scratch, bytes);
    cub::DeviceScan::InclusiveSum(scratch, bytes, values.data().get(), sums.data().get(), int(host.size()));
  }
  std::partial_sum(host.begin(), host.end(), host.begin());
  thrust::copy(sums.begin(), sums.end(), got.begin());
  printf("scan %d\n", got == host);
}
