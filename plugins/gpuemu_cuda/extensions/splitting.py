"""Splits a .cu file by its text, so that g++ can use a precompiled header and nvcc need not read torch's.

Each half only loses what it may not call, and keeps its lines. A wrong guess therefore leaves a name
undeclared, and the build goes to nvcc. What could go wrong in silence raises `Unsure` instead.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpuemu_cuda.extensions.scanning import (
    DIRECTIVE,
    Declaration,
    Unsure,
    closing,
    declarations,
    masked,
)

_Edit = tuple[int, int, str]

_FOR_NVCC = re.compile(
    r"\b(__CUDACC\w*|__NVCC\w*|__CUDA_ARCH_LIST__|__COUNTER__|__has_include|__managed__|thrust|_Pragma|NDEBUG)\b"
    r"|\bdefined\s*\(?\s*(AT|C10|TORCH)_|#\s*ifn?def\s+(AT|C10|TORCH)_|\b(AT|C10|TORCH)_\w*VERSION"
)
_HOST_NAMES = re.compile(
    r"\b(Tensor|TensorOptions|autograd|py|pybind11|cublas\w*|cudnn\w*|CUDAStream|indexing|nn)\b"
    r"|\b(at|c10)::cuda\b|\bstd::(vector|string|map|unordered_map|mutex|unique_ptr|shared_ptr|function)\b"
)
_TORCH_HEADER = re.compile(r'[<"](torch/|ATen/|c10/|pybind11/|Python\.h|cublas|cudnn)')
_DEVICE_SAFE_HEADER = re.compile(
    r"\.cuh|ATen/native/|c10/(util|macros)/|CUDAMathCompat|AccumulateType|OpMathType|NumericUtils|KernelUtils|headeronly/"
)
_DEVICE_HEADER = re.compile(
    r'[<"](cub/|cooperative_groups|mma\.h|cuda_pipeline|cuda_awbarrier|cuda/(pipeline|barrier)|curand_kernel'
    r"|sm_\d+_|device_(atomic_)?functions|ATen/[\w/]+\.cuh|THC/THCAtomics|c10/cuda/CUDAMathCompat)"
)
_HALVES = re.compile(r"half|bfloat", re.IGNORECASE)
_NEEDS = {
    "GPUEMU_NEEDS_HALVES": _HALVES,
    "GPUEMU_NEEDS_STD": re.compile(r"\bstd\b"),
    "GPUEMU_NEEDS_TORCH": re.compile(
        r"\b(at|c10|torch)::|\bnamespace\s+(at|c10|torch)\b|\b(C10|CUDA_KERNEL)_"
    ),
}


@dataclass(frozen=True)
class Halves:
    host: str
    device: str


def split(text: str) -> Halves:
    code = masked(text)
    if found := _FOR_NVCC.search(code):
        raise Unsure(f"it uses {found[0]}")
    macros = _macros(code)
    host: list[_Edit] = []
    device: list[_Edit] = []
    for each in declarations(text):
        on_host, on_device = _treatment(each, code, macros)
        if on_host is not True:
            start = each.body if on_host and each.body else each.start
            host.append((start, each.end, _without(text, code, start, each.end, on_host or "")))
        if not on_device:
            device.append((each.start, each.end, _without(text, code, each.start, each.end)))
    for found in DIRECTIVE.finditer(code):
        line = text[found.start() : found.end()]
        # A comment may begin on the line and end on another, so the line stays.
        dropped = (found.start(), found.start() + line.find("#") + 1, f"#define GPUEMU_{found.start()} ")
        if found[1] == "include" and _DEVICE_HEADER.search(line):
            host.append(dropped)
        if found[1] == "include" and _TORCH_HEADER.search(line) and not _DEVICE_SAFE_HEADER.search(line):
            device.append(dropped)
    halves = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n" * bool(_HALVES.search(code))
    host_text = _with_plain_launches(_edited(text, host))
    return Halves(f"#include <gpuemu/host_half.h>\n{halves}{host_text}", _edited(text, device))


def with_device_headers(device: str) -> str:
    code = DIRECTIVE.sub(
        lambda found: "" if re.search(r"_CHECK|AT_|<<<", found[0]) else found[0], masked(device)
    )
    needs = "".join(f"#define {macro}\n" for macro, pattern in _NEEDS.items() if pattern.search(code))
    return f"{needs}#include <gpuemu/device_half.h>\n{device}"


def only_declares(text: str) -> bool:
    """Whether this C++ is prototypes and bindings, which mean the same in front of another file."""
    code = masked(text)
    if found := re.search(r"\bPYBIND11_MODULE\s*\([^()]*\)\s*\{", code):
        code = code[: found.start()] + code[closing(code, found.end() - 1) :]
    return not re.search(
        r"[{=]|#\s*(?!\s|include|line)|\b(using|typedef|static|inline|extern|template)\b", code
    )


def _macros(code: str) -> dict[str, set[str]]:
    """The words that each macro may expand to."""
    macros: dict[str, set[str]] = {
        "C10_DEVICE": {"__device__"},
        "C10_HOST_DEVICE": {"__host__", "__device__"},
    }
    for found in DIRECTIVE.finditer(code):
        if found[1] == "define":
            _, name, *body = [*re.findall(r"\w+", found[0]), ""]
            macros.setdefault(name, set()).update(body)
    for _ in macros:
        for words in macros.values():
            words.update(*(macros[word] for word in words & macros.keys()))
    if any("__global__" in words for words in macros.values()):
        raise Unsure("a macro declares a kernel")
    return macros


def _treatment(each: Declaration, code: str, macros: dict[str, set[str]]) -> tuple[bool | str, bool]:
    """Whether the host and the device keep the declaration. A string is its new body."""

    def words_in(part: str) -> set[str]:
        words = set(re.findall(r"\w+", part))
        return words.union(*(macros[word] for word in words & macros.keys()))

    whole = code[each.start : each.end]
    if (called := re.match(r"(\w+)\s*\(", each.head)) and called[1] in macros:
        raise Unsure("a macro declares something")
    words = words_in(each.head)
    if each.parameters is not None and "__global__" in words:
        return each.body is None or _stub(each.parameters), True
    if each.parameters is not None and "__device__" in words:
        return "__host__" in words or "constexpr" in words, True
    if each.parameters is not None:
        if words_in(whole) & {"__device__", "__global__"}:
            raise Unsure("host code has device code in it")
        return True, "constexpr" in words and not _HOST_NAMES.search(whole)
    if "__global__" in words:
        raise Unsure("a kernel is declared in an unusual way")
    if "__shared__" in words:
        return False, True
    is_variable = words & {"__device__", "__constant__"} and not re.match(r"struct|class|union", each.head)
    if is_variable and (each.anonymous or "static" in words) and not words & {"const", "constexpr"}:
        raise Unsure("the optimiser could take a static variable for one that nobody writes")
    return True, bool(words & {"__device__", "__constant__"}) or not _HOST_NAMES.search(whole)


def _stub(parameters: str) -> str:
    """The body of a kernel on the host."""
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)|\[[^][]*\]|\{[^{}]*\}", " ", parameters)) != parameters:
        parameters = shorter
    names = []
    for parameter in parameters.split(",") if parameters.strip() not in ("", "void") else ():
        name = re.search(r"(\.\.\.)?\s*(\w+)\s*$", parameter.partition("=")[0])
        if name is None:
            raise Unsure("a kernel's parameter has no name")
        names.append(f", {name[2]}{name[1] or ''}")
    return f"{{ ::gpuemu::launch(&::gpuemu::gpuemu_this_kernel{''.join(names)}); }}"


def _without(text: str, code: str, start: int, end: int, instead: str = "") -> str:
    """The directives stay, since the rest of the file may need them."""
    kept = []
    for found in DIRECTIVE.finditer(code, start, end):
        if found[1] == "include":
            raise Unsure("a declaration includes a file")
        if found[1] != "pragma":
            line = text[found.start() : found.end()]
            if "/*" in line or "*/" in line:
                raise Unsure("a comment crosses a directive")
            kept.append((found.start() - start, found.end() - start, line))
    return instead + _edited(re.sub(r"[^\n]", " ", text[start:end]), kept)


def _edited(text: str, edits: Iterable[_Edit]) -> str:
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


def _with_plain_launches(text: str) -> str:
    """`kernel<<<grid, block>>>(x)` as nvcc writes it for the host."""
    code, edits = masked(text), []
    for found in re.finditer(r"<<<(.*?)>>>(?=[\s\\]*\()", code, re.DOTALL):
        start = _callee(code, found.start())
        callee, configuration = text[start : found.start()], text[found.start(1) : found.end(1)]
        if "<<<" in found[1] or "#line" in callee + configuration or code[start - 1] in ".>":
            raise Unsure("a launch is written in an unusual way")
        edits.append(
            (start, found.end(), f"__cudaPushCallConfiguration({configuration}) ? (void)0 : {callee}")
        )
    return _edited(text, edits)


def _callee(code: str, end: int) -> int:
    """Where the expression begins that ends here."""
    at = len(code[:end].rstrip(" \t\n\\"))
    if (closer := code[at - 1]) in ">)]":
        opener, depth = "<(["[">)]".index(closer)], 0
        while at := at - 1:
            depth += (code[at] == closer) - (code[at] == opener)
            if not depth:
                break
        if closer == ")":
            return at
    line = code.rfind("\n", 0, len(code[:at].rstrip())) + 1
    name = re.compile(r"(::)?\w+((::|\s*##\s*)\w+)*\s*$").search(code, line, at)
    if name is None:
        raise Unsure("a launch names no kernel")
    return name.start()
