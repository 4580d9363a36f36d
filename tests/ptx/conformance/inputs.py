"""Inputs that are the same on every machine and with every numpy."""

import hashlib

import numpy as np


class Seeded:
    def __init__(self, name):
        self._name, self._draws = name, 0

    def bits(self, count, dtype=np.uint64):
        self._draws += 1
        stream = hashlib.shake_128(f"{self._name} {self._draws}".encode())
        return np.frombuffer(stream.digest(count * np.dtype(dtype).itemsize), dtype).copy()

    def integers(self, count, low, high, dtype=np.int64):
        """From `low` up to, but without, `high`."""
        return ((self.bits(count) % np.uint64(high - low)).astype(np.int64) + low).astype(dtype)

    def uniform(self, count, low, high, dtype=np.float32):
        return ((self.bits(count) >> np.uint64(11)) * 2.0**-53 * (high - low) + low).astype(dtype)

    def choice(self, count, options):
        return np.asarray(options)[self.integers(count, 0, len(options))]
