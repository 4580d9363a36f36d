"""Launches PTX on numpy arrays."""

import functools
import struct
from pathlib import Path

import numpy as np

from gpuemu_cuda.toolchain import ptx_of
from gpuemu_device.archs import ARCHS
from gpuemu_device.buffers import View
from gpuemu_ptx.engine.launch import Configuration, launch
from gpuemu_ptx.engine.modules import LoadedModule
from gpuemu_ptx.engine.spans import Span, new_span


@functools.cache
def module_of(name, *flags):
    return LoadedModule(ptx_of(Path(__file__).with_name(name).read_text(), name=name, flags=flags))


class Array:
    """Device memory. Without values, it is unwritten."""

    def __init__(self, values=None, *, size=None, dtype=np.int32):
        values = None if values is None else np.asarray(values, dtype)
        nbytes = size * np.dtype(dtype).itemsize if values is None else values.nbytes
        self._owner = new_span(nbytes, written=values is not None)
        self.buffer = self._owner.buffer
        self.values = self._owner.memory.view(dtype)
        if values is not None:
            self.values[:] = values.ravel()

    @property
    def states(self):
        return View(self.buffer, self.values.dtype.name, 0, self.values.shape, (1,)).states()


def run(kernel, grid, block, *arguments, shared=0, cooperative=False, arch="sm_90", also=(), **options):
    """Arguments are Arrays, integers or bytes. `also` are Arrays that the kernel reaches some other way."""
    spans = [Span(each.buffer) for each in (*arguments, *also) if isinstance(each, Array)]
    parameters = bytearray(kernel.parameter_bytes)
    for (offset, size), argument in zip(kernel.parameters, arguments, strict=True):
        number = argument.buffer.address if isinstance(argument, Array) else argument
        content = number if isinstance(number, bytes) else struct.pack("q", number)
        parameters[offset : offset + size] = content[:size]

    def find(address):
        return next((span for span in spans if 0 <= address - span.buffer.address < span.buffer.nbytes), None)

    configuration = Configuration((grid, 1, 1), (block, 1, 1), shared, cooperative)
    return launch(kernel, configuration, bytes(parameters), find=find, arch=ARCHS[arch], **options)
