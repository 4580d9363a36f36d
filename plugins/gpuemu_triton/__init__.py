"""Triton's front end, and the engine that runs its TTIR on the emulated device."""
