"""Kernels measured before, found by a hash of everything that decides their figures."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuemu_core.sdk.basics import LOG, write_atomically
from gpuemu_lint.kernels import Kernel
from gpuemu_lint.measure import readers
from gpuemu_ptx import syntax


@dataclass(frozen=True)
class Built:
    kernels: Sequence[Kernel]
    # Files that only the build could name, such as headers. The entry holds while they are unchanged.
    reads: Sequence[Path] = ()


class Cache:
    """With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.hits: list[str] = []
        self.misses: list[str] = []

    def fetch(self, inputs: Iterable[bytes | str], build: Callable[[], Built]) -> list[Kernel]:
        key = digest([_own_code(), *(tool.version for tool in readers()), *inputs])
        path = self.folder / f"{key}.json" if self.folder else None
        if path and (kernels := _load(path)) is not None:
            self.hits.append(key)
            return kernels
        built = build()
        self.misses.append(key)
        if path:
            _store(path, built)
        return list(built.kernels)


def digest(parts: Iterable[bytes | str]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part if isinstance(part, bytes) else os.fsencode(part)).digest())
    return total.hexdigest()


@functools.cache
def _own_code() -> str:
    """Stands in for a format version: an entry is only ever read by the code that wrote it."""
    folders = (Path(__file__).parent, Path(syntax.__file__).parent)
    return digest(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))


def _store(path: Path, built: Built) -> None:
    try:
        reads = {str(file): digest([file.read_bytes()]) for file in built.reads}
        write_atomically(path, json.dumps(msgspec.to_builtins([reads, built.kernels])))
    except OSError as error:
        LOG.warning("lint results were not cached: %s", error)


def _load(path: Path) -> list[Kernel] | None:
    # A missing or damaged entry is measured again.
    with contextlib.suppress(OSError, ValueError):
        reads, kernels = msgspec.convert(
            json.loads(path.read_text("utf-8")), tuple[dict[str, str], list[Kernel]]
        )
        if all(digest([Path(file).read_bytes()]) == seen for file, seen in reads.items()):
            return kernels
    return None
