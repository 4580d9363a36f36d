"""Our xorshift128+ beside numpy's PCG64, in 64-bit words a second, seeding included."""

import timeit

import numpy as np

from gpuemu_core.base.rng import words

for count in (2**14, 2**17, 2**20, 2**23):
    ours = min(timeit.repeat(lambda count=count: words(1, count), number=3, repeat=15))
    theirs = min(timeit.repeat(lambda count=count: np.random.PCG64(1).random_raw(count), number=3, repeat=15))
    millions = 3e-6 * count
    print(
        f"{count:>9} words: {millions / ours:4.0f} M/s, PCG64 {millions / theirs:4.0f} M/s, ratio {theirs / ours:.2f}"
    )
