// Memory that costs only what is touched. Some is kept between launches, since a fresh page is slow.
#include <sys/mman.h>

#include "machine.h"

namespace {
constexpr u64 KEPT_BYTES = 256 << 20;
constexpr u64 STACKS_A_MAPPING = 256, KEPT_STACK_MAPPINGS = 4;
constexpr u64 STAGGER = 320;  // or the tops of all stacks would share a few sets of the cache

std::multimap<u64, void*> spare_shadows, used_shadows;
std::vector<u8*> stack_mappings, spare_stacks;
u64 stack_stride;

void add_stacks(u8* mapping) {
  for (u64 number = STACKS_A_MAPPING; number--;) spare_stacks.push_back(mapping + number * stack_stride);
}

void keep_stack_mappings(u64 count) {
  for (; stack_mappings.size() > count; stack_mappings.pop_back())
    munmap(stack_mappings.back(), STACKS_A_MAPPING * stack_stride);
}
}  // namespace

void* map_pages(u64 bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) report(Status::OUT_OF_MEMORY, nullptr, nullptr);
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  return pages;
}

void unmap_pages(void* pages, u64 bytes) { munmap(pages, bytes); }

u64* take_shadow(u64 stamps) {
  u64 bytes = 4096;
  while (bytes < stamps * sizeof(u64)) bytes *= 2;
  auto spare = spare_shadows.find(bytes);
  void* pages = spare == spare_shadows.end() ? map_pages(bytes) : spare_shadows.extract(spare).mapped();
  used_shadows.emplace(bytes, pages);
  return static_cast<u64*>(pages);
}

u8* take_stack() {
  if (UNLIKELY(spare_stacks.empty())) {
    stack_mappings.push_back(static_cast<u8*>(map_pages(STACKS_A_MAPPING * stack_stride)));
    add_stacks(stack_mappings.back());
  }
  u8* stack = spare_stacks.back();
  spare_stacks.pop_back();
  return stack;
}

void give_stack(u8* stack) { spare_stacks.push_back(stack); }

void begin_pages(u64 stack_bytes) {
  if (stack_stride != stack_bytes + STAGGER) keep_stack_mappings(0);
  stack_stride = stack_bytes + STAGGER;
  spare_stacks.clear();
  for (u64 number = stack_mappings.size(); number--;) add_stacks(stack_mappings[number]);
}

void end_pages(bool forget_stamps) {
  keep_stack_mappings(KEPT_STACK_MAPPINGS);
  std::multimap<u64, void*> kept;
  u64 total = 0;
  for (auto* shadows : {&used_shadows, &spare_shadows}) {
    for (auto [bytes, pages] : *shadows) {
      if (!forget_stamps && total + bytes <= KEPT_BYTES) {
        total += bytes;
        kept.emplace(bytes, pages);
      } else {
        munmap(pages, bytes);
      }
    }
  }
  used_shadows.clear();
  spare_shadows = std::move(kept);
}
