"""Refuses CUDA code that was compiled for a real GPU, where it would otherwise fail in obscure ways."""

from __future__ import annotations

import functools
import inspect
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any

import torch

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating, unsupported
from gpuemu_device.torch_cuda import native_operators
from gpuemu_device.torch_cuda.storage import on_device, tensors_in, unobserved

_CUDA_LIBRARY = re.compile(r"lib(c10_cuda|torch_cuda|cudart|cuda|cublas)\.so")
_SECTION = struct.Struct("<I20xQQ")  # of a 64-bit ELF file: where its name is, its offset and its size
_TORCH = os.path.dirname(torch.__file__) + os.sep
_waiting: list[ModuleType] = []
_seen: set[str] = set()


def patches() -> list[Patch]:
    return [
        around(ExtensionFileLoader, "create_module", _create_module),
        around(ExtensionFileLoader, "exec_module", _exec_module),
        around(type(torch.ops), "load_library", _load_library),
    ]


def refuse_when_emulating(module: ModuleType) -> None:
    """It is left alone until a session emulates."""
    _waiting.append(module)


def notice_imports() -> None:
    if len(_seen) != len(sys.modules):
        names = set(sys.modules.copy())
        for module in map(sys.modules.get, names - _seen):
            if type(module) is ModuleType and _is_prebuilt(vars(module).get("__file__")):
                _waiting.append(module)
        _seen.clear()
        _seen.update(names)
    while _waiting:
        _refuse_calls(_waiting.pop())


def _refuse_calls(module: ModuleType) -> None:
    """Importing stays allowed: many packages have such a part, and never call it."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if emulating():
            with unobserved():
                if any(map(on_device, tensors_in((*args, *kwargs.values())))):
                    raise unsupported(f"{module.__name__}.{original.__name__} {native_operators.PREBUILT}")
        return original(*args, **kwargs)

    for name, member in list(vars(module).items()):
        if inspect.isbuiltin(member):
            around(module, name, call).apply()


@contextmanager
def _opening(path: str | None) -> Iterator[None]:
    if not (emulating() and _is_prebuilt(path)):
        yield
        return
    try:
        with native_operators.refusing():
            yield
    except (ImportError, OSError) as error:
        if not _CUDA_LIBRARY.search(f"{error} {error.__cause__}"):
            raise
        # Of the same class, since the code may do without the library.
        raise type(error)(f"{path} {native_operators.PREBUILT} ({error.__cause__ or error})") from None


def _create_module(original: Callable[..., Any], loader: Any, spec: ModuleSpec) -> Any:
    with _opening(spec.origin):
        return original(loader, spec)


def _exec_module(original: Callable[..., None], loader: Any, module: ModuleType) -> None:
    original(loader, module)
    if emulating() and _is_prebuilt(loader.path):
        _refuse_calls(module)


def _load_library(original: Callable[..., None], operators: Any, path: Any) -> None:
    with _opening(os.fspath(path)):
        original(operators, path)


@functools.cache
def _is_prebuilt(path: object) -> bool:
    """Whether this is a library with kernels in it that links to torch, and not to our runtime."""
    if not isinstance(path, str) or ".so" not in os.path.basename(path) or path.startswith(_TORCH):
        return False
    with (
        suppress(OSError, ValueError, OverflowError, IndexError, KeyError, struct.error),
        open(path, "rb") as file,
    ):

        def read(offset: int, size: int) -> bytes:
            return os.pread(file.fileno(), min(size, 1 << 26), offset)

        table, size, count, of_names = struct.unpack("<40xQ10xHHH", read(0, 64))
        rows = [_SECTION.unpack(read(table + index * size, _SECTION.size)) for index in range(count)]
        names = read(*rows[of_names][1:])
        sections = {names[at : names.index(0, at)]: place for at, *place in rows}
        if b".nv_fatbin" in sections and b".gpuemu" not in sections:
            return bool(re.search(rb"lib(c10|torch)\w*\.so", read(*sections[b".dynstr"])))
    return False
