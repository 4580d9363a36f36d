// `waits fault|right CASE...`. With "fault", each case leaves out a wait. It prints whether the values are right.
// With -DSLOW, `dawdle` holds a stream back, so that a GPU shows the fault too.
#include <cublas_v2.h>
#include <cstdio>
#include <cstring>
#include <thread>

constexpr int N = 2048, BYTES = 4 * N;

__global__ void dawdle() {
#ifdef SLOW
  for (long long start = clock64(); clock64() - start < 400000000;) {}
#endif
}
__global__ void fill(float* x, float value, int first, int step) { x[first + step * threadIdx.x] = value; }
__global__ void copy(float* to, const float* from, int first) { to[first + threadIdx.x] = from[first + threadIdx.x]; }
__global__ void count(float* x) { atomicAdd(x, 1); }

cudaStream_t a, b, blocking;
cudaEvent_t event;
cublasHandle_t blas;
float *x, *y, *pinned, *managed;

void slow_fill(float* to, cudaStream_t stream, int threads = 32, int step = 1) {
  dawdle<<<1, 1, 0, stream>>>();
  fill<<<1, threads, 0, stream>>>(to, 1, 0, step);  // slow_fill
}
void follow(cudaStream_t later, cudaStream_t earlier) { cudaEventRecord(event, earlier), cudaStreamWaitEvent(later, event); }
float at(const float* from) {
  float value;
  cudaDeviceSynchronize(), cudaMemcpy(&value, from, 4, cudaMemcpyDeviceToHost);
  return value;
}
bool arrives(cudaStream_t stream) {
  copy<<<1, 32, 0, stream>>>(y, x, 0);  // arrives
  return at(y) == 1;
}

bool run(const char* name, bool fault) {
#define CASE(NAME) if (!strcmp(name, #NAME))
  float value = 0, two = 2;
  CASE(event) {
    slow_fill(x, a), follow(b, fault ? b : a);
    return arrives(b);
  }
  CASE(after_legacy) return slow_fill(x, 0), arrives(fault ? a : blocking);
  CASE(before_legacy) return slow_fill(x, fault ? a : blocking), arrives(0);
  CASE(through_legacy) {
    slow_fill(x, blocking);
    if (!fault) follow(a, 0);
    return arrives(a);
  }
  CASE(per_thread) {
    std::thread([&] { slow_fill(x, fault ? cudaStreamPerThread : cudaStreamLegacy), cudaEventRecord(event, b); }).join();
    return arrives(cudaStreamPerThread);
  }
  CASE(blocking_copy) {
    slow_fill(x, fault ? a : blocking);
    cudaMemcpy(&value, x, 4, cudaMemcpyDeviceToHost);
    return value == 1;
  }
  CASE(memset_does_not_block) {
    slow_fill(x, 0), cudaDeviceSynchronize(), dawdle<<<1, 1>>>(), cudaMemset(x, 0, BYTES);
    return !arrives(fault ? a : blocking);
  }
  CASE(device_copy_does_not_block) {
    slow_fill(x + 64, 0), cudaMemcpy(x, x + 64, 128, cudaMemcpyDeviceToDevice);
    return arrives(fault ? a : blocking);
  }
  CASE(columns) {
    slow_fill(x, a, 32, 2), fill<<<1, 32, 0, b>>>(x, 2, 1 + fault, 2);
    return at(x + 1 + fault) == 2;
  }
  CASE(chunks) {
    slow_fill(x, a, 33 + fault), copy<<<1, 32, 0, b>>>(y, x, 33), follow(b, a), copy<<<1, 32, 0, b>>>(y, x, 0);
    return at(y + 33) == at(x + 33);
  }
  CASE(atomics) {
    dawdle<<<1, 1, 0, a>>>();
    if (fault) fill<<<1, 1, 0, a>>>(x, 1, 0, 0);
    else count<<<1, 1, 0, a>>>(x);
    count<<<1, 1, 0, b>>>(x);
    return at(x) == 2;
  }
  CASE(cublas) {
    slow_fill(x, a), cublasSetStream(blas, fault ? b : a), cublasSscal(blas, 32, &two, x, 1);
    return at(x) == 2;
  }
  CASE(host_reads) {
    slow_fill(x, a), cudaMemcpyAsync(pinned, x, BYTES, cudaMemcpyDeviceToHost, a);
    cudaStreamSynchronize(fault ? b : a);
    return pinned[0] == 1;  // host_reads
  }
  CASE(host_reads_a_chunk) {
    slow_fill(x, a), cudaMemcpyAsync(pinned + 8, x, 32, cudaMemcpyDeviceToHost, a);
    return pinned[7 + fault] == fault;
  }
  CASE(host_overwrites) {
    pinned[0] = 1, dawdle<<<1, 1, 0, a>>>(), cudaMemcpyAsync(x, pinned, 32, cudaMemcpyHostToDevice, a);
    pinned[fault ? 0 : 8] = pinned[1] + 2;  // host_overwrites
    return arrives(a);
  }
  CASE(managed) {
    slow_fill(managed, 0);
    if (!fault) cudaDeviceSynchronize();
    return managed[0] == 1;
  }
  CASE(callback) {
    slow_fill(x, a), cudaMemcpyAsync(pinned, x, BYTES, cudaMemcpyDeviceToHost, a);
    cudaLaunchHostFunc(fault ? b : a, [](void* seen) { *(float*)seen = pinned[0]; }, &value);
    return cudaDeviceSynchronize(), value == 1;
  }
  CASE(freed_in_order) {
    float *first, *second;
    cudaMallocAsync(&first, BYTES, a), fill<<<1, 32, 0, a>>>(first, 1, 0, 1), follow(b, a);
    dawdle<<<1, 1, 0, b>>>(), copy<<<1, 32, 0, b>>>(y, first, 0);
    if (!fault) follow(a, b);
    cudaFreeAsync(first, a), cudaMallocAsync(&second, BYTES, a), cudaMemsetAsync(second, 0, BYTES, a);
    return at(y) == 1;
  }
  CASE(graph_edge) {
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    cudaStreamBeginCapture(a, cudaStreamCaptureModeGlobal), follow(b, a), slow_fill(x, b);
    if (!fault) follow(a, b);
    copy<<<1, 32, 0, a>>>(y, x, 0), follow(a, b), cudaStreamEndCapture(a, &graph);
    cudaGraphInstantiate(&exec, graph), cudaGraphLaunch(exec, a);
    return at(y) == 1;
  }
  return false;
}

int main(int count, char** arguments) {
  cudaStreamCreateWithFlags(&a, cudaStreamNonBlocking), cudaStreamCreateWithFlags(&b, cudaStreamNonBlocking);
  cudaStreamCreate(&blocking), cudaEventCreate(&event), cublasCreate(&blas);
  cudaMalloc(&x, BYTES), cudaMalloc(&y, BYTES), cudaMallocHost(&pinned, BYTES), cudaMallocManaged(&managed, BYTES);
  for (int next = 2; next < count; ++next) {
    cudaMemset(x, 0, BYTES), cudaMemset(y, 0, BYTES), cudaDeviceSynchronize();
    memset(pinned, 0, BYTES), memset(managed, 0, BYTES);
    bool right = run(arguments[next], !strcmp(arguments[1], "fault"));
    cudaDeviceSynchronize(), printf("%s %s\n", arguments[next], right ? "right" : "wrong");
  }
}
