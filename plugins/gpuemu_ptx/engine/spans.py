"""An allocation, as a launch sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpuemu_device.buffers import Buffer

_ALIGNMENT = 256  # as cudaMalloc's


@dataclass(frozen=True)
class Span:
    buffer: Buffer
    what: str = ""  # for messages, such as "allocated at reduce.cu:40"
    freed: bool = False
    read_only: bool = False
    name: str = ""  # a variable's
    memory: np.ndarray | None = field(
        default=None, compare=False
    )  # its bytes, if nothing else keeps them alive


Finder = Callable[[int], Span | None]


def new_span(
    size: int,
    *,
    alignment: int = _ALIGNMENT,
    written: bool = True,
    read_only: bool = False,
    name: str = "",
    what: str = "",
) -> Span:
    """Zeros, with a gap behind them so that a pointer to their end is in no other allocation."""
    alignment = max(alignment, _ALIGNMENT)
    block = np.zeros(size + alignment + 1, np.uint8)
    memory = block[-block.ctypes.data % alignment :][:size]
    address = block.ctypes.data + -block.ctypes.data % alignment
    return Span(Buffer(address, size, written=written), what, False, read_only, name, memory)
