// Switching between the stacks of threads. A context is whatever `switch_context` needs to go back.
#pragma once
#include <cstdint>

#if defined(__x86_64__) && !defined(GPUEMU_PORTABLE_FIBRES)

// swapcontext makes a system call, which would cost fifty times as much as the rest of a barrier.
// The compiler saves whichever registers it needs, below which lies the 128-byte red zone.
inline __attribute__((always_inline)) void switch_context(void** save, void* context) {
  asm volatile(
      "lea -128(%%rsp), %%rsp; push %%rbp; lea 1f(%%rip), %%rax; push %%rax\n"
      "mov %%rsp, (%0); mov %1, %%rsp\n"
      "pop %%rax; jmp *%%rax\n"
      "1: pop %%rbp; lea 128(%%rsp), %%rsp"
      : "+D"(save), "+S"(context)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
        "cc", "memory");
}

inline void* new_context(uint8_t* stack, uint64_t bytes, void (*start)()) {
  auto top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;  // where a call would have put its return address
  top[-2] = reinterpret_cast<void*>(start);
  return top - 2;
}

// A function that switches goes back to another thread's call, which is seldom at the same place. The processor
// predicts that wrongly for a return, and well for a jump.
#define EXPORT_SWITCHING(NAME, PARAMETERS) \
  asm(".pushsection .text; .globl " #NAME "; .type " #NAME ", @function; .p2align 4\n" #NAME \
      ": push %rax; call " #NAME "_body; pop %rcx; pop %rcx; jmp *%rcx; .popsection"); \
  extern "C" __attribute__((used)) void NAME##_body PARAMETERS

#else
#include <ucontext.h>

#define EXPORT_SWITCHING(NAME, PARAMETERS) extern "C" __attribute__((visibility("default"))) void NAME PARAMETERS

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
