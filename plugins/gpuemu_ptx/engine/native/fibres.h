// Switching between the stacks of threads. A context is whatever `switch_context` needs to go back.
#pragma once
#include <cstdint>

#if defined(__x86_64__) && !defined(GPUEMU_PORTABLE_FIBRES)

// swapcontext makes a system call, which would cost fifty times as much as the rest of a barrier.
extern "C" void switch_context(void** save, void* context);
asm(R"(
  .pushsection .text
  .hidden switch_context
  .type switch_context, @function
  .p2align 4
switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

inline void* new_context(uint8_t* stack, uint64_t bytes, void (*start)()) {
  auto top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(start);
  return top - 8;
}

#else
#include <ucontext.h>

inline void switch_context(void** save, void* context) {
  ucontext_t here;
  *save = &here;
  swapcontext(&here, static_cast<ucontext_t*>(context));
}

inline void* new_context(uint8_t* stack, uint64_t bytes, void (*start)()) {
  uint64_t below = (bytes - sizeof(ucontext_t)) & ~uint64_t{63};
  auto context = reinterpret_cast<ucontext_t*>(stack + below);
  getcontext(context);
  context->uc_stack = {stack, 0, below};
  context->uc_link = nullptr;
  makecontext(context, start, 0);
  return context;
}

#endif
