// NVTX's marks, which do nothing unless a profiler is attached.
#pragma once
#include <stdint.h>

typedef uint64_t nvtxRangeId_t;
static inline void nvtxMarkA(const char*) {}
static inline int nvtxRangePushA(const char*) { return -2; }  // the value for "no tool tracks ranges"
static inline int nvtxRangePop(void) { return -2; }
static inline nvtxRangeId_t nvtxRangeStartA(const char*) { return 0; }
static inline void nvtxRangeEnd(nvtxRangeId_t) {}
#define nvtxMark nvtxMarkA
#define nvtxRangePush nvtxRangePushA
#define nvtxRangeStart nvtxRangeStartA
