"""The functions of the CUDA runtime, by subject."""
