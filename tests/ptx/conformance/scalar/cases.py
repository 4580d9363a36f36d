"""Kernels in which each thread computes on its own registers."""

from tests.ptx.conformance.scalar import contractions, conversions, floats, integers, library

CASES = [*integers.CASES, *floats.CASES, *conversions.CASES, *contractions.CASES, *library.CASES]
