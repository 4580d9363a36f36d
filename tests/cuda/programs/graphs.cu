// Prints what captures and graphs do. graphs.h200.txt is its output on an H200.
#include <cublas_v2.h>
#include <cstdio>
#include <thread>

#define SHOW(...) show(#__VA_ARGS__, (__VA_ARGS__))
#define VALUE(...) printf("%s = %g\n", #__VA_ARGS__, (double)(__VA_ARGS__))
// The call's status, then that of ending the capture.
#define DURING(STREAM, MODE, ...) \
  cudaStreamBeginCapture(STREAM, cudaStreamCaptureMode##MODE), add<<<1, 1, 0, STREAM>>>(x, 1); \
  show(#STREAM " " #MODE ": " #__VA_ARGS__, (__VA_ARGS__)), finish(STREAM)
#define LAST cudaPeekAtLastError()

__global__ void add(float* x, float amount) { x[threadIdx.x] += amount; }
__global__ void sum(const float* x, float* out) { *out = x[0] + x[1]; }
void count(void* calls) { ++*(int*)calls; }

cudaStream_t s, other, blocking;
cudaEvent_t e, earlier;
cudaGraph_t graph;
cudaGraphExec_t exec;
float *x, *pinned, *more, pageable[4];

void show(const char* what, cudaError_t status) {
  cudaGetLastError();
  printf("%s: %s\n", what, cudaGetErrorName(status));
}
void show(const char* what, cublasStatus_t status) { cudaGetLastError(), printf("%s: %s\n", what, cublasGetStatusName(status)); }

void finish(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  cudaStreamIsCapturing(stream, &status);
  printf("  status %d, end %s\n", status, cudaGetErrorName(cudaStreamEndCapture(stream, &graph)));
  cudaGetLastError(), cudaDeviceSynchronize();
}

cudaError_t fork(cudaStream_t from, cudaStream_t to) { return cudaEventRecord(e, from), cudaStreamWaitEvent(to, e); }

template <class Step>
cudaError_t threaded(Step step) {
  cudaError_t status;
  std::thread([&] { status = step(); }).join();
  return status;
}

float at(int index) {
  float value;
  cudaDeviceSynchronize(), cudaMemcpy(&value, x + index, 4, cudaMemcpyDeviceToHost);
  return value;
}

void begin() { cudaMemset(x, 0, 16), cudaDeviceSynchronize(), cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal); }
void end() { SHOW(cudaStreamEndCapture(s, &graph)), SHOW(cudaGraphInstantiate(&exec, graph)); }
size_t nodes() {
  size_t number = 0;
  return cudaGraphGetNodes(graph, nullptr, &number), number;
}

void errors() {
  cudaStreamCaptureStatus status;
  float time;
  DURING(s, Global, cudaDeviceSynchronize());
  DURING(s, Relaxed, cudaDeviceSynchronize());
  DURING(s, Global, cudaStreamSynchronize(s));
  DURING(s, Relaxed, cudaStreamQuery(s));
  DURING(s, Global, cudaStreamSynchronize(other));
  DURING(s, Global, cudaStreamQuery(other));
  DURING(s, Relaxed, cudaStreamSynchronize(other));
  DURING(s, Global, cudaEventSynchronize(earlier));
  DURING(s, Global, cudaEventQuery(earlier));
  DURING(s, Relaxed, cudaEventQuery(earlier));
  DURING(s, Global, cudaEventRecord(e, s), cudaEventSynchronize(e));
  DURING(s, Relaxed, cudaEventRecord(e, s), cudaEventQuery(e));
  DURING(s, Global, cudaEventRecord(e, s), cudaEventElapsedTime(&time, earlier, e));
  DURING(s, Global, cudaEventRecord(e, s));
  SHOW(cudaEventSynchronize(e));
  SHOW(cudaStreamWaitEvent(other, e));
  DURING(s, Global, cudaStreamWaitEvent(s, e));
  DURING(s, Global, cudaStreamWaitEvent(s, earlier));
  DURING(s, Global, cudaStreamWaitEvent(s, earlier, cudaEventWaitExternal));
  DURING(s, Global, add<<<1, 1, 0, other>>>(x, 1), fork(other, s));
  DURING(s, Global, fork(s, other));
  DURING(s, Global, fork(s, other), add<<<1, 1, 0, other>>>(x + 1, 1), LAST);
  DURING(s, Global, fork(s, other), cudaStreamEndCapture(other, &graph));
  DURING(s, Global, fork(s, 0));
  DURING(s, Global, cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
  DURING(s, Global, cudaStreamBeginCapture(other, cudaStreamCaptureModeGlobal), fork(s, other)), finish(other);
  DURING(s, Global, cudaStreamSynchronize(s), add<<<1, 1, 0, s>>>(x, 1), LAST);
  DURING(s, Global, cudaMalloc(&more, 4));
  DURING(s, Relaxed, cudaMalloc(&more, 4));
  DURING(s, Global, cudaFree(more));
  DURING(s, Relaxed, cudaFree(more));
  DURING(s, Global, cudaMallocHost(&more, 4));
  DURING(s, Global, cudaMallocManaged(&more, 4));
  DURING(s, Global, threaded([] { return cudaMalloc(&more, 4); }));
  DURING(s, ThreadLocal, threaded([] { return cudaMalloc(&more, 4); }));
  DURING(s, Global, threaded([] { return cudaStreamEndCapture(s, &graph); }));
  DURING(s, Global, cudaMemcpy(pageable, x, 4, cudaMemcpyDeviceToHost));
  DURING(s, Global, cudaMemcpy(x, pageable, 4, cudaMemcpyHostToDevice));
  DURING(s, Global, cudaMemset(x, 0, 4));
  DURING(s, Global, cudaMemcpyAsync(x, pageable, 4, cudaMemcpyHostToDevice, s));
  DURING(s, Global, cudaMemcpyAsync(pageable, x, 4, cudaMemcpyDeviceToHost, s));
  DURING(s, Global, cudaStreamAddCallback(s, [](cudaStream_t, cudaError_t, void*) {}, nullptr, 0));
  DURING(s, Global, add<<<1, 1>>>(x, 1), LAST);
  DURING(s, Global, add<<<1, 2048, 0, s>>>(x, 1), LAST);
  DURING(blocking, Global, add<<<1, 1>>>(x, 1), LAST);
  DURING(blocking, Relaxed, cudaMemcpy(pageable, x, 4, cudaMemcpyDeviceToHost));
  DURING(blocking, Global, cudaStreamIsCapturing(0, &status));
  DURING(cudaStreamPerThread, Global, LAST);
  SHOW(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
  SHOW(cudaStreamEndCapture(s, &graph));
  begin(), end();
  DURING(s, Global, cudaGraphLaunch(exec, s));
}

void captures(cublasHandle_t blas) {
  int calls = 0;
  float amount = 2;
  begin();
  add<<<1, 2, 0, s>>>(x, amount), fork(s, other);
  add<<<1, 1, 0, s>>>(x, 1), add<<<1, 1, 0, other>>>(x + 1, 10), fork(other, s);
  sum<<<1, 1, 0, s>>>(x, x + 2);
  cudaMemcpyAsync(pinned, x + 2, 4, cudaMemcpyDeviceToHost, s), cudaLaunchHostFunc(s, count, &calls);
  end(), amount = 100;
  VALUE(nodes()), VALUE(at(0)), VALUE(calls);
  SHOW(cudaGraphDestroy(graph));
  cudaGraphLaunch(exec, s), cudaGraphLaunch(exec, other), cudaStreamSynchronize(other);
  VALUE(pinned[0]), VALUE(calls);

  begin(), pageable[0] = 1;
  cudaMemcpyAsync(x, pageable, 4, cudaMemcpyHostToDevice, s);
  cudaMallocAsync(&more, 8, s), cudaMemsetAsync(more, 0, 8, s), add<<<1, 2, 0, s>>>(more, 3);
  sum<<<1, 1, 0, s>>>(more, x + 1), cudaFreeAsync(more, s);
  end(), pageable[0] = 5;
  cudaGraphLaunch(exec, s), cudaGraphLaunch(exec, s);
  VALUE(at(0)), VALUE(at(1));

  begin(), amount = 3;
  add<<<1, 2, 0, s>>>(x, 1), SHOW(cublasSscal(blas, 2, &amount, x, 1));
  end(), amount = 100;
  cudaGraphLaunch(exec, s);
  VALUE(at(1));
  DURING(s, Global, cublasSasum(blas, 2, x, 1, &amount));

  cudaGraphExecUpdateResultInfo info;
  begin(), add<<<1, 1, 0, s>>>(x, 1), end();
  begin(), add<<<1, 1, 0, s>>>(x, 7), cudaStreamEndCapture(s, &graph);
  SHOW(cudaGraphExecUpdate(exec, graph, &info)), cudaGraphLaunch(exec, s);
  VALUE(at(0));
  begin(), add<<<1, 1, 0, s>>>(x, 1), add<<<1, 1, 0, s>>>(x, 1), cudaStreamEndCapture(s, &graph);
  SHOW(cudaGraphExecUpdate(exec, graph, &info)), VALUE(info.result);
}

void explicit_nodes() {
  cudaGraphNode_t set, kernel, copy, last;
  float amount = 4;
  void* arguments[] = {&x, &amount};
  cudaKernelNodeParams launch = {(void*)add, dim3(1), dim3(2), 0, arguments, nullptr};
  cudaMemsetParams ones = {x, 0, 0x3F800000, 4, 4, 1};
  cudaGraphCreate(&graph, 0);
  SHOW(cudaGraphAddMemsetNode(&set, graph, nullptr, 0, &ones));
  SHOW(cudaGraphAddKernelNode(&kernel, graph, &set, 1, &launch));
  SHOW(cudaGraphAddMemcpyNode1D(&copy, graph, &kernel, 1, pinned, x, 16, cudaMemcpyDeviceToHost));
  SHOW(cudaGraphAddEmptyNode(&last, graph, &copy, 1));
  amount = 50;
  cudaGraphInstantiate(&exec, graph), cudaGraphLaunch(exec, 0), cudaStreamSynchronize(0);
  VALUE(nodes()), VALUE(pinned[1]), VALUE(pinned[2]);
  SHOW(cudaGraphKernelNodeSetParams(kernel, &launch)), cudaGraphLaunch(exec, s);
  VALUE(at(0));
  SHOW(cudaGraphExecKernelNodeSetParams(exec, kernel, &launch)), cudaGraphLaunch(exec, s);
  VALUE(at(0));
  SHOW(cudaGraphExecDestroy(exec));
}

int main() {
  cublasHandle_t blas;
  setvbuf(stdout, nullptr, _IOLBF, 0);
  cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking), cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  cudaStreamCreate(&blocking), cudaEventCreate(&e), cudaEventCreate(&earlier), cudaEventRecord(earlier, other);
  cudaMalloc(&x, 16), cudaMallocHost(&pinned, 16), cudaMemset(x, 0, 16), cudaDeviceSynchronize();
  cublasCreate(&blas), cublasSetStream(blas, s);
  captures(blas), explicit_nodes(), errors();
}
