// Each file here is a program: `PROGRAM fault NAME...` or `PROGRAM correct NAME...`. It ends with status 0 if
// every result is right.
//
// A case is a namespace with a function `run`. FAULT registers one whose `run<true>` is wrong and whose
// `run<false>` is its correct twin. HANG does the same for a fault that may never end on a GPU. CORRECT
// registers a program that only looks wrong. In a fault, `// finds KIND` marks each line that a finding may
// name, and `// finds KIND of NAME` also gives the variable.
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct Case {
  static inline Case* first = nullptr;
  const char* name;
  bool (*fault)();
  bool (*correct)();
  Case* next;
  Case(const char* name, bool (*fault)(), bool (*correct)())
      : name(name), fault(fault), correct(correct), next(first) {
    first = this;
  }
};

#define FAULT(name) static Case name##_case(#name, name::run<true>, name::run<false>);
#define HANG(name) FAULT(name)
#define CORRECT(name) static Case name##_case(#name, nullptr, name::run);

template <class T = int>
T* unwritten(size_t count) {
  T* memory;
  if (cudaMalloc(&memory, count * sizeof(T)) != cudaSuccess) abort();
  return memory;
}

template <class T = int>
T* zeros(size_t count) {
  T* memory = unwritten<T>(count);
  cudaMemset(memory, 0, count * sizeof(T));
  return memory;
}

// 0, 1, 2, ...
template <class T = int>
T* counting(int count) {
  T *memory = unwritten<T>(count), *host = new T[count];
  for (int i = 0; i < count; i++) host[i] = T(i);
  cudaMemcpy(memory, host, count * sizeof(T), cudaMemcpyHostToDevice);
  delete[] host;
  return memory;
}

template <class T, class Expected>
bool holds(const T* memory, int count, Expected expected) {
  T* host = new T[count];
  bool right = cudaMemcpy(host, memory, count * sizeof(T), cudaMemcpyDeviceToHost) == cudaSuccess;
  for (int i = 0; right && i < count; i++) right = host[i] == T(expected(i));
  delete[] host;
  return right;
}

template <class T>
bool is(const T* memory, long long expected) {
  return holds(memory, 1, [=](int) { return expected; });
}

constexpr int sum_below(int n) { return n * (n - 1) / 2; }

int main(int count, char** words) {
  int status = 0;
  for (int i = 2; i < count; i++) {
    Case* chosen = Case::first;
    while (chosen && strcmp(chosen->name, words[i])) chosen = chosen->next;
    bool (*run)() = !chosen ? nullptr : strcmp(words[1], "fault") ? chosen->correct : chosen->fault;
    if (!run) return fprintf(stderr, "there is no %s %s\n", words[1], words[i]), 2;
    bool right = run();
    printf("%s is %s\n", words[i], right ? "right" : "wrong");
    fflush(stdout);
    status |= !right;
    if (!right && cudaDeviceSynchronize() != cudaSuccess) break;  // the context is lost
  }
  return status;
}
