"""Keeps what compilers made, by content, between processes. It is always safe to delete."""

from __future__ import annotations

import atexit
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from gpuemu_core.sdk.basics import write_atomically
from gpuemu_device import cache


def built(key: Sequence[str], make: Callable[[Path], Iterable[Path]]) -> Path:
    """A folder with what `make` wrote for this key before, or else writes now.

    `make` fills an empty folder, which is then renamed, and returns the other files that it read.
    It runs again once one of those changes, or one of its products does. The folder's name follows
    the key and those files, so a library in it is never mistaken for one that is already loaded.
    """
    root, name = _root(), _digest(key)
    manifest = root / f"{name}.json"
    if folder := _intact(manifest):
        return folder
    with FileLock(root / f"{name}.lock"):
        if folder := _intact(manifest):
            return folder
        staging = root / f"{name}.partial"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            began = time.time_ns()
            read = sorted({path for path in make(staging) if not path.is_relative_to(staging)})
            inputs = {str(path): file_digest(path) for path in read}
            files = (path for path in staging.rglob("*") if path.is_file())
            products = {str(path.relative_to(staging)): file_digest(path) for path in files}
            folder = root / _folder_name(manifest, inputs, products)
            shutil.rmtree(folder, ignore_errors=True)
            staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        # A file that was saved while the compiler ran may not be the one that it saw.
        if not any(began < path.stat().st_mtime_ns <= time.time_ns() for path in read):
            write_atomically(manifest, json.dumps([inputs, products]))
        return folder


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _folder_name(manifest: Path, inputs: Mapping[str, str], products: Mapping[str, str]) -> str:
    """It is also the manifest's checksum: a damaged one names no folder."""
    return _digest([manifest.name, inputs, products])


def _intact(manifest: Path) -> Path | None:
    with suppress(OSError, ValueError, TypeError):
        inputs, products = json.loads(manifest.read_bytes())
        folder = manifest.with_name(_folder_name(manifest, inputs, products))
        if folder.is_dir() and all(
            file_digest(folder / path) == digest for path, digest in (inputs | products).items()
        ):
            return folder
    return None


def _root() -> Path:
    """Machine code is run from here, so it must be this user's own. Having none only costs time."""
    root = cache.folder().absolute() / "cuda"
    with suppress(OSError):
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
        if root.stat().st_uid == os.getuid() and os.access(root, os.W_OK):
            return root.resolve()
    return _temporary_root()


@functools.cache
def _temporary_root() -> Path:
    root, owner = Path(tempfile.mkdtemp(prefix="gpuemu-builds-")).resolve(), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a fork
            shutil.rmtree(root, ignore_errors=True)

    return root
