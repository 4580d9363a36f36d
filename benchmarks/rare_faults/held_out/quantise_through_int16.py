"""Static int8 quantisation in numpy, narrowing by stages as the SIMD code that it models does."""

import numpy as np


def kernel(x, step):
    levels = np.rint(x.astype(np.float32) / np.float32(step))
    narrow = levels.astype(np.int32).astype(np.int16)
    return np.clip(narrow, -127, 127).astype(np.int8)
