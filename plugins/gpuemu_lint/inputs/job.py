"""What every kind of input is handed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from gpuemu_core.sdk.basics import UsageError, read_bytes
from gpuemu_lint.architectures import chip
from gpuemu_lint.cache import Cache
from gpuemu_lint.kernels import Kernel
from gpuemu_lint.recipe import Recipe

MAX_BINARY_BYTES = 2 << 30
MAX_WORKERS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


class WrongArchitecture(UsageError):
    """The input cannot give code for the architecture that was asked for."""


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    cache: Cache
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def skip(self, part_of_key: str, reason: str) -> None:
        """Kernels whose key holds this text could not be built. If a baseline has one, that is no pass."""
        self.skipped.append(part_of_key)
        self.notes.append(reason)

    def wants(self, arch: str) -> bool:
        return not self.recipe.arch or chip(arch) in map(chip, self.recipe.arch)

    def require_architectures(self, kernels: Sequence[Kernel], present: Iterable[str]) -> None:
        """For inputs that are already compiled, and so hold only some architectures."""
        found = {kernel.arch for kernel in kernels}
        for arch in self.recipe.arch:
            if chip(arch) not in found and (held := sorted(set(present))):
                raise WrongArchitecture(f"it holds code for {', '.join(held)} and no kernel for {arch}")


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The time goes into compilers and child processes, which leave Python's lock free."""
    with ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, items))


def read_binary(path: Path) -> bytes:
    return read_bytes(path, MAX_BINARY_BYTES)
