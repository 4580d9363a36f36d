"""Blocks of elements in a frame. Broadcasts, transposes and slices only change a tile's strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuemu_device.llvm.builder import size_of

Shape = tuple[int, ...]
_DTYPES = {"i1": "uint8", "float": "float32", "double": "float64"}


def lane_dtype(lane: str) -> np.dtype[Any]:
    return np.dtype(_DTYPES.get(lane) or f"int{lane[1:]}")


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(eq=False)
class Register:
    size: int  # in bytes, with padding
    holds_taint: bool = False
    address: int = -1  # in the frame


class Tile(NamedTuple):
    register: Register
    lane: str
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        return self.register.address + self.offset * size_of(self.lane)

    @property
    def is_uniform(self) -> bool:
        return all(size == 1 or stride == 0 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Tile:
        return Tile(self.register, self.lane, tuple(shape), tuple(strides), self.offset + skip)

    def broadcast(self, shape: Shape) -> Tile:
        if shape == self.shape:
            return self
        kept = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.laid_out(shape, [0] * (len(shape) - len(kept)) + kept)

    def permute(self, order: Sequence[int]) -> Tile:
        return self.laid_out([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Tile:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.laid_out(shape, strides, start * self.strides[axis])

    def pick(self, axis: int, index: int) -> Tile:
        shape, strides = list(self.shape), list(self.strides)
        del shape[axis]
        skip = index * strides.pop(axis)
        return self.laid_out(shape, strides, skip)

    def reshape(self, shape: Shape) -> Tile | None:
        """None if the elements would have to move."""
        if self.is_uniform or self.is_dense:
            return self.laid_out(shape, [0] * len(shape) if self.is_uniform else dense_strides(shape))
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        if [size for size, _ in axes] != [size for size in shape if size > 1]:
            return None
        strides = iter(stride for _, stride in axes)
        return self.laid_out(shape, [next(strides) if size > 1 else 0 for size in shape])

    def positions(self) -> np.ndarray:
        """Each element's index, counted from the tile's first."""
        positions = np.zeros((), np.int32)
        for size, stride in zip(self.shape, self.strides, strict=True):
            positions = positions[..., None] + np.arange(size, dtype=np.int32) * stride
        return positions

    def array(self, frame: np.ndarray) -> np.ndarray:
        dtype = lane_dtype(self.lane)
        return np.ndarray(self.shape, dtype, frame, self.address, [s * dtype.itemsize for s in self.strides])


class Tensor(NamedTuple):
    """An IR value: its elements, and their taint bytes unless they cannot be tainted."""

    data: Tile
    taint: Tile | None = None

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def tiles(self) -> list[Tile]:
        return [self.data, self.taint] if self.taint else [self.data]

    def view(self, change: Callable[[Tile], Tile]) -> Tensor:
        return Tensor(change(self.data), change(self.taint) if self.taint else None)


def merge_axes(tiles: Sequence[Tile]) -> list[tuple[int, list[int]]]:
    """The fewest axes that walk tiles of one shape together: each a size, and every tile's stride."""
    merged: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(tiles[0].shape):
        if size == 1:
            continue
        strides = [tile.strides[axis] for tile in tiles]
        if merged and merged[-1][1] == [stride * size for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged
