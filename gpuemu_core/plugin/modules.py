"""What the core needs from a framework whose kernels come as modules, with weights and modes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np


@dataclass(frozen=True)
class Slot:
    """A tensor that a module holds, or that its constructor made and dropped."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Literal["parameter", "buffer", "attribute", "dropped"]
    digest: str  # of its values, whatever their shape
    transposed: str | None = None  # the digest of a matrix's transpose
    read_as: tuple[str, ...] = ()  # its digest each time that the constructor began to compute with it
    trainable: bool = False


@dataclass(frozen=True)
class Pair:
    """Where a tensor of the reference's goes in the kernel's module."""

    source: str
    slot: str
    transposed: bool = False
    moments: tuple[int, ...] = ()  # those of `read_as` at which the constructor is given it
    held: bool = True  # False if the module keeps only what its constructor made of it
    same_values: bool = True  # as the two were built


@dataclass(frozen=True)
class Mode:
    training: bool | None = None  # In the module's own mode, each submodule keeps the one that it has.
    dropout: bool = True  # False turns the framework's own off


@dataclass
class Work:
    peak: int = 0  # elements in the largest tensor
    steps: int = 0  # elements written, and multiplications in products


class Holder(Protocol):
    """A module as a function of its state. Calls leave the module's own tensors as they were."""

    slots: Sequence[Slot]
    training: bool

    def values(self, name: str) -> np.ndarray: ...

    def call(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        state: Mapping[str, Any],
        pairs: Sequence[Pair],
        mode: Mode,
        updated: Sequence[str] = (),
    ) -> tuple[Any, list[Any]]:
        """Its result, and the state that is named in `updated` as the call left it."""


class Modules(Protocol):
    def hold(self, kernel: object, *, is_reference: bool = False) -> Holder | None:
        """For a module or a method of one. A reference forgets each call, and stays on the CPU."""

    def build(self, make: Callable[[], object], seed: int) -> Holder:
        """On the GPU. It is built anew for other weights, so that whatever it derives from them follows."""

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        """Random numbers follow from the seed, and code that names a GPU gets the CPU."""

    def without_data(self) -> AbstractContextManager[Work]:
        """New arrays have a shape and no values."""

    def wanted_data(self, error: Exception) -> bool:
        """Whether code raised this only because it ran without data."""

    def blank(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Zeros, on the device that new arrays get."""

    def spread(self, ends: Any, axis: int, shape: tuple[int, ...]) -> Any:
        """A larger array on the same device, with each half of `ends` at its end and zeros between."""

    def ends(self, array: Any, axis: int, kept: int) -> Any: ...

    def peek(self, array: Any, axis: int, kept: int) -> np.ndarray:
        """The ends as they lie in memory, whatever the device thinks of them."""

    def tampering(self, filename: str) -> Callable[[Sequence[Any]], str | None]:
        """A function that takes a call's results, and says how code in this file has rigged a check since now."""
