"""Triton through its real compiler: the PTX that a GPU would get, on the engine that runs threads."""
