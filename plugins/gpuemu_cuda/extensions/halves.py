"""The fast way to compile a .cu file: its host half by g++, its device half by nvcc, joined in the assembly."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpuemu_cuda.extensions import headers
from gpuemu_cuda.extensions.model import Extension, Source, standard_in
from gpuemu_cuda.extensions.scanning import Unsure, masked
from gpuemu_cuda.extensions.splitting import split, with_device_headers
from gpuemu_cuda.nvcc_flags import split_flags
from gpuemu_cuda.toolchain import compile_file, run_compiler, toolkit
from gpuemu_ptx.syntax.names import demangle

_PLACEHOLDER = "gpuemu_this_kernel"
_FUNCTION = r"\n\t\.type\t([\w$.]+), [@%]function"
_ADDRESS = re.compile(r"^.*\bgpuemu_kernel_(\d+) = ([\w$]+);$", re.MULTILINE)
_VARIABLE = re.compile(r"^(?:\.\w+ )?\.(global|const) \.align \d+ \.\w+ ([\w$]+)", re.MULTILINE)
_CUDA_WORDS = re.compile(r"__global__|__device__|__constant__|__CUDACC__|<<<")

# nvcc's flags, less their dashes: those that g++ needs too, and those that cannot change what host code does.
_FOR_BOTH = re.compile(r"[DUI].+|std=.+")
_DEVICE_ONLY = re.compile(
    r"O\d|[Ggw]|l\w+|use_fast_math|generate-line-info|expt-[\w-]+|extended-lambda|extra-device-vectorization"
    r"|restrict|(ftz|fmad|prec-div|prec-sqrt|diag-suppress|threads)=.*"
)
_DEVICE_ONLY_WITH_VALUE = re.compile(
    r"(Xptxas|ptxas-options|Xfatbin|maxrregcount|gencode|generate-code|arch|gpu-architecture|code|threads|t)(=.*)?"
)
_HARMLESS_ON_HOST = re.compile(r"(-(O\w*|fPIC|W[\w=-]+|funroll-loops),?)+")


def compile_halves(extension: Extension, source: Source, before: str, product: Path) -> list[Path]:
    """`before` is C++ that goes in front of the host half. Returns the files that were read."""
    if not re.search(r'#\s*include\s*[<"](torch|ATen|c10)/', source.text):
        raise Unsure("it includes nothing of torch's")
    beside = (source.path.parent / name for name in re.findall(r'#\s*include\s*"(.+?)"', source.text))
    _require_plain(path for path in beside if path.is_file())
    halves = split(source.text)
    flags = [*host_flags(extension.nvcc_flags), f"-I{source.path.parent}"]
    standard = standard_in(extension.nvcc_flags)
    host, device, assembly, ptx = (product.with_suffix(suffix) for suffix in (".cpp", ".cu", ".s", ".ptx"))
    try:
        host.write_text(before + halves.host, encoding="utf-8")
        command = [*headers.gxx(standard), *flags, *headers.parts_for(masked(before + halves.host))]
        command += ["-S", "-fverbose-asm", *headers.precompiled(standard), str(host)]
        read = compile_file(command, assembly, cwd=extension.folder)
        _require_plain(path for path in read if path != host and headers.is_users(path))
        code, kernels = _with_kernels_named(assembly.read_text(encoding="latin-1"))

        device.write_text(with_device_headers(halves.device + _addresses_of(kernels)), encoding="utf-8")
        command = [str(toolkit().nvcc), "-ptx", *split_flags(extension.nvcc_flags, extension.arch).compile]
        command += [f"-I{source.path.parent}", *headers.search_flags(), str(device)]
        read += compile_file(command, ptx, cwd=extension.folder)
        text = ptx.read_text(encoding="latin-1")
        entries = {kernels[int(index)]: entry for index, entry in _ADDRESS.findall(text)}
        if len(set(entries.values())) != len(kernels):
            raise Unsure("the halves disagree on the kernels")
        text = _ADDRESS.sub("", text)
        ptx.write_text(text, encoding="latin-1")
        # What ptxas rejects, such as too much shared memory, would never reach a GPU.
        target = re.findall(r"\.target\s+(\w+)", text)[0]
        run_compiler([toolkit().nvcc.with_name("ptxas"), f"-arch={target}", ptx, "-o", os.devnull])

        rows = [
            *((host_name, entry, 0, False) for host_name, entry in entries.items()),
            *_variables(code, text),
        ]
        assembly.write_text(_with_lines(code, kernels) + _table(rows, ptx.name), encoding="latin-1")
        run_compiler([toolkit().gxx, "-c", assembly, "-o", product], cwd=product.parent)
    finally:
        for path in (host, device, assembly):
            path.unlink(missing_ok=True)
    return read


def _require_plain(included: Iterable[Path]) -> None:
    for path in included:
        if _CUDA_WORDS.search(path.read_text(errors="replace")):
            raise Unsure(f"{path} has CUDA in it")


def host_flags(flags: Sequence[str]) -> Iterator[str]:
    rest = iter(flags)
    for flag in rest:
        name = flag.lstrip("-") if flag.startswith("-") else ""
        option, _, value = name.partition("=")
        if _FOR_BOTH.fullmatch(name):
            yield f"-{name}"
        elif name in ("D", "U", "I", "isystem"):
            yield from (flag, next(rest, ""))
        elif option in ("Xcompiler", "compiler-options"):
            if not _HARMLESS_ON_HOST.fullmatch(value or next(rest, "")):
                raise Unsure(f"{flag} may change the host code")
        elif _DEVICE_ONLY_WITH_VALUE.fullmatch(name):
            _ = value or next(rest, "")
        elif not _DEVICE_ONLY.fullmatch(name):
            raise Unsure(f"{flag} may change the host code")


def _with_kernels_named(assembly: str) -> tuple[str, list[str]]:
    """g++ has instantiated the kernels that host code names. Each gets its own address for the placeholder."""
    *pieces, last = assembly.split(_PLACEHOLDER)
    kernels: list[str] = []
    for piece in pieces:
        begins = re.match(_FUNCTION, piece[piece.rfind("\n\t.type\t") :])
        if not (begins or kernels):
            raise Unsure("a kernel's stub is in no function")
        kernels.append(begins[1] if begins else kernels[-1])
    return "".join(map(str.__add__, pieces, kernels)) + last, list(dict.fromkeys(kernels))


def _with_lines(assembly: str, kernels: Sequence[str]) -> str:
    """Makes a line table of g++'s comments, for findings in host code. With -g1 it takes twice as long."""
    numbers = {"??": 1}
    is_users = functools.cache(lambda file: headers.is_users(Path(file)))
    in_stub, has_line = False, False

    def replace(found: re.Match[str]) -> str:
        nonlocal in_stub, has_line
        function, file, line = found.groups()
        if function:
            in_stub, has_line = function in kernels, True
            return found[0]
        had_line, has_line = has_line, not in_stub and is_users(file)
        if has_line:
            return f"\n.loc {numbers.setdefault(file, len(numbers) + 1)} {line}"
        return "\n.loc 1 1" * had_line

    body = re.sub(rf"{_FUNCTION}|\n[#/]+ ([^\n\"\\]+?):(\d+): .*", replace, assembly)
    return "".join(f'.file {number} "{file}"\n' for file, number in numbers.items()) + body


