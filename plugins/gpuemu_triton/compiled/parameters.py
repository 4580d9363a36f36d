"""A launch's arguments as the bytes that a compiled kernel receives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_device.buffers import View
from gpuemu_device.formats import numpy_dtype
from gpuemu_ptx.engine import tensor_maps
from gpuemu_triton.compiled.compiler import Compiled, TensorMap
from gpuemu_triton.engine.launch import Descriptor
from gpuemu_triton.signatures import DESCRIPTOR_FLAGS, passed_arguments

_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32", "fp64": "float64"}
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}  # where the driver numbers a type otherwise than `tensormap.replace`
_TF32 = 11


def address_of(view: View) -> int:
    return view.buffer.address + view.offset * view.itemsize


def named_values(source: Any, arguments: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
    """The name, Triton's type and the value of each argument that is passed at run time."""
    for name, path, type in passed_arguments(source):
        value: Any = arguments
        for index in path:
            value = value[index]
        yield name, type, value


def named_views(source: Any, arguments: Sequence[Any]) -> Iterator[tuple[str, View]]:
    for name, _, value in named_values(source, arguments):
        if isinstance(view := value.base if isinstance(value, Descriptor) else value, View):
            yield name, view


def packed(compiled: Compiled, source: Any, arguments: Sequence[Any], scratch: int) -> bytes:
    """`scratch` is the address of the memory in which the kernel builds its descriptors."""
    maps = iter(compiled.tensordesc_meta or ())
    parts: list[int | bytes] = []
    for name, type, value in named_values(source, arguments):
        if isinstance(value, Descriptor):
            parts += _descriptor(name, value, next(maps, None))
        elif type in _FLOATS:
            with np.errstate(over="ignore"):
                parts.append(np.array(float(value)).astype(numpy_dtype(_FLOATS[type])).tobytes())
        else:
            parts.append(address_of(value) if isinstance(value, View) else int(value or 0))
    kernel = compiled.kernel
    block = bytearray(kernel.parameter_bytes)
    for (offset, size), part in zip(kernel.parameters, [*parts, scratch, 0], strict=True):
        content = part if isinstance(part, bytes) else (part % (1 << 8 * size)).to_bytes(size, "little")
        block[offset : offset + len(content)] = content
    return bytes(block)


def _descriptor(name: str, value: Descriptor, form: TensorMap | None) -> list[int | bytes]:
    address, layout = address_of(value.base), [*value.shape, *value.strides]
    if form is None:  # before sm_90
        flags = value.padding == "nan", value.round_f32_to_tf32
        return [address, *layout, *flags[:DESCRIPTOR_FLAGS], *layout]
    if form.is_im2col:
        raise Unsupported(f"{name} is an im2col descriptor, which the emulator cannot run")
    try:
        encoded = tensor_maps.encode(
            address,
            _TF32 if value.round_f32_to_tf32 else _DRIVER_TYPES.get(form.elem_type, form.elem_type),
            value.shape[::-1],
            [stride * form.elem_size for stride in value.strides[-2::-1]],
            form.block_size[::-1],
            swizzle=form.swizzle,
            fill=int(value.padding == "nan"),
        )
    except ValueError as error:
        raise RuntimeError(
            f"Triton Error [CUDA]: invalid argument (the descriptor {name}: {error})"
        ) from None
    return [encoded, *layout]
