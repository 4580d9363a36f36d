"""Softmax in CUDA C++, with kernels that hold a row of a common width in one warp's registers."""

import torch

from benchmarks.rare_faults.extension import beside


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    beside(__file__).softmax_in_registers(x, y)
    return y
