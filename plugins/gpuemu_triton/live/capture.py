"""Copying the memory that a launch can reach, before and after it, without waiting for the GPU."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Fetch, Form, Unchecked
from gpuemu_core.sdk.live import WORKER, checks, config, frameworks
from gpuemu_device.buffers import lazy_pages
from gpuemu_device.torch_cuda.storage import dtype_name, unobserved
from gpuemu_triton.live.lent import Lent, held_bytes

Path = tuple[int, ...]  # an argument's position, then its position inside tuples
WRITES = "_gpuemu_writes"  # on a compiled kernel, once it is known: the paths that it may write through
_ALIGNMENT = 256
# A view's whole allocation is copied if it is at most this much larger, so that stray accesses can be judged.
_SPARE_BYTES = 4 << 20


@dataclass(frozen=True)
class Place:
    """A tensor argument, inside one of the copied stretches of memory."""

    name: str
    memory: int
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def over(self, memories: Sequence[np.ndarray] | Mapping[int, np.ndarray]) -> np.ndarray:
        kind = dtypes.to_numpy(self.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, kind)
        strides = [stride * kind.itemsize for stride in self.strides]
        return np.ndarray(self.shape, kind, memories[self.memory], self.offset * kind.itemsize, strides)


@dataclass(frozen=True)
class Described:
    """A TensorDescriptor's fields, other than its tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    round_f32_to_tf32: bool


@dataclass(frozen=True, eq=False)
class Launched:
    compiled: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]  # with None for a tensor, and Described for a descriptor
    places: Mapping[Path, Place]
    cut: frozenset[int]  # the memories that are only part of their allocation
    fetch_before: Sequence[Fetch]
    fetch_after: Mapping[int, Fetch]
    nbytes: int
    # The memories that were too large to copy. `before` has zeros for them, and `after` nothing.
    lent: Mapping[int, Lent] = field(default_factory=dict)
    lent_after: Mapping[int, Lent] = field(default_factory=dict)

    @functools.cached_property
    def before(self) -> list[np.ndarray]:
        return [fetch() for fetch in self.fetch_before]

    @functools.cached_property
    def after(self) -> dict[int, np.ndarray]:
        return {memory: fetch() for memory, fetch in self.fetch_after.items()}

    def renamed(self, names: Mapping[str, str]) -> Launched:
        """An argument that had one of the new names makes way."""
        if not names:
            return self
        names = {**{name: f"own {name}" for name in names.values()}, **names}
        arguments = {names.get(name, name): value for name, value in self.arguments.items()}
        places = {path: replace(at, name=names.get(at.name, at.name)) for path, at in self.places.items()}
        # A copy from a GPU can be fetched only once.
        shared = [functools.partial(self.before.__getitem__, at) for at in range(len(self.before))]
        return replace(self, arguments=arguments, places=places, fetch_before=shared)

    @property
    def is_emulated(self) -> bool:
        # The emulator's own kernels have no machine code, and one that it stopped was never returned.
        return self.compiled is None or self.compiled.function is None

    @property
    def forms(self) -> dict[str, Form]:
        device = "emulated" if self.is_emulated else "cuda"
        return {at.name: Form(at.shape, at.dtype, at.strides, device) for at in self.places.values()}


@dataclass
class _Stretch:
    """Bytes `low` to `high` of an allocation."""

    storage: Any
    device: Any
    low: int
    high: int
    is_lent: bool = False

    @property
    def size(self) -> int:
        return self.high - self.low

    @property
    def held(self) -> int:
        return held_bytes(self.size) if self.is_lent else self.size


class Capture:
    def __init__(
        self, bound: Mapping[str, Any], grid: Sequence[Any], *, unlimited: bool, lends: bool
    ) -> None:
        self._grid = tuple(map(operator.index, grid))
        if 0 in self._grid:
            raise checks.Retry("empty grid")
        tensors: dict[Path, tuple[str, Any, str]] = {}
        with unseen():
            self._arguments = {
                name: _without_tensors(value, name, (index,), tensors)
                for index, (name, value) in enumerate(bound.items())
            }
            arrays = [tensor for _, tensor, _ in tensors.values()]
            if any(tensor.is_cuda for tensor in arrays):
                if not all(tensor.is_cuda for tensor in arrays):
                    raise Unchecked("an argument is in host memory")
                frameworks.adapter_named("torch").prepare(arrays)
            self._stretches, self._places = _lay_out(tensors)
            if lends:
                _lend_largest(self._stretches)
            _refuse_oversize(sum(each.held for each in self._stretches), unlimited)
            self._lent = self._lend(range(len(self._stretches)))
            self._before = [_copy(stretch) for stretch in self._stretches]

    def finish(self, compiled: Any) -> Launched:
        paths = getattr(compiled, WRITES, self._places)
        written = {place.memory for path, place in self._places.items() if path in paths}
        with unseen():
            after = {memory: _copy(self._stretches[memory]) for memory in written - self._lent.keys()}
            lent = self._lent, self._lend(written)
            cut = frozenset(
                at for at, each in enumerate(self._stretches) if each.size < each.storage.nbytes()
            )
        nbytes = sum(each.held * (1 + (at in written)) for at, each in enumerate(self._stretches))
        return Launched(
            compiled, self._grid, self._arguments, self._places, cut, self._before, after, nbytes, *lent
        )

    def _lend(self, memories: Iterable[int]) -> dict[int, Lent]:
        chosen = ((at, self._stretches[at]) for at in memories)
        return {at: Lent.of(each.storage, each.low, each.size) for at, each in chosen if each.is_lent}


