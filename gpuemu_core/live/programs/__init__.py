"""Checking a program that XLA compiled against the same steps run in float64, with weights of any size."""
