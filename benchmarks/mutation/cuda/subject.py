"""CUDA functions under test: they are read from an installed header, and built as a torch extension."""

import contextlib
import functools
import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch
from torch.utils import cpp_extension

import gpuemu
from benchmarks.mutation.cuda.excerpts import Excerpt, code_of, excerpt
from benchmarks.mutation.cuda.operators import OPERATORS
from benchmarks.mutation.mutants import Mutant, NotRun
from gpuemu_core.base.files import write_atomically
from gpuemu_cuda.toolchain import CompileError

_HERE = Path(__file__).parent


class Extension:
    """Functions of a header, and a file with a `launch` that calls them. Both are compiled once for each dtype."""

    def __init__(self, header: Path, functions: Sequence[str], launcher: Path, dtypes: Sequence[str]) -> None:
        self.header, self.functions, self.launcher, self.dtypes = header, functions, launcher, dtypes
        self.mutated: ModuleType | None = None

    @functools.cached_property
    def excerpts(self) -> dict[str, Excerpt]:
        return {name: excerpt(self.header, name) for name in self.functions}

    @functools.cached_property
    def original(self) -> ModuleType:
        return self.build({})

    def launch(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        dtype = str(tensors[0].dtype).removeprefix("torch.")
        (self.mutated or self.original).launch(dtype, list(tensors), list(sizes))

    def build(self, changed: Mapping[str, str]) -> ModuleType:
        parts = [replace(each, text=changed.get(name, each.text)) for name, each in self.excerpts.items()]
        parts.append(Excerpt(self.launcher, 1, self.launcher.read_text(encoding="utf-8")))
        body = "".join(f'#line {each.line} "{_copy_of(each.path, parts)}"\n{each.text}\n' for each in parts)
        source = (_HERE / "prelude.cuh").read_text(encoding="utf-8")
        calls = ""
        for dtype in self.dtypes:
            source += f"namespace in_{dtype} {{\nusing element = {dtype};\n{body}}}\n"
            calls += f'if (!strcmp(dtype, "{dtype}")) in_{dtype}::launch(tensors, sizes);\n'
        source += f"void run(const char* dtype, void** tensors, const int64_t* sizes) {{\n{calls}}}\n"
        binding = (_HERE / "binding.cpp").read_text(encoding="utf-8")
        with gpuemu.emulate():
            return cpp_extension.load_inline("mutant", binding, source, no_implicit_headers=True)


def _copy_of(path: Path, parts: Sequence[Excerpt]) -> Path:
    """A file with the excerpts of this one at their own lines. In torch's folder they would count as a library's."""
    lines: dict[int, str] = {}
    for each in parts:
        lines |= dict(enumerate(each.text.split("\n"), each.line)) if each.path == path else {}
    text = "".join(lines.get(number, "") + "\n" for number in range(1, max(lines) + 1))
    copy = Path(
        tempfile.gettempdir(), "gpuemu-mutants", hashlib.sha256(text.encode()).hexdigest()[:16], path.name
    )
    write_atomically(copy, text)
    return copy


def _instructions(module: ModuleType) -> list[bytes]:
    """The library's PTX, without the lines that say where in the source an instruction came from."""
    ptx = re.search(rb"\.version [\d.]+\s+\.target [^\0]*", Path(str(module.__file__)).read_bytes())
    assert ptx is not None and b".entry" in ptx[0]
    lines = re.split(rb"\.section\s+\.debug", ptx[0])[0].splitlines()
    return [line for line in lines if not re.match(rb"\s*(\.loc\s|\.file\s|//|$)", line)]


@dataclass(frozen=True)
class CudaSubject:
    name: str
    wrapper: Callable[..., object]
    op: gpuemu.Op
    extension: Extension
    typical: Mapping[str, object]
    ragged: Mapping[str, object]

    language = "CUDA"
    backward = ()

    def source(self, kernel: str) -> str:
        return self.extension.excerpts[kernel].text

    def place(self, kernel: str) -> tuple[str, int]:
        """The file and the line at which its source begins."""
        found = self.extension.excerpts[kernel]
        return str(found.path), found.line

    def statements(self, kernel: str) -> int:
        """How many of its lines hold more than brackets."""
        return sum(bool(re.search(r"\w", line)) for line in code_of(self.source(kernel)).split("\n"))

    def mutants(self) -> Iterator[Mutant]:
        for kernel, found in self.extension.excerpts.items():
            for name, operator in OPERATORS.items():
                for change in operator(code_of(found.text)):
                    *above, before = found.text[: change.start].split("\n")
                    site = (found.line + len(above), len(before))
                    yield Mutant(self.name, kernel, *site, name, change.variant, change.apply(found.text))

    @contextlib.contextmanager
    def holding(self, mutant: Mutant) -> Iterator[None]:
        try:
            module = self.extension.build({mutant.kernel: mutant.source})
        except CompileError:
            raise NotRun("does not compile") from None
        if _instructions(module) == _instructions(self.extension.original):
            raise NotRun("same code")
        self.extension.mutated = module
        try:
            yield
        finally:
            self.extension.mutated = None
