"""Compiles and links an extension for the emulator. Each object, and the library, is cached by content."""

from __future__ import annotations

import ctypes
import logging
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_cuda.builds import built, file_digest
from gpuemu_cuda.extensions import headers
from gpuemu_cuda.extensions.halves import compile_halves
from gpuemu_cuda.extensions.model import Extension, Source, standard_in
from gpuemu_cuda.extensions.scanning import Unsure, masked
from gpuemu_cuda.extensions.splitting import only_declares
from gpuemu_cuda.nvcc_flags import split_flags
from gpuemu_cuda.runtime import host_memory, linking
from gpuemu_cuda.toolchain import CompileError, compile_file, run_compiler, toolkit
from gpuemu_ptx.syntax.names import demangle

_LOG = logging.getLogger(__name__)
_MAKERS = ("building.py", "halves.py", "scanning.py", "splitting.py")
# Host code is not optimised, since that is most of a build's time and would void the precompiled header.
_OPTIMISING = re.compile(r"-O[0-3sg]?|-g\d?")
_UNKNOWN = re.compile(r"undefined|declared|member|incomplete|name a type|namespace|template")
_MAY_BE_IN_TORCH = re.compile(
    r"\b(torch|at|c10|std|py|pybind11)\b(?!::cuda)|\b(TORCH_|AT_|PYBIND11_|THP|RECORD_|Py)|incomplete|followed by"
)
_TORCHS_CUDA = re.compile(r"\b(at|c10)::.*(cuda|cudnn)", re.IGNORECASE)
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python")
_REAL_CUDA = re.compile(r"-l(c10_cuda|torch_cuda|torch)")


def build(extension: Extension) -> Path:
    """The shared library."""
    identity = [*headers.identity(), *(file_digest(Path(__file__).with_name(name)) for name in _MAKERS)]
    key = [*identity, repr((extension.cxx_flags, extension.nvcc_flags, extension.arch.name))]
    key.append(str(extension.folder))
    folders = [built([*key, repr(unit)], partial(_compile, extension, unit)) for unit in _units(extension)]
    folders.append(_support(standard_in(extension.cxx_flags)))
    objects = [path for folder in folders for path in sorted(folder.glob("*.o"))]
    given = [flag for flag in extension.link_flags if not _REAL_CUDA.fullmatch(flag)]
    flags = [flag for flag in given if not flag.startswith("-l")]
    flags += split_flags([flag for flag in given if flag.startswith("-l")], extension.arch).link
    name = f"{extension.name}.so"

    def link(folder: Path) -> Iterable[Path]:
        # libtorch has its own copies of the inline functions that were patched. Ours must win.
        command = [str(toolkit().gxx), "-shared", "-Wl,-Bsymbolic-functions", *map(str, objects)]
        command += [*linking.runtime_flags(objects, folder), *flags]
        command += [f"-L{headers.TORCH / 'lib'}", *_LIBRARIES]
        run_compiler([*command, "-o", folder / name], cwd=extension.folder)
        _refuse_real_cuda(folder / name)
        return [path for flag in flags if (path := extension.folder / flag).is_file()]

    return built([*identity, *linking.identity(), *map(str, objects), *flags, name], link) / name


def _refuse_real_cuda(library: Path) -> None:
    """The CUDA build of torch would supply these functions, and they would use the real GPU."""
    supplied = ctypes.CDLL(str(headers.TORCH / "lib" / "libtorch_cpu.so"))
    for symbol in re.findall(
        r"^(_Z\w+) U", run_compiler(["nm", "-D", "--portability", library]), re.MULTILINE
    ):
        name = demangle(symbol).partition("(")[0]
        if _TORCHS_CUDA.search(name) and not hasattr(supplied, symbol):
            raise Unsupported(
                f"{library.stem} calls {name}, a part of torch's CUDA library that is not emulated"
            )


def _units(extension: Extension) -> list[tuple[Source, ...]]:
    """Most of g++'s time goes on torch's templates, so mere bindings are compiled with the kernels' file."""
    match extension.sources:
        case (bindings, cuda) if (
            cuda.is_cuda
            and not bindings.is_cuda
            and bindings.path.parent == cuda.path.parent
            and only_declares(bindings.text)
            and all(
                flag in extension.nvcc_flags or _OPTIMISING.fullmatch(flag) for flag in extension.cxx_flags
            )
        ):
            return [(bindings, cuda)]
    return [(source,) for source in extension.sources]


def _compile(extension: Extension, unit: tuple[Source, ...], folder: Path) -> list[Path]:
    *bindings, last = unit
    if last.is_cuda:
        try:
            read = compile_halves(
                extension, last, "".join(each.text for each in bindings), folder / "halves.o"
            )
        except (Unsure, CompileError) as reason:
            _LOG.info("%s is compiled whole by nvcc: %s", last.path.name, reason)
        else:
            return [path for path in read if not headers.is_installed(path)]
    read = [path for source in unit for path in _compile_whole(extension, source, folder)]
    return [path for path in read if not headers.is_installed(path)]


def _compile_whole(extension: Extension, source: Source, folder: Path) -> list[Path]:
    path = folder / f"whole{'.cu' if source.is_cuda else '.cpp'}"
    path.write_text(source.text, encoding="utf-8")
    if source.is_cuda:
        flags = split_flags(extension.nvcc_flags, extension.arch).compile
        command = [str(toolkit().nvcc), *(flag for flag in flags if not re.fullmatch(r"-O\d", flag))]
        # Machine code too, for the errors that only ptxas finds.
        command += [flag.replace("code=compute", "code=sm") for flag in flags if flag.startswith("-gencode=")]
        command += [*headers.search_flags(), *(f"-Xcompiler={flag}" for flag in host_memory.COMPILE_FLAGS)]
    else:
        standard = standard_in(extension.cxx_flags)
        command = headers.gxx(standard)
        command += [flag for flag in extension.cxx_flags if not _OPTIMISING.fullmatch(flag)]
        if re.match(r"(#line.*|\s)*#include <torch/extension\.h>", masked(source.text)):
            command += headers.precompiled(standard)
    command += ["-c", f"-I{source.path.parent}", str(path)]
    product = folder / f"{path.name}.o"
    return _with_enough_headers(
        source, lambda parts: compile_file([*command, *parts], product, cwd=extension.folder)
    )


def _with_enough_headers(source: Source, compile_with: Callable[[list[str]], list[Path]]) -> list[Path]:
    """All of torch/extension.h takes minutes and gigabytes, and is read only if less will not do."""
    parts = headers.parts_for(masked(source.text))
    try:
        return compile_with(parts)
    except CompileError as error:
        said = str(error).partition("error")[2]
        opens_torch = re.search(r"using\s+namespace\s+(torch|at|c10)\b", source.text)
        may_lack_a_header = _UNKNOWN.search(said) and (opens_torch or _MAY_BE_IN_TORCH.search(said))
        if headers.WHOLE_TORCH in parts or not may_lack_a_header:
            raise
    return compile_with([*parts, headers.WHOLE_TORCH])


def _support(standard: str) -> Path:
    def make(folder: Path) -> list[Path]:
        command = [*headers.gxx(standard), *headers.precompiled(standard), "-c"]
        run_compiler([*command, headers.NATIVE / "support.cpp", "-o", folder / "support.o"])
        return []

    own = (headers.NATIVE / name for name in ("support.cpp", "gpuemu/device.h"))
    return built([*headers.gxx(standard), *map(file_digest, own)], make)
