"""The versioned files that the user names."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from gpuemu_core.sdk.basics import UsageError, os_errors, write_atomically

_SNIFFED_BYTES = 4096


def require_replaceable(path: Path, what: str, mark: str) -> None:
    """A slip of the keyboard must not overwrite a kernel's source."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file; name a file for {what}")
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES).strip()
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    if head and mark.encode() not in head:
        raise UsageError(f"{path} exists and is not {what}; it was left as it is")


def write_json(path: Path, document: dict[str, Any]) -> None:
    with os_errors(f"cannot write {path}"):
        write_atomically(path, json.dumps(document, indent=2) + "\n")
