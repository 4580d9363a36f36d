"""The shapes, dtypes and strides that live checks have seen, in one file. docs/fuzzing.md gives the format."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import os_errors, write_atomically
from gpuemu_core.base.settings import parse_document, read_json
from gpuemu_core.store.failures import SUFFIX, Record, Store, read_record

FORMAT = 1
NAME = "shapes.json"
MOST_PER_KERNEL, MOST_KERNELS, MOST_CALLS = 64, 512, 4096
MOST_ARRAYS = MOST_AXES = 16
_LOCK_SECONDS = 2.0

_Size = Annotated[int, Meta(ge=0, le=2**40, description="a whole number from 0 to 2^40")]
_Stride = Annotated[int, Meta(ge=-(2**62), le=2**62, description="a whole number of elements")]


@dataclass(frozen=True)
class Array:
    shape: Annotated[tuple[_Size, ...], Meta(max_length=MOST_AXES, description="a list of up to 16 sizes")]
    dtype: str
    strides: tuple[_Stride, ...] | None = None

    def __post_init__(self) -> None:
        if self.strides is not None and len(self.strides) != len(self.shape):
            raise ValueError("it needs one stride for each axis")


@dataclass(frozen=True)
class Call:
    arrays: Mapping[str, Array]
    sizes: Mapping[str, _Size] = field(default_factory=dict)  # arguments that are dimensions, as a top-k's K


@dataclass(frozen=True)
class Kernel:
    name: str
    calls: tuple[Call, ...]
    target: str | None = None
    op: str | None = None
    signature: str | None = None


@dataclass(frozen=True)
class _Document:
    kernels: tuple[Kernel, ...]


def add(path: Path, kernels: Iterable[Kernel]) -> None:
    """Any number of processes may add at once. Raises OSError, or UsageError for a file that it cannot read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.with_name(f".{path.name}.lock")):
        before = _read_file(path) if path.exists() else []
        if (after := merged([*before, *kernels])) != before:
            lines = ",\n".join(json.dumps(msgspec.to_builtins(kernel)) for kernel in after)
            write_atomically(path, f'{{"format": {FORMAT}, "kernels": [\n{lines}\n]}}\n')


def read(path: Path) -> list[Kernel]:
    """From such a file, a stored failure, or a store, of which the live failures count too."""
    with os_errors(f"cannot read {path}"):
        is_folder = path.is_dir()
    if not is_folder:
        return merged([_of_record(read_record(path))] if path.suffix == SUFFIX else _read_file(path))
    root = path / ".gpuemu" if (path / ".gpuemu").is_dir() else path
    records = sorted(Store(root).listing().records, key=lambda record: record.case.seed)
    kernels = _read_file(root / NAME) if (root / NAME).exists() else []
    kernels += [_of_record(record) for record in records if record.origin == "live"]
    if not kernels:
        raise UsageError(
            f"{path} has no {NAME} and no live failures; live checks write them into their store"
        )
    return merged(kernels)


def merged(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Without repeats, and within the limits. The order does not depend on who wrote first."""
    found: dict[Kernel, dict[str, Call]] = {}
    for kernel in kernels:
        if (key := replace(kernel, calls=())) in found or len(found) < MOST_KERNELS:
            found.setdefault(key, {}).update((repr(call), call) for call in kernel.calls)
    room = min(MOST_PER_KERNEL, MOST_CALLS // max(1, len(found)))
    return [replace(key, calls=_varied(found[key].values(), room)) for key in sorted(found, key=repr)]


def _varied(calls: Iterable[Call], room: int) -> tuple[Call, ...]:
    """Batch sizes must not crowd out a width or a dtype: the commonest form loses a size that is near another."""
    forms: dict[str, list[Call]] = {}
    for call in sorted(calls, key=lambda call: (_elements(call), repr(call))):
        arrays = call.arrays.values()
        form = [(each.dtype, len(each.shape), each.shape[-1:], _order(each)) for each in arrays]
        forms.setdefault(repr(form), []).append(call)
    groups = list(forms.values())
    for _ in range(sum(map(len, groups)) - room):
        alike = max(groups, key=len)
        if len(alike) > 1:
            del alike[_most_crowded(alike)]
        else:
            del groups[_most_crowded([group[0] for group in groups])]
    return tuple(call for group in groups for call in group)


def _most_crowded(calls: Sequence[Call]) -> int:
    """Never the largest, nor the smallest while there is another."""
    sizes = [_elements(call) + 1 for call in calls]
    return min(range(1, len(calls) - 1), key=lambda at: sizes[at + 1] / sizes[at - 1], default=0)


def _elements(call: Call) -> int:
    return sum(math.prod(array.shape) for array in call.arrays.values())


def _order(array: Array) -> list[int]:
    strides = array.strides or ()
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _read_file(path: Path) -> list[Kernel]:
    data = read_json(path)
    if not (isinstance(data, dict) and "kernels" in data) or "kind" in data:
        raise UsageError(f"{path} holds no recorded shapes; live checks write them to {NAME} in their store")
    return list(parse_document(_Document, data, path, FORMAT).kernels)


def _of_record(record: Record) -> Kernel:
    header, case = record.header, record.case
    arrays = {
        name: Array(shape, case.dtype, at.strides if at and at.shape == shape else None)
        for name, shape in case.shapes.items()
        for at in [record.placements.get(name)]
    }
    call = Call(arrays, {name: size for name, size in case.sizes.items() if name in case.scalars})
    return Kernel(header.kernel, (call,), header.target, header.op.partition("(")[0], header.signature)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees it when its holder dies. One that has merely stopped must not stop this process too."""
    if os.name != "posix":
        yield
        return
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked process may hold the file open.
