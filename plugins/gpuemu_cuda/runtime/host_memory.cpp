// Compiled with the shim. The compiler calls these before each access that host code makes.
#include <execinfo.h>
#include <stddef.h>
#include <stdint.h>

extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
}

// As host_memory.py lays it out. The ranges are in order, and some may be out of date.
struct Watched {
  uint64_t count, is_muted;
  void (*touched)(uint64_t address, uint64_t writes, void* const* frames, uint64_t depth);
  struct Range {
    uint64_t start, end;
  } ranges[];
};

// Device memory, then what may not be read for now, then what may not be written.
__attribute__((visibility("default"))) const Watched* gpuemu_watched[3];

static __attribute__((noinline)) void tell(const Watched* watched, uint64_t address, bool writes) {
  void *frames[16], *error[3];
  if (!Py_IsInitialized()) return;
  int state = PyGILState_Ensure();
  PyErr_Fetch(error, error + 1, error + 2);  // an extension may be on its way out with one
  watched->touched(address, writes, frames, backtrace(frames, 16));
  PyErr_Restore(error[0], error[1], error[2]);
  PyGILState_Release(state);
}

static __attribute__((noinline)) void search(const Watched* watched, uint64_t address, uint64_t bytes, bool writes) {
  uint64_t low = 0, count = watched->count;
  for (uint64_t high = count; low < high;) {
    uint64_t middle = (low + high) / 2;
    if (watched->ranges[middle].end <= address) low = middle + 1;
    else high = middle;
  }
  if (low == count || watched->is_muted || !bytes) return;
  uint64_t first = watched->ranges[low].start < address ? address : watched->ranges[low].start;
  if (first < address + bytes && first < watched->ranges[low].end) tell(watched, first, writes);
}

static inline __attribute__((always_inline)) void check(const void* pointer, uint64_t bytes, bool writes) {
  const Watched *device = gpuemu_watched[0], *pending = gpuemu_watched[1 + writes];
  if (device && device->count) search(device, uint64_t(pointer), bytes, writes);
  if (pending && pending->count) search(pending, uint64_t(pointer), bytes, writes);
}

extern "C" void* __real_memmove(void*, const void*, size_t);
extern "C" void* __real_memset(void*, int, size_t);

#pragma GCC visibility push(hidden)
extern "C" {
#define SIZED(BYTES) \
  void __asan_load##BYTES##_noabort(void* pointer) { check(pointer, BYTES, false); } \
  void __asan_store##BYTES##_noabort(void* pointer) { check(pointer, BYTES, true); }
SIZED(1)
SIZED(2)
SIZED(4)
SIZED(8)
SIZED(16)
void __asan_loadN_noabort(void* pointer, size_t bytes) { check(pointer, bytes, false); }
void __asan_storeN_noabort(void* pointer, size_t bytes) { check(pointer, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

// The linker sends the extension's calls of these here.
void* __wrap_memmove(void* target, const void* source, size_t bytes) {
  check(source, bytes, false);
  check(target, bytes, true);
  return __real_memmove(target, source, bytes);
}

void* __wrap_memcpy(void* target, const void* source, size_t bytes) { return __wrap_memmove(target, source, bytes); }

void* __wrap_memset(void* target, int value, size_t bytes) {
  check(target, bytes, true);
  return __real_memset(target, value, bytes);
}
}
#pragma GCC visibility pop
