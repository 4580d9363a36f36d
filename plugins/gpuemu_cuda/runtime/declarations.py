"""The runtime's constants, structures and error messages, read from the toolkit that compiled the caller."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from gpuemu_core.sdk.basics import BuildError
from gpuemu_cuda.toolchain import run_compiler, toolkit
from gpuemu_device.cache import cached

_ASK = """
import ctypes, json, os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = ""
describe = ctypes.CDLL(sys.argv[1]).cudaGetErrorString
describe.restype = ctypes.c_char_p
print(json.dumps({code: describe(int(code)).decode() for code in sys.argv[2:]}))
"""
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
def error_name(code: int) -> bytes:
    """The cache keeps the text alive for the C code that gets it, here and in `error_text`."""
    return enumeration("cudaError").get(code, "unrecognized error code").encode()


@functools.cache
def error_text(code: int) -> bytes:
    return _error_texts().get(str(code), "").encode() or error_name(code)


@functools.cache
def _error_texts() -> Mapping[str, str]:
    """Only NVIDIA's library has them. It starts the driver if there is one, so another process asks it."""
    tools = toolkit()
    with contextlib.suppress(BuildError, ValueError):
        library = min(tools.root.glob("lib*/**/libcudart.so*"))
        command = [sys.executable, "-I", "-c", _ASK, str(library), *map(str, enumeration("cudaError"))]
        return dict(
            json.loads(cached(str([*tools.identity, *command]), lambda: run_compiler(command).encode()))
        )
    return {}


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
