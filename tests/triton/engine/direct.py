"""Launches kernels straight on the engine, with CPU tensors and none of the host side."""

import weakref

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from gpuemu_device.buffers import Buffer, View
from gpuemu_triton.engine.launch import Descriptor, launch
from gpuemu_triton.frontend import compile_program

TARGET = GPUTarget("cuda", 90, 32)
_buffers = weakref.WeakKeyDictionary()
_programs = {}


def empty(*shape, dtype=torch.float32):
    tensor = torch.zeros(*shape, dtype=dtype)
    storage = tensor.untyped_storage()
    _buffers[storage] = Buffer(storage.data_ptr(), storage.nbytes(), written=False)
    return tensor


def view(tensor):
    storage = tensor.untyped_storage()
    buffer = _buffers.setdefault(storage, Buffer(storage.data_ptr(), storage.nbytes()))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(buffer, dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _resolve(address):
    return next((b for b in list(_buffers.values()) if 0 <= address - b.address < b.nbytes), None)


def _argument(value):
    if isinstance(value, TensorDescriptor):
        return Descriptor(view(value.base), tuple(value.shape), tuple(value.strides), value.padding)
    if isinstance(value, tuple):
        return tuple(map(_argument, value))
    return view(value) if isinstance(value, torch.Tensor) else value


def _bind(kernel, args, kwargs):
    named = {name: kwargs.pop(name) for name in kernel.arg_names if name in kwargs}
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    return bound.arguments


def _is_specialised(value):
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return type(number) is int and number % 16 == 0


def program(kernel, *args, arch=90, **kwargs):
    values = _bind(kernel, args, kwargs)
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(v) for name, v in values.items()}
    options = {"enable_fp_fusion": True, **kwargs}
    attributes = {
        (at,): [["tt.divisibility", 16]] for at, v in enumerate(values.values()) if _is_specialised(v)
    }
    key = (kernel, repr((signature, constants, attributes, options, arch)))
    if key not in _programs:
        source = ASTSource(kernel, signature, constants, attributes)
        _programs[key] = compile_program(source, GPUTarget("cuda", arch, 32), options)
    return _programs[key]


def run(kernel, grid, *args, exact=False, timeout=20.0, **kwargs):
    assert isinstance(kernel, triton.JITFunction)
    compiled = program(kernel, *args, **kwargs)
    arguments = [_argument(value) for value in _bind(kernel, args, kwargs).values()]
    grid = (grid,) if isinstance(grid, int) else grid
    return launch(compiled, grid, arguments, exact=exact, timeout=timeout, resolve=_resolve)
