"""A kernel's references: the address of each element, and what indexing does to those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax._src.state import types
from jax._src.state.indexing import NDIndexer, Slice

from gpuemu_core.sdk.basics import Undefined
from gpuemu_jax.grid.devices import LANES, SUBLANES
from gpuemu_jax.grid.memory import OVERHANG, Memory


@dataclass(frozen=True, eq=False)
class Ref:
    name: str
    memory: Memory
    at: np.ndarray
    # After a bitcast. `at` then has one more axis, for the elements that make up each of this type.
    packed_as: np.dtype[Any] | None = None

    @classmethod
    def to_all_of(cls, memory: Memory, name: str) -> Ref:
        return cls(name, memory, np.arange(memory.size).reshape(memory.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.at.shape if self.packed_as is None else self.at.shape[:-1]

    @property
    def nbytes(self) -> int:
        return int(self.at.size * self.memory.dtype.itemsize)

    def read(self) -> np.ndarray:
        values = self.memory.read(self.name, self.at.ravel())
        if self.packed_as is not None:
            values = values.astype(self.memory.dtype).view(self.packed_as)
        return values.reshape(self.shape)

    def write(self, values: np.ndarray) -> None:
        flat = np.broadcast_to(values, self.shape).ravel()
        if self.packed_as is not None:
            flat = flat.astype(self.packed_as).view(self.memory.dtype)
        self.memory.write(self.name, self.at.ravel(), flat.astype(self.memory.values.dtype, copy=False))

    def view(self, transforms: Sequence[Any], mask: Any = None) -> Ref:
        """With a mask it has one axis, and only the unmasked elements need be in bounds."""
        ref, (*outer, last) = self, transforms or [None]
        for transform in outer:
            if is_gather(transform):
                ref._gathered(transform, None)
                raise Undefined("no device indexes a Pallas reference again after a gather")
            ref = ref._transformed(transform)
        if mask is not None and isinstance(last, NDIndexer):
            return ref._gathered(last, mask)
        ref = ref if last is None else ref._transformed(last)
        return ref if mask is None else replace(ref, at=ref.at[np.broadcast_to(mask, ref.shape)])

    def _transformed(self, transform: Any) -> Ref:
        parts = self.at.shape[len(self.shape) :]
        match transform:
            case NDIndexer() if (window := _window(transform, self.shape)) is not None:
                return Ref(self.name, self.memory, self.at[window], self.packed_as)
            case NDIndexer():
                return self._gathered(transform, None)
            case types.ReshapeTransform():
                return replace(self, at=self.at.reshape(*transform.shape, *parts))
            case types.TransposeTransform():
                return replace(self, at=self.at.transpose(*transform.permutation, *[-1] * len(parts)))
            case types.BitcastTransform() if not parts:
                target = np.dtype(transform.dtype)
                if count := _bits(target) // _bits(self.memory.dtype) * (_bits(self.memory.dtype) >= 8):
                    return replace(self, at=_into_words(self.at, count), packed_as=target)
        raise Undefined(f"gpuemu cannot follow a Pallas reference through {type(transform).__name__}")

    def _gathered(self, indexer: Any, mask: Any) -> Ref:
        coordinates = _coordinates(indexer)
        if mask is not None:
            coordinates = tuple(along[np.broadcast_to(mask, along.shape)] for along in coordinates)
        for axis, (along, length) in enumerate(zip(coordinates, self.shape, strict=True)):
            if (outside := along[(along < 0) | (along >= length)]).size:
                cursor = self.memory.chip.cursor
                verb = _VERBS.get(cursor.equation.primitive.name, "writes")
                place = f"index {outside[0]} on axis {axis} of {self.name}, which has {length} there"
                raise cursor.fault("out_of_bounds", f"{verb} {place}")
        at = np.asarray(self.at[coordinates])
        return replace(self, at=at if coordinates or mask is None else at[np.asarray(mask)])


_VERBS = {"get": "reads", "masked_load": "reads", "dma_start": "copies", "dma_wait": "waits for"}


def resolved(ref: Any) -> Ref:
    """A copy is given its references with their indices inside."""
    if not isinstance(ref, types.TransformedRef):
        return ref  # type: ignore[no-any-return]
    if ref.multiref:
        return resolved(ref.ref[min(max(int(ref.transforms[0].idx), 0), len(ref.ref) - 1)])
    whole, (first, *_) = resolved(ref.ref), ref.transforms or [None]
    if (
        isinstance(first, NDIndexer)
        and whole.at.size == whole.memory.size
        and not _window(first, whole.shape)
    ):
        whole = _in_whole_tiles(whole)
    return whole.view(ref.transforms)


def _in_whole_tiles(ref: Ref) -> Ref:
    """A TPU stores an array so, and a copy may take in the rest of a tile, as `emit_pipeline`'s do."""
    rows = SUBLANES * max(1, 32 // _bits(ref.memory.dtype))
    tile = [*[1] * len(ref.shape), rows, LANES][-len(ref.shape) :] if len(ref.shape) > 1 else [rows * LANES]
    padding = [(0, -length % size) for length, size in zip(ref.shape, tile, strict=True)]
    return replace(ref, at=np.pad(ref.at, padding, constant_values=OVERHANG))


def bitcast(values: np.ndarray, source: np.dtype[Any], target: np.dtype[Any]) -> np.ndarray:
    """A TPU's, of a value."""
    if min(_bits(source), _bits(target)) < 8:
        raise Undefined("gpuemu cannot unpack a type of less than a byte in a Pallas kernel")
    if target.itemsize >= source.itemsize:
        words = _into_words(values.astype(source), target.itemsize // source.itemsize)
        return np.ascontiguousarray(words).view(target)[..., 0]
    parts = np.ascontiguousarray(values.astype(source)[..., None]).view(target).swapaxes(-1, -2)
    return parts.reshape(*values.shape[:-2], -1, values.shape[-1])


def _into_words(array: np.ndarray, count: int) -> np.ndarray:
    """A TPU packs neighbouring rows. Each word's parts are along a new last axis."""
    if count == 1:
        return array[..., None]
    *leading, rows, columns = array.shape
    return array.reshape(*leading, rows // count, count, columns).swapaxes(-1, -2)


def _bits(dtype: np.dtype[Any]) -> int:
    return int(jax.dtypes.itemsize_bits(dtype))


def is_gather(transform: Any) -> bool:
    return isinstance(transform, NDIndexer) and bool(transform.int_indexer_shape)


def _window(indexer: Any, shape: Sequence[int]) -> tuple[Any, ...] | None:
    """The same index in plain slices and integers, if it is in bounds and has no arrays."""
    window: list[Any] = []
    for part, length in zip(indexer.indices, shape, strict=True):
        if isinstance(part, Slice) and int(part.size) == 0:
            window.append(slice(0))
            continue
        if isinstance(part, Slice):
            first, last = int(part.start), int(part.start) + (int(part.size) - 1) * part.stride
            window.append(slice(first, last + 1, part.stride))
        elif np.ndim(part):
            return None
        else:
            first = last = int(part)
            window.append(first)
        if first < 0 or last >= length:
            return None
    return (*window, ...)


def _coordinates(indexer: Any) -> tuple[np.ndarray, ...]:
    """For each axis of the reference, the index along it of every element that is accessed."""
    gathered = [axis for axis, part in enumerate(indexer.indices) if not isinstance(part, Slice)]
    # As in numpy, gathered axes keep their place if they are neighbours, and go first otherwise.
    first = gathered[0] if gathered and gathered[-1] - gathered[0] < len(gathered) else 0
    width, slices = len(indexer.int_indexer_shape), len(indexer.indices) - len(gathered)
    places = iter([*range(first), *range(first + width, width + slices)])
    found = []
    for part in indexer.indices:
        if isinstance(part, Slice):
            along = int(part.start) + np.arange(int(part.size)) * part.stride
            after = width + slices - 1 - next(places)
        else:
            along, after = np.broadcast_to(part, indexer.int_indexer_shape), slices - first
        found.append(along.reshape(along.shape + (1,) * after))
    return tuple(np.broadcast_arrays(*found))
