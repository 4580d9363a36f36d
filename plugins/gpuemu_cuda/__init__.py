"""CUDA C++ without a GPU: the toolchain, the stand-in runtime and torch extensions."""
