"""`gpuemu run PROGRAM.cu`: builds a whole program as a library, and calls its `main` in a child process."""
