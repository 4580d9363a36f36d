"""The stand-in for the CUDA runtime: a shim that is linked into the user's code, and what it forwards to."""
