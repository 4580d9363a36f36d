"""Where in the user's host code a call was made. Finding the line is slow, so a mark stands for it until then."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re

from gpuemu_core.sdk.basics import UsageError
from gpuemu_cuda.toolchain import OVERLAY, run_compiler
from gpuemu_ptx.syntax.model import Place
from gpuemu_ptx.syntax.names import users_place

Frames = tuple[int, ...]  # return addresses, innermost first; the first is in the shim

_MARK = re.compile(r"<host code (\d+)>")
_NOT_THE_USERS = re.compile(rf"\?\?$|^/usr/(include|lib)/|tmpxft_|\.stub\.c$|^{re.escape(str(OVERLAY))}")
_numbers: dict[Frames, int] = {}


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def mark(frames: Frames) -> str:
    return f"<host code {_numbers.setdefault(frames, len(_numbers))}>"


def with_lines(text: str) -> str:
    """The text with a file and line for each mark."""

    def line(found: re.Match[str]) -> str:
        place = place_of(list(_numbers)[int(found[1])])
        return f"{place.file}:{place.line}" if place else "an unknown line"

    return _MARK.sub(line, text)


def library_of(address: int) -> tuple[str, int]:
    """The path of the library that holds some code, and where it is loaded."""
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return (info.path or b"").decode(errors="surrogateescape"), info.base or 0


@functools.cache
def place_of(frames: Frames) -> Place | None:
    path, base = library = library_of(frames[0])
    offsets = [hex(address - base - 1) for address in frames if library_of(address) == library]
    with contextlib.suppress(UsageError):
        lines = re.findall(r"^(.+):(\d+)", run_compiler(["addr2line", "-i", "-e", path, *offsets]), re.M)
        places = [Place(file, int(line)) for file, line in lines if not _NOT_THE_USERS.search(file)]
        return users_place(tuple(places))
    return None
