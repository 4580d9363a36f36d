"""Giving a twin what else the kernel could see: its tensors' strides, the memory they share, and the grad mode.

Whether `contiguous` and `reshape` copy, and so where a write lands, depends on these.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from gpuemu_core.sdk.kernels import Function, Layout
from gpuemu_torch.arrays import without_repeats
from gpuemu_torch.snapshots import is_on_host

# How much more memory than their elements tensors may span before their gaps are closed up.
_SPARSEST = 8


class AsCalled:
    def __init__(self, twin: Function, arrays: Mapping[str, Any]) -> None:
        self._twin, self._grad = twin, torch.is_grad_enabled()
        tensors = [array for array in arrays.values() if isinstance(array, torch.Tensor)]
        self._is_emulated = any(tensor.is_cuda and is_on_host(tensor) for tensor in tensors)
        storages: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
        for name, array in arrays.items():
            if isinstance(array, torch.Tensor) and array.numel():
                storages[array.untyped_storage()._cdata][name] = array
        self._groups = [group for tensors in storages.values() for group in _groups(tensors)]
        self.sharing = {name for group in self._groups if len(group) > 1 for name in group}

    def __call__(self, arrays: Mapping[str, Any]) -> Any:
        # An excerpt of a large call has other shapes, and is left dense.
        groups = [group for group in self._groups if all(arrays[n].shape == group[n].shape for n in group)]
        placed = {name: view for group in groups for name, view in _views(group, arrays).items()}
        with torch.set_grad_enabled(self._grad), _cuda_autocast() if self._is_emulated else nullcontext():
            result = self._twin({**arrays, **placed})
        for name, view in placed.items():
            if view.shape == arrays[name].shape:
                arrays[name].copy_(view)  # It may have been written to.
        return result


@contextmanager
def _cuda_autocast() -> Iterator[None]:
    """With no GPU, torch ignores a request for CUDA autocast, which the emulated call obeyed."""
    thread, original = threading.current_thread(), torch.autocast.__init__

    def initialise(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any
    ) -> None:
        is_forced = device_type == "cuda" and threading.current_thread() is thread
        original(self, device_type, dtype, enabled and not is_forced, *rest, **more)
        self._enabled = enabled if is_forced else self._enabled

    with mock.patch.object(torch.autocast, "__init__", initialise):
        yield


def _groups(tensors: Mapping[str, Any]) -> list[dict[str, Layout]]:
    """Tensors of one storage stay together if they can. One that is dense and alone needs no placing."""
    start = min(tensor.storage_offset() for tensor in tensors.values())
    places = {n: Layout(tuple(t.shape), t.stride(), t.storage_offset() - start) for n, t in tensors.items()}
    span = max(place.extent for place in places.values())
    is_compact = span <= _SPARSEST * sum(tensor.numel() for tensor in tensors.values())
    can_share = len({tensor.dtype for tensor in tensors.values()}) == 1 and is_compact
    if len(tensors) > 1 and can_share and not any(map(_overlaps, places.values())):
        return [places]
    return [
        {name: replace(place, offset=0) if can_share else _closed_up(place)}
        for name, place in places.items()
        if not tensors[name].is_contiguous() and not _overlaps(place)
    ]


def _views(group: Mapping[str, Layout], arrays: Mapping[str, Any]) -> dict[str, Any]:
    memory = arrays[next(iter(group))].new_zeros(max(place.extent for place in group.values()))
    views = {}
    for name, place in group.items():
        view = views[name] = torch.ops.aten._reshape_alias(memory[place.offset :], place.shape, place.strides)
        distinct = without_repeats(place.strides)
        view[distinct].copy_(arrays[name][distinct])
    return views


def _closed_up(place: Layout) -> Layout:
    """The same order of axes, and a small gap wherever there was one."""
    strides, was, now = list(place.strides), 1, 1
    for axis in _moving_axes(place):
        strides[axis] = now + (place.strides[axis] != was)
        was, now = place.strides[axis] * place.shape[axis], strides[axis] * place.shape[axis]
    return Layout(place.shape, tuple(strides), 0)


def _overlaps(place: Layout) -> bool:
    """As the windows of `unfold` do."""
    reach = 0
    for axis in _moving_axes(place):
        if place.strides[axis] <= reach:
            return True
        reach += (place.shape[axis] - 1) * place.strides[axis]
    return False


def _moving_axes(place: Layout) -> list[int]:
    """From the fastest."""
    moving = [axis for axis, size in enumerate(place.shape) if size > 1 and place.strides[axis]]
    return sorted(moving, key=place.strides.__getitem__)
