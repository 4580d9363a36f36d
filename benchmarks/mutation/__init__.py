"""A mutation score on third-party Triton and CUDA kernels. docs/mutation.md describes the study."""
