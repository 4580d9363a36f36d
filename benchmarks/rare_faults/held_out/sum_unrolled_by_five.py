"""Row sums in CUDA C++, a warp to a row, with five loads in flight where the width allows."""

from benchmarks.rare_faults.extension import beside


def kernel(x):
    x = x.contiguous()
    y = x.new_empty(x.shape[:-1])
    beside(__file__).sum_unrolled_by_five(x, y)
    return y
