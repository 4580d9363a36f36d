"""Compiles kernels to machine code, and runs their threads under the sanitizer."""
