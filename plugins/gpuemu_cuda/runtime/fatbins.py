"""Takes the PTX out of what nvcc embeds in an object."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass

from gpuemu_core.sdk.basics import Unsupported

_WRAPPER = struct.Struct("<IIQ")  # magic, version, data
_HEADER = struct.Struct("<IHHQ")  # magic, version, its own size, the entries' size
# kind, its own size, the payload's size, compressed size, where the options are described, architecture
_ENTRY = struct.Struct("<H2xIQII4xI")
_MAGIC = 0xBA55ED50
_PTX = 1


@dataclass(frozen=True)
class Image:
    text: str
    options: tuple[str, ...] = ()  # for ptxas


def image_in(wrapper: int) -> Image:
    """The PTX for the oldest architecture. The wrapper may also point at plain PTX."""
    _, _, data = _read(_WRAPPER, wrapper)
    magic, _, skip, size = _read(_HEADER, data)
    if magic != _MAGIC:
        return Image(ctypes.string_at(data).decode(errors="replace"))
    found, entry = {}, data + skip
    while entry < data + skip + size:
        kind, header, payload, compressed, described, architecture = _read(_ENTRY, entry)
        if kind == _PTX and not compressed:
            text = ctypes.string_at(entry + header, payload).partition(b"\0")[0]
            start, length = _read(struct.Struct("<II"), entry + described) if described else (0, 0)
            options = ctypes.string_at(entry + start, length).decode(errors="replace").split()
            found[architecture] = Image(text.decode(errors="replace"), tuple(options))
        entry += max(header + payload, _ENTRY.size)
    if not found:
        raise Unsupported(
            "this code was built for a GPU, and holds no PTX that gpuemu can read; give gpuemu its source, "
            "or build it with: nvcc -arch=compute_90 --no-compress -lineinfo -Xcompiler -fPIC"
        )
    return found[min(found)]


def _read(layout: struct.Struct, address: int) -> tuple[int, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))
