"""The versioned files that the user names."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import write_atomically

_SNIFFED_BYTES = 4096


def require_format(found: object, known: int) -> None:
    if type(found) is not int:
        raise UsageError(f"its format must be a whole number, such as {known}, not {found!r}")
    if found != known:
        raise UsageError(f"it has format {found} and this gpuemu reads format {known}; upgrade gpuemu")


def require_replaceable(path: Path, what: str, mark: str) -> None:
    """A slip of the keyboard must not overwrite a kernel's source."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file; name a file for {what}")
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES).replace(b"\0", b"").strip()  # UTF-16 too
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    if head and mark.encode() not in head:
        raise UsageError(f"{path} exists and is not {what}; it was left as it is")


def write_json(path: Path, document: dict[str, Any]) -> None:
    try:
        write_atomically(path, json.dumps(document, indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
