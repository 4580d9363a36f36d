"""On the PYTHONPATH of processes that a script starts under `gpuemu run`."""
