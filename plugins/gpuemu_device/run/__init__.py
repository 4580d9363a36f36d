"""`gpuemu run`: a whole program on the emulated device, its threads and child processes included."""
