// Kernels whose rare paths a campaign has to aim at.
extern "C" __global__ void rows(const float* x, float* y, int m, int n, float limit) {
  const int row = blockIdx.x;
  if (row >= m) return;  // spare
  float total = 0.f;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += blockDim.x) {  // strides
    float v = x[row * n + i];
    if (fabsf(2.f * v - 1.f) > 41.f) v = y[4096];  // cuts
    total += fminf(tanhf(v), 0.5f) + fmaxf(v, limit);  // clamps
    if (i == 3000) y[4097] = 0.f;  // late
  }
  if (n % 96 == 17 && m > 4) y[4098 + row] = 1.f;  // tuned
  if (row == 77) y[4099] = 2.f;  // far
  y[row * blockDim.x + threadIdx.x] = total > 3.f ? total : -total;  // chooses
}

struct Sizes {
  int a;
  unsigned b;
  long long c;
};

extern "C" __global__ void divides(int* y, int s7, unsigned u7, long long l, unsigned long long ul, Sizes sizes, int p) {
  if (s7 / 7 == 30) y[0] = 1;
  if (u7 % 7 == 3) y[1] = 1;
  if (l % 1000 == 999) y[2] = 1;
  if (ul / 2880 > 5) y[3] = ul / 2880;
  if (sizes.a % 40 == 0) y[4] = 1;
  if (sizes.b % 24 == 0) y[5] = 1;
  if (sizes.c >= 100 && sizes.c < 150) y[6] = 1;
  if (p % 32 == 5) y[7] = p / 64;
  if (((size_t)y & 15) == 0) y[8] = 1;
  y[9] = l / p;
}

extern "C" __global__ void flat(const int* x, int* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  int v = 0;
  asm("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.s32 %0, [%1]; }" : "+r"(v) : "l"(x + i), "r"(i), "r"(n));  // loads
  if (i >= n) return;
  for (int k = 0; k < n; ++k) v += x[k];  // sums
  y[i] = x[i] == -100 ? (short)i : v;  // ignores
}
