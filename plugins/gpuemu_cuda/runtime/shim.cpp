// Linked into each program and extension in place of libcudart. linking.py adds a stub for each function that
// the code calls, and the stubs pass their arguments to Python, where the logic is.
#include <execinfo.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

using word = unsigned long long;
template <int count> struct words { word at[count]; };  // a structure that is passed by value

// Declared here, so that Python's headers need not be installed.
extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyImport_ImportModule(const char*);
void* PyObject_GetAttrString(void*, const char*);
void* PyLong_AsVoidPtr(void*);
void PyErr_Print();
}

namespace {

using Entry = word (*)(const char* name, const word* arguments, void** frames, int depth);
constexpr word unloading = 4;     // cudaErrorCudartUnloading
constexpr word abandon = ~0ull;   // entry.ABANDON
constexpr int max_depth = 48;
struct Abandoned {};

// Kernels are registered while the library loads, before anybody could hand it an address.
Entry connect() {
  int state = PyGILState_Ensure();
  void* module = PyImport_ImportModule("gpuemu_cuda.runtime.entry");
  void* address = module ? PyObject_GetAttrString(module, "ADDRESS") : nullptr;
  if (!address) PyErr_Print(), abort();
  auto entry = reinterpret_cast<Entry>(PyLong_AsVoidPtr(address));
  PyGILState_Release(state);
  return entry;
}

word forward(const char* name, const word* arguments) {
  static Entry entry;
  if (!Py_IsInitialized()) return unloading;  // an extension's static destructors
  if (!__atomic_load_n(&entry, __ATOMIC_ACQUIRE)) __atomic_store_n(&entry, connect(), __ATOMIC_RELEASE);
  void* frames[max_depth];
  word status = entry(name, arguments, frames, backtrace(frames, max_depth));
  if (status == abandon) throw Abandoned{};
  return status;
}

void crashed(int number, siginfo_t* info, void*) {
  alarm(30);  // the crash may have left a lock held that Python needs
  word arguments[] = {word(number), word(info->si_addr)};
  forward("gpuemuCrashed", arguments);
  raise(number);
}

}  // namespace

// For a whole program. An extension leaves the process's signals alone.
extern "C" __attribute__((visibility("default"))) void gpuemu_report_crashes() {
  constexpr size_t size = 1 << 20;
  stack_t stack = {malloc(size), 0, size};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = crashed;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND | SA_ONSTACK;
  const int numbers[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
  for (int number : numbers) sigaction(number, &action, nullptr);
}
