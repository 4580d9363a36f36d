"""The kernels of rows.cu, built as a torch extension on first use."""

import functools
from pathlib import Path

from torch.utils import cpp_extension

from benchmarks.corpus.kernels.ranks import any_rank


@functools.cache
def _extension():
    return cpp_extension.load("corpus_rows", [str(Path(__file__).with_name("rows.cu"))])


def _launch(name, x, shape, variant):
    y = x.new_empty(shape)
    _extension().launch(name, x.contiguous(), y, variant != "plain")
    return y


@any_rank
def softmax(x, *, variant):
    return _launch("softmax", x, x.shape, variant)


@any_rank
def rmsnorm(x, *, variant):
    return _launch("rmsnorm", x, x.shape, variant)


@any_rank
def row_sum(x, *, variant):
    return _launch("row_sum", x, x.shape[:1], variant)