def _addresses_of(kernels: Sequence[str]) -> str:
    """Device code that instantiates the same kernels, and leaves in the PTX what they are called there."""
    lines = ['\n#line 1 "gpuemu"']
    for index, kernel in enumerate(kernels):
        signature = demangle(kernel).replace("(anonymous namespace)::", "")
        at, depth = len(signature), 0
        while signature.endswith(")") and (at == len(signature) or depth):
            at -= 1
            depth += {")": 1, "(": -1}.get(signature[at], 0)
        name, parameters = signature[:at], signature[at:]
        cast = f"static_cast<void (*){parameters}>" if parameters else ""
        lines.append(f"__device__ void* gpuemu_kernel_{index} = (void*){cast}(&::{name});")
    return "\n".join(lines) + "\n"


def _variables(assembly: str, ptx: str) -> Iterator[tuple[str, str, int, bool]]:
    """The host's shadow of each `__device__` and `__constant__` variable, by which host code names it."""
    for space, name in _VARIABLE.findall(ptx):
        spellings = "|".join(map(re.escape, (name, f"_ZL{len(name)}{name}")))
        if shadow := re.search(rf"\.size\s+({spellings}), (\d+)\n", assembly):
            yield shadow[1], name, int(shadow[2]), space == "const"


def _table(rows: Sequence[tuple[str, str, int, bool]], ptx_file: str) -> str:
    """What gpuemu/host_half.h declares. The labels stay local, since each .cu file has its own."""
    lines = ["", '.section .data.gpuemu,"aw"', ".balign 8", "gpuemu_symbols:"]
    for index, (shadow, _, size, constant) in enumerate(rows):
        lines.append(f".quad {shadow}, .Lgpuemu_name_{index}, {size}, {int(constant)}")
    lines.append(".quad 0, 0, 0, 0")
    lines += [f'.Lgpuemu_name_{index}: .asciz "{row[1]}"' for index, row in enumerate(rows)]
    return "\n".join([*lines, ".balign 8", f'gpuemu_ptx: .incbin "{ptx_file}"', ".byte 0", ""])
