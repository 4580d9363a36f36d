"""Stands behind `load` and `load_inline` of torch.utils.cpp_extension, which stay as they are.

A program may have imported those two by name, so what is replaced is the private function that they end in.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import shlex
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gpuemu_core.sdk.basics import UsageError, read_text
from gpuemu_cuda.extensions import failures
from gpuemu_cuda.extensions.lines import line_directive, located
from gpuemu_cuda.extensions.model import Extension, Source
from gpuemu_cuda.extensions.prebuilt import refuse_when_emulating
from gpuemu_device.patches import around
from gpuemu_device.recording import NOT_THE_USER, emulating, unsupported

_CUDA_SUFFIXES = (".cu", ".cuh")
_SOURCE_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".h")
_MOST_FILES, _LARGEST_FILE = 64, 1 << 20


class _Inline(threading.local):
    """What this thread's `load_inline` wrote. Another process may write its own to the same files."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}


_inline = _Inline()


@functools.cache
def take_over(builder: ModuleType) -> None:
    around(builder, "_maybe_write", _remember).apply()
    around(builder, "_jit_compile", functools.partial(_compile, builder)).apply()


def _remember(original: Callable[[str, str], None], filename: str, new_content: str) -> None:
    _inline.texts[filename] = new_content
    original(filename, new_content)


def _compile(builder: ModuleType, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    texts, _inline.texts = _inline.texts, {}
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    uses_cuda = given["with_cuda"] or any(str(path).endswith(_CUDA_SUFFIXES) for path in given["sources"])
    if not uses_cuda or (not emulating() and _has_gpu()):
        loaded = original(*args, **kwargs)
        if uses_cuda and isinstance(loaded, ModuleType):
            refuse_when_emulating(loaded)
        return loaded
    if given["is_standalone"]:
        raise unsupported("a standalone extension cannot be emulated; run a CUDA program with `gpuemu run`")
    from gpuemu_cuda.extensions.building import build
    from gpuemu_cuda.extensions.host_constants import host_constants
    from gpuemu_cuda.extensions.loading import load
    from gpuemu_cuda.runtime.api.coverage import describe_host_code

    with failures.attempting():
        extension = _extension(builder, given, texts)
        library = build(extension)
        describe_host_code(library, functools.partial(host_constants, extension))
        return load(library, extension.arch, given["is_python_module"])


def _has_gpu() -> bool:
    count = getattr(torch._C, "_cuda_getDeviceCount", None)
    return count is not None and count() > 0


def _extension(builder: ModuleType, given: Mapping[str, Any], texts: Mapping[str, str]) -> Extension:
    from gpuemu_device.torch_cuda.cuda_api import current_arch

    name = given["name"]
    if not re.fullmatch(r"[\w.+-]+", name):
        raise UsageError(f"{name!r} cannot name an extension; use letters, digits and underscores")
    sources = tuple(_source(path, texts) for path in given["sources"])
    if any(
        re.search(r"#\s*include\s*<torch/csrc/(stable|inductor/aoti_torch)/", each.text) for each in sources
    ):
        raise unsupported(f"{name} uses torch's stable ABI, which is not emulated")
    common = [f"-DTORCH_EXTENSION_NAME={name}"]
    common += [f"-I{os.path.abspath(str(path).strip())}" for path in given["extra_include_paths"] or ()]
    cxx, nvcc, link = (_words(given[f"extra_{kind}"]) for kind in ("cflags", "cuda_cflags", "ldflags"))
    standard = _default_standard(builder)
    if not any(flag.startswith(("-std=", "--std=")) for flag in nvcc):
        nvcc.append(standard)
    return Extension(
        name,
        sources,
        Path(given["build_directory"]).absolute(),
        (*common, standard, *cxx),
        (*common, *builder.COMMON_NVCC_FLAGS, *nvcc),
        tuple(link),
        current_arch(),
    )


def _words(flags: Sequence[str] | None) -> list[str]:
    """torch joins the flags with spaces, and a shell takes them apart again."""
    try:
        return shlex.split(" ".join(flags or ()))
    except ValueError as error:
        raise UsageError(f"cannot read the compiler flags {flags}: {error}") from None


def _default_standard(builder: ModuleType) -> str:
    text = inspect.getsource(builder._write_ninja_file_to_build_library)
    found = re.search(r"-std=c\+\+\d+", text)
    return found[0] if found else "-std=c++20"


def _source(name: str, texts: Mapping[str, str]) -> Source:
    path = Path(name).absolute()
    if name in texts:
        return Source(path, located(texts[name], path, _users_files()))
    return Source(path, line_directive(path, 1) + read_text(path).removeprefix("\ufeff") + "\n")


def _users_files() -> list[str]:
    """Where the strings may have been written: in the calling code, in what it imports, or in a file beside it."""
    frames = [
        frame
        for frame, _ in traceback.walk_stack(None)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in {*NOT_THE_USER, "gpuemu_cuda"}
    ]
    files = [Path(frame.f_code.co_filename).absolute() for frame in frames[:3]]
    for suffixes in (_SOURCE_SUFFIXES, (".py",)) if files and files[0].is_file() else ():
        beside = sorted(path for path in files[0].parent.iterdir() if path.suffix in suffixes)
        names = " ".join(map(str, (*frames[0].f_code.co_names, *frames[0].f_code.co_consts)))
        names += " ".join(frames[0].f_globals)
        files += [path for path in beside if path.stem in names][:_MOST_FILES]
    found = [path for path in dict.fromkeys(files) if path.is_file() and path.stat().st_size <= _LARGEST_FILE]
    return list(map(str, found))