@contextmanager
def unseen() -> Iterator[None]:
    """The program's own torch modes, which count or cache its ops, must not see ours."""
    with unobserved(), torch._C._DisableTorchDispatch():
        yield


def _without_tensors(value: Any, name: str, path: Path, found: dict[Path, tuple[str, Any, str]]) -> Any:
    if isinstance(value, tuple):
        return tuple(
            _without_tensors(each, f"{name}_{at}", (*path, at), found) for at, each in enumerate(value)
        )
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        _without_tensors(value.base, name, path, found)
        flags = getattr(value, "padding", "zero"), getattr(value, "round_f32_to_tf32", False)
        return Described(tuple(value.shape), tuple(value.strides), *flags)
    if not hasattr(value, "data_ptr"):
        return value
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        raise Unchecked("an argument is not a plain tensor")
    if (dtype := dtype_name(value.dtype)) not in dtypes.NAMES:
        raise Unchecked("unsupported dtype")
    found[path] = name, value, dtype
    return None


def _lay_out(tensors: Mapping[Path, tuple[str, Any, str]]) -> tuple[list[_Stretch], dict[Path, Place]]:
    """One stretch for each allocation, so that arguments which overlap still do."""
    stretches: dict[int, _Stretch] = {}
    owners = {}
    for path, (_, tensor, _) in tensors.items():
        storage, size = tensor.untyped_storage(), tensor.element_size()
        reach = 1 + sum((count - 1) * step for count, step in zip(tensor.shape, tensor.stride(), strict=True))
        low = min(tensor.storage_offset() * size, storage.nbytes())
        high = low + (reach * size if tensor.numel() else 0)
        if high > storage.nbytes() or (high and not storage.data_ptr()):
            raise Unchecked("an argument has no memory")
        owners[path] = storage.data_ptr()
        stretch = stretches.setdefault(owners[path], _Stretch(storage, tensor.device, low, high))
        stretch.low, stretch.high = min(stretch.low, low - low % _ALIGNMENT), max(stretch.high, high)
    for stretch in stretches.values():
        if stretch.storage.nbytes() - (stretch.high - stretch.low) <= _SPARE_BYTES:
            stretch.low, stretch.high = 0, stretch.storage.nbytes()
    places = {}
    for path, (name, tensor, dtype) in tensors.items():
        offset = tensor.storage_offset() - stretches[owners[path]].low // tensor.element_size()
        memory = list(stretches).index(owners[path])
        places[path] = Place(name, memory, dtype, offset, tuple(tensor.shape), tensor.stride())
    return list(stretches.values()), places


def _lend_largest(stretches: Sequence[_Stretch]) -> None:
    """Until the rest can be copied twice."""
    for stretch in sorted(stretches, key=lambda each: -each.size):
        stretch.is_lent = 2 * sum(each.held for each in stretches) > config.current().queue_size


def _refuse_oversize(nbytes: int, unlimited: bool) -> None:
    """Before anything is copied. It may all be copied twice."""
    limit = config.current().queue_size
    if 2 * nbytes > limit:
        raise Unchecked(checks.TOO_LARGE)
    if not unlimited and WORKER.held + 2 * nbytes > limit:
        raise checks.Retry(checks.QUEUE_FULL)


def _copy(stretch: _Stretch) -> Fetch:
    size = stretch.size
    if stretch.is_lent:
        return functools.partial(lazy_pages, size)
    if stretch.device.type == "cuda" and size:
        whole = torch.empty(0, dtype=torch.uint8, device=stretch.device)
        return frameworks.adapter_named("torch").snapshot(
            whole.set_(stretch.storage, stretch.low, (size,)), {}
        )
    copied = np.empty(size, np.uint8)
    ctypes.memmove(copied.ctypes.data, stretch.storage.data_ptr() + stretch.low, size)
    return lambda: copied
