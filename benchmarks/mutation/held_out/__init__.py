"""The held-out subjects. They were chosen before any of their mutants ran, and no rule was written for them."""

from benchmarks.mutation.held_out import in_cuda, in_triton

HELD_OUT = {subject.name: subject for subject in (*in_triton.SUBJECTS, *in_cuda.SUBJECTS)}
