"""Reading text as people save it, and writing files that are never seen half written."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuemu_core.base.errors import UsageError

MAX_TEXT_BYTES = 16 << 20


@contextlib.contextmanager
def os_errors(what: str) -> Iterator[None]:
    """An `OSError` becomes a `UsageError` that begins with `what`, such as "cannot read x"."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{what}: {error.strerror}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    with os_errors(f"cannot read {path}"), path.open("rb") as file:
        wanted = -1 if path.is_file() else limit + 1  # A pipe or a device states no size.
        if os.fstat(file.fileno()).st_size <= limit and len(data := file.read(wanted)) <= limit:
            return data
    raise UsageError(f"{path} is larger than the limit of {limit >> 20:,} MiB")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The file's text from UTF-8, without a byte order mark and with plain newlines."""
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text.rstrip("\0"):  # So UTF-16 without its mark decodes; a C string only ends with one.
        raise UsageError(f"{path} is not UTF-8 text (it has zero bytes); save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def write_atomically(path: Path, data: bytes | str) -> None:
    """Once this returns, the whole file is on disk; until then, readers see the old one or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every file system offers it.
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """A new name survives a power cut only once its folder is synced."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_new(path: Path, text: str) -> Path:
    """Write a file for the user without touching one of theirs: a taken name gets a number."""
    with os_errors(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            candidate = path if number == 1 else path.with_stem(f"{path.stem}_{number}")
            with contextlib.suppress(FileExistsError), candidate.open("x", encoding="utf-8") as file:
                file.write(text)
                break
    return candidate


def project_root(start: Path | None = None) -> Path:
    """The nearest folder, from here up, with a pyproject.toml or a store. A repository's top ends the search."""
    start = (start or Path.cwd()).absolute()
    for folder in (start, *start.parents):
        if any((folder / marker).exists() for marker in ("pyproject.toml", ".git")):
            return folder
        if (folder / ".gpuemu").is_dir() and (folder == start or folder != Path.home()):
            return folder
    return start


def relative(path: Path, root: Path) -> str:
    """From `root` if the path is inside it, and otherwise as it is."""
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def short_path(file: str) -> str:
    """For a message: from the working directory, where that can be done."""
    with contextlib.suppress(OSError):
        return relative(Path(os.path.normpath(file)), Path.cwd())
    return file
