"""The runtime's constants, structures and error messages, read from the toolkit that compiled the caller."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Mapping
from typing import Any

from gpuemu_cuda.toolchain import toolkit

_SCALARS: dict[str, Any] = {
    "char": ctypes.c_char,
    "size_t": ctypes.c_size_t,
    "cudaUUID_t": ctypes.c_char * 16,
    "void*": ctypes.c_void_p,
    "long": ctypes.c_long,
}


@functools.cache
def _header() -> str:
    text = (toolkit().root / "include" / "driver_types.h").read_text(errors="replace")
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.S)


def _body(kind: str, name: str) -> str:
    return re.split(r"\}", re.split(rf"\b{kind}\s+__device_builtin__\s+{name}\s*\{{", _header())[1])[0]


@functools.cache
def enumeration(name: str) -> Mapping[int, str]:
    members = re.findall(r"(\w+)\s*=\s*(0x[0-9a-fA-F]+|\d+)", _body("enum", name))
    return {int(value, 0): member for member, value in reversed(members)}


@functools.cache
def error_code(name: str) -> int:
    return next(code for code, member in enumeration("cudaError").items() if member == name)


@functools.cache
def error_text(code: int, function: str = "cudaGetErrorString") -> bytes:
    """NVIDIA's own library answers this without a driver. The cache keeps the text alive for the caller."""
    for path in sorted(toolkit().root.glob("lib*/**/libcudart.so*"))[:1]:
        describe = getattr(ctypes.CDLL(str(path)), function)
        describe.restype = ctypes.c_char_p
        return bytes(describe(code))
    return enumeration("cudaError").get(code, "unrecognized error code").encode()


@functools.cache
def _structure(name: str) -> Any:
    fields = []
    for words, star, field, count in re.findall(
        r"(\w+)(\s*\*\s*|\s+)(\w+)(?:\[(\d+)\])?\s*;", _body("struct", name)
    ):
        scalar = _SCALARS.get(words + star.strip(), ctypes.c_int)
        fields.append((field, scalar * int(count) if count else scalar))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def fill(address: int, name: str, values: Mapping[str, Any]) -> None:
    """Writes a flat structure. Its other fields become zero, and fields that this toolkit lacks are left out."""
    kind = _structure(name)
    whole = kind(**{field: values[field] for field, _ in kind._fields_ if field in values})
    ctypes.memmove(address, ctypes.byref(whole), ctypes.sizeof(whole))
