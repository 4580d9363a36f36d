"""What `load` or `load_inline` was asked to build."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gpuemu_device.archs import Arch


@dataclass(frozen=True)
class Source:
    path: Path
    text: str  # begins with a #line

    @property
    def is_cuda(self) -> bool:
        return self.path.suffix in (".cu", ".cuh")


@dataclass(frozen=True)
class Extension:
    name: str
    sources: tuple[Source, ...]
    folder: Path  # torch's build directory, against which the flags' relative paths resolve
    # Each list has torch's defaults in it.
    cxx_flags: tuple[str, ...]
    nvcc_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    arch: Arch


def standard_in(flags: tuple[str, ...]) -> str:
    return "-" + [flag for flag in flags if flag.startswith(("-std=", "--std="))][-1].lstrip("-")
