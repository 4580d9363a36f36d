"""PTX and CUDA C++: inputs that are compiled here."""

from __future__ import annotations

import functools
import os
import re
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError, read_text, remark
from gpuemu_core.sdk.kernels import DEFAULT_ARCH
from gpuemu_lint import tools
from gpuemu_lint.architectures import capability, chip
from gpuemu_lint.cache import Built
from gpuemu_lint.inputs.job import Job, WrongArchitecture, read_binary
from gpuemu_lint.kernels import Kernel
from gpuemu_lint.measure import measure, with_ptx
from gpuemu_lint.parsers import ptx
from gpuemu_ptx.syntax.tokens import without_comments

MAX_PTX_BYTES = 256 << 20
OLDEST_ASSEMBLED = 75  # CUDA 13 dropped everything older
_SLOW_LENGTH = 50_000  # ptxas's time can grow with the square of a function's length
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH")
_TOO_OLD = re.compile(r"Unsupported \.version|not defined for option|Unsupported \.target|Unknown option")
_ARCH_FLAG = re.compile(r"--?(arch|gencode|code|gpu-architecture|generate-code|gpu-code)(=|$)")


def read_ptx(path: Path, job: Job) -> list[Kernel]:
    text = read_text(path, MAX_PTX_BYTES)
    kernels = [kernel for arch in job.recipe.arch or [None] for kernel in assemble(text, arch, job)]
    target = re.search(r"^[ \t]*\.target\s+(sm_\d+)", text, re.MULTILINE)
    if target and (others := sorted({kernel.arch for kernel in kernels} - {target[1]})):
        job.notes.append(f"PTX written for {target[1]} was assembled for {', '.join(others)}")
    return kernels


def assemble(text: str, arch: str | None, job: Job) -> list[Kernel]:
    """Without `arch`, for the PTX's own target."""
    text = text.rstrip("\0")  # NVRTC's output is a C string
    assemblers = tools.find_all("ptxas")
    inputs = ["ptx", text, arch or "", *(tool.version for tool in assemblers)]
    return job.cache.fetch(inputs, lambda: _assemble(text, arch, assemblers))


def _assemble(text: str, arch: str | None, assemblers: list[tools.Tool]) -> Built:
    module = ptx.parse(text)
    if not module.functions:
        raise UsageError("the PTX has no function: it is truncated, or was compiled from no device code")
    if (
        longest := max(function.instructions.total() for function in module.functions.values())
    ) > _SLOW_LENGTH:
        remark(f"one function has {longest} instructions; ptxas may take minutes")
    flags = ["-v", f"-arch={_arch_for(module.target, arch)}", *(["-lineinfo"] if module.has_lines else [])]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # ptxas takes only ASCII, even in comments; in a path it understands octal escapes.
        raw = without_comments(text).encode()
        (folder / "input.ptx").write_bytes(re.sub(rb"[\x80-\xff]", lambda m: b"\\%o" % m[0][0], raw))
        ptxas, log = _run_ptxas(assemblers, [*flags, "input.ptx", "-o", "output.cubin"], folder)
        kernels = measure((folder / "output.cubin").read_bytes(), log)
    return Built([replace(with_ptx(k, module), toolchain={"ptxas": ptxas.version}) for k in kernels])


def _arch_for(target: str, asked: str | None) -> str:
    if asked is None:
        return target if capability(target) >= OLDEST_ASSEMBLED else DEFAULT_ARCH
    if chip(asked) == chip(target):
        return max(asked, target, key=len)
    if capability(asked) < capability(target) or target.endswith("a"):
        raise WrongArchitecture(f"it is PTX for {target}, which cannot be assembled for {asked}")
    return asked


def _run_ptxas(assemblers: list[tools.Tool], arguments: list[str], folder: Path) -> tuple[tools.Tool, str]:
    """With the first ptxas that knows this PTX version and architecture."""
    ptxas, *others = assemblers
    try:
        return ptxas, ptxas.run(*arguments, folder=folder)
    except tools.ToolFailed as error:
        if "Unresolved extern" in str(error) and "--compile-only" not in arguments:
            return _run_ptxas(assemblers, ["--compile-only", *arguments], folder)
        if others and _TOO_OLD.search(str(error)):
            return _run_ptxas(others, arguments, folder)
        raise UsageError(str(error).replace(" input.ptx,", ":")) from None


def read_cuda(path: Path, job: Job) -> list[Kernel]:
    nvcc = tools.find_all("nvcc")[0]
    flags = _split_flags(job.recipe.nvcc_flags)
    settings = [*flags, *(os.environ.get(name, "") for name in _NVCC_VARIABLES)]
    # Any setting but a macro may hold a relative path, which makes the working folder an input too.
    folder = os.getcwd() if any(word and not word.startswith("-D") for word in settings) else ""
    inputs: list[bytes | str] = [
        "cu",
        read_binary(path),
        str(path.resolve()),
        folder,
        nvcc.version,
        *settings,
    ]
    return [
        kernel
        for arch in job.recipe.arch or [DEFAULT_ARCH]
        for kernel in job.cache.fetch([*inputs, arch], functools.partial(_compile, nvcc, path, arch, flags))
    ]


def _split_flags(text: str) -> list[str]:
    try:
        flags = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--nvcc-flags cannot be split into words: {error}") from None
    if flag := next(filter(_ARCH_FLAG.match, flags), None):
        raise UsageError(f"choose the architecture with --arch, not with {flag} in --nvcc-flags")
    return flags


def _compile(nvcc: tools.Tool, path: Path, arch: str, flags: list[str]) -> Built:
    with tempfile.TemporaryDirectory() as scratch:
        cubin, depends = Path(scratch, "output.cubin"), Path(scratch, "output.d")
        log = nvcc.run(
            *("-cubin", "-lineinfo", "-Xptxas=-v", f"-arch={arch}", "-x", "cu", *flags),
            *("--keep", "--keep-dir", scratch, "-MD", "-MF", depends, "-MT", "output", "-o", cubin),
            path.resolve(),
        )
        if not cubin.exists() or not depends.exists():
            raise UsageError("nvcc made no cubin; --nvcc-flags must not change what it outputs")
        kernels = measure(cubin.read_bytes(), log)
        for kept in Path(scratch).glob("*.ptx"):
            module = ptx.parse(read_text(kept, MAX_PTX_BYTES))
            kernels = [with_ptx(kernel, module) for kernel in kernels]
        words = re.findall(r"(?:\\.|[^\s\\])+", os.fsdecode(depends.read_bytes()).partition(":")[2])
    headers = [Path(re.sub(r"\\(.)", r"\1", word)).absolute() for word in words]
    return Built([replace(k, toolchain={**k.toolchain, "nvcc": nvcc.version}) for k in kernels], headers)
