"""Writing and compiling native routines, and the arithmetic of NVIDIA GPUs in them."""
