"""ReLU in CUDA C++. Long bfloat16 rows are handled two elements to a word, by their sign bits."""

import torch

from benchmarks.rare_faults.extension import beside


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    beside(__file__).relu_packed_pairs(x, y)
    return y
