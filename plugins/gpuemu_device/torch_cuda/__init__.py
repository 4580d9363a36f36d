"""torch's view of "cuda"."""
