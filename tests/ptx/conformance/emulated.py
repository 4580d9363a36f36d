"""Runs a conformance kernel in the emulator, with every check on."""

import functools
import struct

import numpy as np

from gpuemu_device.archs import ARCHS
from gpuemu_device.buffers import DEFINED, Buffer, View
from gpuemu_ptx.engine.launch import Configuration, launch
from gpuemu_ptx.engine.modules import LoadedModule
from gpuemu_ptx.engine.spans import Span
from tests.ptx.conformance.harness import ptx_of_unit

_ALIGNMENT = 256  # cudaMalloc's


@functools.cache
def _module(suite, unit):
    return LoadedModule(ptx_of_unit(suite, unit))


def _aligned(array):
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % _ALIGNMENT :][: array.nbytes].view(array.dtype)
    copy[:] = array
    return copy


def run(suite, case):
    return launched(suite, case)[0]


def launched(suite, case, work=None):
    """The output, and what the launch says of itself."""
    arrays = _aligned(case.input_bytes()), _aligned(case.blank_output())
    buffers = [Buffer(array.ctypes.data, array.nbytes) for array in arrays]
    spans = [Span(buffer) for buffer in buffers]

    def find(address):
        return next((span for span in spans if 0 <= address - span.buffer.address < span.buffer.nbytes), None)

    result = launch(
        _module(suite, case.unit).kernel(case.symbol),
        Configuration(case.grid, case.block, case.shared_bytes, case.cooperative),
        struct.pack("2Q", *(buffer.address for buffer in buffers)),
        find=find,
        arch=ARCHS["sm_90"],
        work=work,
    )
    states = View(buffers[1], "uint8", 0, (buffers[1].nbytes,), (1,)).states()
    assert (states == DEFINED).all(), f"the output is taken for undefined: {buffers[1].origin}"
    return arrays[1], result
