"""The instructions that are pure functions of one thread's registers, as writers of scalar LLVM IR."""
