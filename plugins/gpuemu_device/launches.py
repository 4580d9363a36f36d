"""The grid of a launch, and what a launch did to memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from gpuemu_core.sdk.kernels import Narrowing
from gpuemu_core.sdk.traces import Place
from gpuemu_device.buffers import Buffer

Grid = tuple[int, int, int]
MAX_GRID = (2**31 - 1, 65535, 65535)
WHOLE_PRODUCTS = 1 << 31  # the most multiply-adds in a library's call that a sampled session runs whole


@dataclass(frozen=True)
class LaunchResult:
    warnings: tuple[str, ...] = ()
    read: tuple[Buffer, ...] = ()
    written: tuple[Buffer, ...] = ()
    # Buffers that hold a rounded result, which is a narrowing once something reads them.
    rounded: tuple[tuple[Buffer, Narrowing], ...] = ()
    narrowings: tuple[Narrowing, ...] = ()
    exact: bool = False  # it kept float64 twins of what it wrote, as an `exact` session asks
    replayable: bool = True  # its engine can do that
    share: float | None = None  # of its blocks that ran, if it was sampled and left some values unknown
    # Where another engine may see a race that does no harm. None stands for every line.
    excused_lines: frozenset[int | None] = frozenset()
    store_lines: tuple[tuple[Buffer, Place], ...] = ()  # the lines that may have written each buffer


def checked_grid(grid: Sequence[int]) -> Grid:
    """Raises what the driver would. A grid with a 0 in it never gets that far."""
    x, y, z = sizes = tuple(map(operator.index, (*grid, 1, 1, 1)[:3]))
    if 0 not in sizes and not all(0 < size <= limit for size, limit in zip(sizes, MAX_GRID, strict=True)):
        raise RuntimeError(f"CUDA error: invalid argument (grid {sizes} is outside {MAX_GRID})")
    return x, y, z
