"""Finds nvcc and g++, and runs them."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.sdk.basics import BuildError, missing_extra
from gpuemu_cuda.builds import built
from gpuemu_cuda.libraries import refusal_behind

OVERLAY = Path(__file__).with_name("include")  # our headers for libraries that the toolkit's wheels lack
# The toolkit's own come first. CUB would take our few NVTX marks for the whole library.
OVERLAY_FLAGS = ("-isystem", str(OVERLAY), "-DCCCL_DISABLE_NVTX")

_ERROR = re.compile(
    r"\b(error|fatal)\b[^:\n/]*:|undefined reference|multiple definition|cannot find -l", re.I
)
_NOT_AN_ERROR = re.compile(r"\s|.*?\b(warning|note|remark)\b[^:]*:|.*\bIn (function|instantiation|member)")
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
_SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")


class CompileError(BuildError):
    """The message is the compiler's first error. `output` is all that it said."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    gxx: Path

    @property
    def root(self) -> Path:
        return self.nvcc.parent.parent

    @property
    def includes(self) -> list[str]:
        """The flags with which g++ finds the toolkit's headers, as nvcc does by itself."""
        return ["-isystem", str(self.root / "include"), "-isystem", str(self.root / "include" / "cccl")]

    @functools.cached_property
    def nvcc_version(self) -> str:
        found = re.search(r"\bV(\d[\d.]+)", run_compiler([self.nvcc, "--version"]))
        return found[1] if found else "unknown"

    @functools.cached_property
    def gxx_version(self) -> str:
        return run_compiler([self.gxx, "-dumpfullversion", "-dumpversion"]).strip()

    @property
    def identity(self) -> list[str]:
        """Begins the key of a build: all that decides what the compilers make, beside flags and files."""
        # The wheels are released apart, so nvcc's version does not speak for them all.
        parts = ("nvvm/bin/cicc", "include/cuda_runtime_api.h", "include/cccl/cub/version.cuh")
        stamps = [(self.root / part).stat() for part in parts if (self.root / part).exists()]
        return [
            f"{self.nvcc} {self.nvcc_version} {self.gxx} {self.gxx_version}",
            *(f"{stamp.st_size} {stamp.st_mtime_ns}" for stamp in stamps),
            *(os.environ.get(name, "") for name in (*_NVCC_VARIABLES, *_SEARCH_VARIABLES)),
        ]


@functools.cache
def toolkit() -> Toolkit:
    """The wheels of the extra `cuda` if they are installed, and else CUDA_HOME's or PATH's nvcc."""
    nvcc = next((path for path in _nvcc_candidates() if path.is_file()), None)
    if nvcc is None:
        raise BuildError(str(missing_extra("nvcc, which compiles CUDA C++,", "cuda")))
    gxx = shutil.which("g++")
    if gxx is None:
        raise BuildError(
            "g++, which nvcc needs, is not installed; run: apt install g++ (or: dnf install gcc-c++)"
        )
    return Toolkit(nvcc.resolve(), Path(gxx))


def _nvcc_candidates() -> Iterator[Path]:
    for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        yield from (Path(str(file.locate())) for file in wheel.files or () if file.match("bin/nvcc"))
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "bin", "nvcc")
    if found := shutil.which("nvcc"):
        yield Path(found)
    yield Path("/usr/local/cuda/bin/nvcc")


def compile_file(command: Sequence[str | Path], product: Path, *, cwd: Path | None = None) -> list[Path]:
    """Runs nvcc or g++ on one source. Returns the files that it read, less the toolkit's and the system's."""
    rule = product.with_name(f"{product.name}.d")
    try:
        run_compiler([*command, "-MD", "-MF", rule, "-o", product], cwd=cwd)
    except CompileError as error:
        raise refusal_behind(str(error)) or error from None
    _, _, needs = rule.read_text(errors="surrogateescape").replace("\\\n", " ").partition(": ")
    rule.unlink()
    names = {
        re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in re.findall(r"(?:\\.|\S)+", needs)
    }
    paths = {Path(cwd or Path.cwd(), name) for name in names}
    stable = [(toolkit().root / "include").resolve(), Path("/usr/include/c++"), Path("/usr/lib/gcc")]
    return [path for path in paths if path.is_file() and not any(map(path.resolve().is_relative_to, stable))]


def first_error(output: str) -> str:
    """The compiler's own words, on one line."""
    lines = [line for line in output.splitlines() if line.strip()]
    errors = (line for line in lines if _ERROR.search(line) and not _NOT_AN_ERROR.match(line))
    return " ".join(next(errors, lines[0] if lines else "").split())


def run_compiler(command: Sequence[str | Path], *, cwd: Path | None = None) -> str:
    """Returns what it printed. Raises CompileError if it fails."""
    if Path(command[0]).name == "nvcc":
        _refuse_shell_syntax(command[1:], cwd or Path.cwd())
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        said = first_error(done.stdout) or f"{Path(command[0]).name} failed with status {done.returncode}"
        raise CompileError(said, done.stdout)
    return done.stdout


def _refuse_shell_syntax(arguments: Sequence[str | Path], cwd: Path) -> None:
    """nvcc runs its steps through a shell, with paths and flags merely between double quotes."""
    for argument in map(str, arguments):
        is_flag = argument.startswith("-") or not os.path.exists(cwd / argument)
        text = argument if is_flag else f"{argument} {(cwd / argument).resolve()}"
        if found := re.search(r"[$`]" if is_flag and not argument.startswith("-I") else r'[$`"]', text):
            what = argument if found[0] in argument else (cwd / argument).resolve()
            raise BuildError(
                f"nvcc would let a shell interpret the {found[0]} in {what}; use a name without it"
            )


def ptx_of(source: str, *, arch: str = "sm_90", flags: Sequence[str] = (), name: str = "kernel.cu") -> str:
    """What nvcc makes of the source, with line information that calls its file `name`."""
    tools = toolkit()
    lines = () if "-G" in flags else ("-lineinfo",)
    command = [str(tools.nvcc), "-ptx", f"-arch={arch}", *lines, *flags, *OVERLAY_FLAGS]

    def make(folder: Path) -> list[Path]:
        path, product = folder / Path(name).name, folder / "kernel.ptx"
        path.write_text(source, encoding="utf-8")
        try:
            read = compile_file([*command, path], product)
        except CompileError as error:
            said, output = (text.replace(str(path), name) for text in (str(error), error.output))
            raise CompileError(said, output) from None
        product.write_bytes(product.read_bytes().replace(os.fsencode(path), os.fsencode(name)))
        return read

    where = os.getcwd() if any(re.match(r"-[Ii]|--.*include", flag) for flag in flags) else ""
    folder = built([*tools.identity, *command, where, name, source], make)
    return (folder / "kernel.ptx").read_text(encoding="utf-8", errors="replace")
