"""CUDA C++'s line in `gpuemu doctor`."""

from __future__ import annotations

import numpy as np

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.kernels import DEFAULT_ARCH
from gpuemu_cuda.toolchain import ptx_of, toolkit
from gpuemu_device.archs import find_arch
from gpuemu_device.buffers import Buffer
from gpuemu_ptx.engine.launch import Configuration, launch
from gpuemu_ptx.engine.modules import LoadedModule
from gpuemu_ptx.engine.spans import Span

_SOURCE = 'extern "C" __global__ void count_up(int* out) { out[threadIdx.x] = threadIdx.x; }'


def probe() -> str:
    kernel = LoadedModule(ptx_of(_SOURCE, arch=DEFAULT_ARCH)).kernel("count_up")
    out = np.zeros(4, np.int32)
    span = Span(Buffer(out.ctypes.data, out.nbytes))
    parameters = np.uint64(out.ctypes.data).tobytes()
    launch(
        kernel,
        Configuration((1, 1, 1), (4, 1, 1)),
        parameters,
        find=lambda _: span,
        arch=find_arch(DEFAULT_ARCH),
    )
    if out.tolist() != [0, 1, 2, 3]:
        raise UsageError(f"a test kernel gave {out.tolist()}")
    return f"ran a test kernel; nvcc {toolkit().nvcc_version}, g++ {toolkit().gxx_version}"
