"""Correct kernels of the corpus and of Liger-Kernel, named after their ops."""

from liger_kernel.ops.rms_norm import LigerRMSNormFunction

from benchmarks.corpus.kernels import elementwise, norms, products, softmaxes


def silu(x):
    return elementwise.silu(x, variant="plain")


def softmax(x):
    return softmaxes.softmax(x, variant="online")


def layernorm(x, w, b, eps=1e-5):
    return norms.layernorm(x, w, b, eps, variant="plain")


def rmsnorm(x, w, eps=1e-6):
    return LigerRMSNormFunction.apply(x, w, eps)


def matmul(a, b):
    return products.matmul(a.contiguous(), b.contiguous(), variant="plain")
