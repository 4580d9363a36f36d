"""Mutants of CUDA C++: reading a function out of a header, changing it, and building it."""
