"""Copying a live tensor without waiting for its GPU, and without disturbing a CUDA graph capture."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import SUSPENDED, Fetch, Selection

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CAPTURE_MODE_RELAXED = 2
# The worker uses a GPU only while this much of it is free, which is many times what it takes.
_ROOM = 1 << 30


def is_on_host(tensor: Any) -> bool:
    """True too of an emulated "cuda" tensor."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.CPU))


def snapshot(tensor: Any, selection: Selection) -> Fetch:
    dtype = dtypes.to_numpy(dtypes.canonical(tensor.dtype))
    with unobserved():
        # As integers: numpy has no bfloat16 of torch's, and torch cannot index every format.
        bits = tensor.detach().resolve_neg().view(_SAME_WIDTH[dtype.itemsize])
        if not is_on_host(bits) and bits.is_cuda:
            return _from_gpu(bits, selection, dtype)
        selected = _select(bits, selection).cpu()
        # Memory that numpy has seen can never be resized again, so it must not be the program's.
        private = (
            selected.contiguous() if selection else selected.clone(memory_format=torch.contiguous_format)
        )
        copied = private.numpy().view(dtype)
    return lambda: copied


def _from_gpu(bits: Any, selection: Selection, dtype: np.dtype[Any]) -> Fetch:
    if SUSPENDED.get():  # The worker can wait.
        with aside(bits):
            copied = _select(bits, selection).cpu().contiguous().numpy().view(dtype)
        return lambda: copied
    # A stream of our own: freeing pinned memory records an event on each stream that used it, and by then the
    # caller's may be capturing.
    side, current = _side_stream(bits.device, "copies"), torch.cuda.current_stream(bits.device)
    with _ignoring_captures(), torch.cuda.stream(side):
        side.wait_stream(current)
        selected = _select(bits, selection)
        pinned = torch.empty(selected.shape, dtype=selected.dtype, device="cpu", pin_memory=True)
        held = [pinned.copy_(selected, non_blocking=True), torch.cuda.Event(blocking=True)]
        held[1].record(side)
        current.wait_event(held[1])
    device = bits.device

    @functools.cache
    def fetch() -> np.ndarray:
        with _ignoring_captures(), torch.cuda.device(device):
            held.pop().synchronize()
            return np.array(held.pop().numpy()).view(dtype)

    return fetch


def _select(bits: Any, selection: Selection) -> Any:
    if not selection:
        return bits
    depth = max(selection) + 1
    grids = np.ix_(*(selection.get(axis, range(bits.shape[axis])) for axis in range(depth)))
    indices = [torch.from_numpy(grid) for grid in grids]
    if not is_on_host(bits):
        pins = bits.is_cuda and not SUSPENDED.get()
        indices = [(i.pin_memory() if pins else i).to(bits.device, non_blocking=True) for i in indices]
    return bits[tuple(indices)]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """The caller's modes, such as selective checkpointing's, count operations."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def aside(tensor: Any) -> contextlib.AbstractContextManager[None]:
    return on_gpu(tensor.device) if not is_on_host(tensor) and tensor.is_cuda else contextlib.nullcontext()


@contextlib.contextmanager
def on_gpu(device: Any) -> Iterator[None]:
    """For the worker's use of a GPU: on a stream that none of the program's ever waits for."""
    # Otherwise this thread would start a context on the first GPU, which may be another process's.
    torch.cuda.set_device(device)
    with _ignoring_captures(), torch.cuda.stream(_side_stream(device, "references")):
        yield


def has_room(device: Any) -> bool:
    """Asks the driver: an allocation that fails makes torch free the program's cache, and wait for the GPU."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
    return bool(min(free, allowed) > _ROOM)


@functools.cache
def _side_stream(device: Any, purpose: str) -> Any:
    # Streams come from a small pool for each priority, and captures use the ordinary one.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _ignoring_captures() -> Iterator[None]:
    """By default, waiting for an event or pinning memory on any thread ruins a capture on another."""
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _capture_mode_exchange() -> Any:
    if torch.version.hip:
        return ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
