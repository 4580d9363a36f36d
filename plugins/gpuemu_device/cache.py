"""Keeps compiled kernels and machine code between processes. It is always safe to delete."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FORMAT = 1  # part of the folder's name, so other versions' entries are never read
_DIGEST_BYTES = 32


def folder() -> Path:
    base = os.environ.get("TRITON_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base), "gpuemu", f"v{FORMAT}")


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key before, or else gives now.

    An entry begins with a digest of its key and content, so a damaged or half-written one is a miss.
    So is another user's, because machine code is run. A folder that cannot be written only costs time.
    """
    name = hashlib.sha256(key.encode()).hexdigest()
    path = folder() / name

    def digest(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    if os.environ.get("TRITON_ALWAYS_COMPILE") != "1":
        with suppress(OSError), path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid == os.getuid():
                expected, content = file.read(_DIGEST_BYTES), file.read()
                if expected == digest(content):
                    return content
    content = make()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(digest(content) + content)
    return content
