"""Compiles and links a program. Each source is cached by itself."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError, unknown
from gpuemu_cuda.builds import built
from gpuemu_cuda.nvcc_flags import split_flags
from gpuemu_cuda.runtime import host_memory, linking
from gpuemu_cuda.toolchain import compile_file, run_compiler, toolkit
from gpuemu_device.archs import Arch

_SHARES_MEMORY = re.compile(
    rb"cuda(MallocHost|HostAlloc|HostRegister|MallocManaged|RegisterManagedVar)|__managed__"
)


def build(source: Path, given: Sequence[str], arch: Arch) -> Path:
    """Returns a library that defines `main`."""
    flags, tools = split_flags(given, arch), toolkit()
    for path in (source, *flags.sources, *flags.objects):
        if not path.is_file():
            raise unknown("file", str(path), map(str, path.parent.glob(f"*{path.suffix}")))
        if path.suffix == ".so" and b".nv_fatbin" in path.read_bytes():
            raise UsageError(
                f"{path} was linked for a GPU, so its kernels cannot be checked; give its sources"
            )
    sources = {path.resolve(): path for path in (source, *flags.sources)}.values()
    objects = [*_objects_of(list(sources), flags.compile), *map(Path.absolute, flags.objects)]

    def link(folder: Path) -> list[Path]:
        if not re.search(r"^main T", run_compiler(["nm", "--portability", *objects]), re.M):
            raise UsageError(f"{source} has no main(); give the file that has it with --nvcc")
        # -Bsymbolic: the program's names mean its own things, as in an executable, and not Python's or libc's.
        command = [str(tools.gxx), "-shared", "-Wl,-Bsymbolic,-z,defs,--trace", *map(str, objects)]
        runtime = [*linking.runtime_flags(objects, folder), *linking.PYTHONS_SYMBOLS]
        said = run_compiler([*command, *runtime, *flags.link, "-o", folder / "program.so"])
        named = {f"lib{flag[2:]}.a" for flag in flags.link if flag.startswith("-l")}
        return [*objects, *(Path(line).absolute() for line in said.splitlines() if Path(line).name in named)]

    key = [*tools.identity, *linking.identity(), os.getcwd(), *map(str, objects), *flags.link]
    return built(key, link) / "program.so"


def _objects_of(sources: Sequence[Path], flags: Sequence[str]) -> list[Path]:
    """Checks slow host code down, so only a program that shares memory with the device gets them."""
    if not any(_SHARES_MEMORY.search(path.read_bytes()) for path in sources):
        objects = [_object_of(path, flags) for path in sources]
        if not any(_SHARES_MEMORY.search(path.read_bytes()) for path in objects):  # by way of a header
            return objects
    checked = [*flags, *(f"-Xcompiler={flag}" for flag in host_memory.COMPILE_FLAGS)]
    return [_object_of(path, checked) for path in sources]


def _object_of(source: Path, flags: Sequence[str]) -> Path:
    tools = toolkit()
    # A name that begins with a dash must not become a flag.
    command = [str(tools.nvcc), "-c", *flags, f"./{source}" if str(source).startswith("-") else str(source)]
    key = [*tools.identity, os.getcwd(), *command]
    return (
        built(key, lambda folder: [source.absolute(), *compile_file(command, folder / "unit.o")]) / "unit.o"
    )
