"""SiLU of a row's first half times its second, in CUDA C++, with 16-byte loads for long rows."""

from benchmarks.rare_faults.extension import beside


def kernel(x):
    x = x.contiguous()
    y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    beside(__file__).gate_vectorised(x, y)
    return y
