"""The functions that the driver supplies to kernels: printf, assert, malloc and free."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable

from gpuemu_core.sdk.showing import is_in_a_call, note_hidden_print
from gpuemu_device import printing
from gpuemu_device.buffers import View
from gpuemu_ptx.engine import runtime
from gpuemu_ptx.engine.frames import aligned
from gpuemu_ptx.engine.heap import HEAP
from gpuemu_ptx.engine.layout import LOCAL_WINDOW, SHARED_WINDOW, WINDOW_SHIFT
from gpuemu_ptx.engine.scene import Scene, line_of

MAX_STRING_BYTES = 1 << 16  # and the widest field of printf
_CONVERSION = re.compile(rb"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t|)([diouxXcfFeEgGaAsp%])")
_LIBC = ctypes.CDLL(None)


def _read(scene: Scene, address: int, limit: int) -> tuple[bytes, bytes]:
    """Up to the end of its array: the bytes, and which of them are undefined."""
    if address >> WINDOW_SHIFT << WINDOW_SHIFT in (SHARED_WINDOW, LOCAL_WINDOW):
        found = (ctypes.c_uint64 * 3)()
        runtime.library().gpuemu_expose(address, found)
        size = min(limit, found[2])
        return (ctypes.string_at(found[0], size), ctypes.string_at(found[1], size)) if size else (b"", b"")
    span = scene.regions.find(address)
    if span is None or span.freed:
        return b"", b""
    offset = address - span.buffer.address
    view = View(span.buffer, "uint8", offset, (min(limit, span.buffer.nbytes - offset),), (1,))
    return view.values().tobytes(), view.states().tobytes()


def _string(scene: Scene, address: int, limit: int = MAX_STRING_BYTES) -> bytes:
    content, _ = _read(scene, address, limit)
    if b"\0" not in content and len(content) < limit:
        raise scene.fault(
            "out_of_bounds", f"prints a string at {address:#x} that does not end inside an allocation"
        )
    return content.partition(b"\0")[0]


def _printf(scene: Scene, template: int, arguments: int) -> int:
    """Returns how many arguments it took, as CUDA's does."""
    offset = count = 0

    def take(size: int) -> bytes:
        nonlocal offset, count
        content, undefined = _read(scene, arguments + aligned(offset, size), size)
        offset, count = aligned(offset, size) + size, count + 1
        if any(undefined):
            raise scene.fault("uninitialised_read", "an undefined value is printed")
        return content.ljust(size, b"\0")  # a format that asks for too much prints garbage, and does no harm

    def number(given: bytes) -> int:
        value = int.from_bytes(take(4), "little", signed=True) if given == b"*" else int(given or 0)
        return max(-MAX_STRING_BYTES, min(MAX_STRING_BYTES, value))

    def converted(match: re.Match[bytes]) -> bytes:
        flags, width, precision, length, letter = match.groups()
        if letter == b"%":
            return letter
        columns, digits = number(width), -1 if precision is None else number(precision)
        value: object
        if letter in b"fFeEgGaA":
            value, length = ctypes.c_double.from_buffer_copy(take(8)), b""
        elif letter == b"s":
            address = int.from_bytes(take(8), "little")
            value, length = (
                _string(scene, address, digits if digits >= 0 else MAX_STRING_BYTES)
                if address
                else b"(null)",
                b"",
            )
        elif letter == b"p" or length.strip(b"h"):
            value, length = ctypes.c_int64.from_buffer_copy(take(8)), b"ll" * (letter not in b"pc")
        else:
            value = ctypes.c_int32.from_buffer_copy(take(4))
        shape = b"%" + flags + b"*.*" + length + letter
        text = ctypes.create_string_buffer(
            _LIBC.snprintf(None, ctypes.c_size_t(0), shape, columns, digits, value) + 1
        )
        _LIBC.snprintf(text, ctypes.c_size_t(len(text)), shape, columns, digits, value)
        return text.raw[:-1]

    if not template or scene.output is discard:
        return -1
    _deliver(scene, _CONVERSION.sub(converted, _string(scene, template)))
    return count


def discard(text: bytes) -> None:
    """The `output` of a launch that only repeats another. Its prints are not even formatted."""


def _deliver(scene: Scene, text: bytes) -> None:
    if not is_in_a_call():
        return scene.output(text)
    printer = scene.culprit
    if printing.is_watched(printer.block):
        printing.show(scene.details(printer), [text.decode(errors="replace")])
    else:
        note_hidden_print(*printer.site.place, text.decode(errors="replace"))


def _assertion(scene: Scene, condition: int, *_: int) -> int:
    text = _string(scene, condition).decode(errors="replace")
    raise scene.fault("crash", f"assertion failed: {text}", assertion=text)


def _malloc(scene: Scene, size: int, *_: int) -> int:
    return HEAP.allocate(size, f"allocated at {line_of(scene.culprit.site.place)}")


def _free(scene: Scene, address: int, *_: int) -> int:
    span = HEAP.find(address)
    if address and (span is None or span.freed or span.buffer.address != address):
        why = f"again ({span.what})" if span and span.freed else "though it is not from the device's malloc"
        raise scene.fault("out_of_bounds", f"frees {address:#x} {why}")
    if span:
        scene.regions.note_freed(HEAP.free(span, f"freed at {line_of(scene.culprit.site.place)}"))
    return 0


# Each takes the first two arguments of the call.
SERVICES: dict[str, Callable[[Scene, int, int], int]] = {
    "vprintf": _printf,
    "__assertfail": _assertion,
    "malloc": _malloc,
    "__nv_aligned_device_malloc": _malloc,
    "free": _free,
}
