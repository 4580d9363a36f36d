// What a routine that runs once for a whole warp gets from each lane, and gives back.
#pragma once
#include <cstdint>

struct Lane {
  uint64_t value[64];
  uint64_t undefined[64];
};

using WarpRoutine = void (*)(const void* constants, Lane* const lanes[32]);
