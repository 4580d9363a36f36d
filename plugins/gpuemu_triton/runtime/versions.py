"""Which releases of Triton and torch the emulator is tested with. Imports no framework."""

from __future__ import annotations

import functools
import re

OLDEST_TRITON = (3, 6)
NEWEST_TRITON = (3, 9)
OLDEST_TORCH = (2, 11)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _text(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


@functools.cache
def untested(triton_version: str, torch_version: str) -> str | None:
    """A warning, if these versions are outside the tested range."""
    if not OLDEST_TRITON <= _release(triton_version) <= NEWEST_TRITON:
        return (
            f"Triton {triton_version} is untested: the emulator uses Triton's private interfaces "
            f"and is tested with {_text(OLDEST_TRITON)} to {_text(NEWEST_TRITON)}"
        )
    if _release(torch_version) < OLDEST_TORCH:
        return f"torch {torch_version} is untested: the emulator needs {_text(OLDEST_TORCH)} or later"
    return None
