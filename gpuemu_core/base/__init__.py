"""Errors, dtypes, the RNG, files, settings and child processes."""
