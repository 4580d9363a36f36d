"""The table of exports, filled."""

from gpuemu_cuda.runtime.api import (
    allocation,
    copies,
    devices,
    driver,
    errors,
    graphs,
    kernels,
    nodes,
    registration,
    streams,
)
from gpuemu_cuda.runtime.blas import handles, matrices, vectors
from gpuemu_cuda.runtime.blas.handles import STATUSES as BLAS_STATUSES
from gpuemu_cuda.runtime.exports import export_of, plain_name

__all__ = ["BLAS_STATUSES", "MODULES", "export_of", "plain_name"]

MODULES = (
    allocation,
    copies,
    devices,
    driver,
    errors,
    graphs,
    kernels,
    nodes,
    registration,
    streams,
    handles,
    matrices,
    vectors,
)
