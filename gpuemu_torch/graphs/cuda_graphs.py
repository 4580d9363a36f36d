"""Tapping code that runs as a CUDA graph, whose replay runs no Python.

A sampled call launches the same kernels once more beforehand, uncaptured, on copies. The program gets the replay's
results. If those are the same to the bit, what the tap saw is what the replay computed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._prims_common import clone_preserve_strides

from gpuemu_torch.graphs import taps
from gpuemu_torch.snapshots import is_on_host

Boxed = Callable[[list[Any]], Sequence[Any]]

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tappable(cudagraphify: Callable[..., Boxed], _: object, args: Any, kwargs: Any) -> Boxed:
    """Goes round Inductor's `cudagraphify`."""
    kernels: Boxed = args[0]
    replay = cudagraphify(*args, **kwargs)
    written, device = set(kwargs.get("mutated_input_idxs", ())), kwargs.get("device_index")

    def run(inputs: list[Any]) -> Sequence[Any]:
        tap = taps.current()
        # Without a run of its own, a tap still sees the warm-up, which is not captured.
        if tap is None or not tap.may_run_twice or torch.cuda.is_current_stream_capturing():
            return replay(inputs)

        def uncaptured() -> Sequence[Any]:
            with tap.timed(), _same_random_numbers(device):
                return kernels(_copies(inputs, written, tap.weights))

        try:
            seen = uncaptured()
            with taps.tapping(None):
                is_steady = not tap.doubts_replays or _are_same(seen, uncaptured())
        except torch.OutOfMemoryError:
            tap.lose("no room on the GPU")
            seen = None
        with taps.tapping(None):
            results = replay(inputs)
        with tap.timed():
            if seen is not None and not (is_steady and _are_same(seen, results)):
                tap.note_difference(is_steady=is_steady)
        return results

    return run


def _copies(inputs: Sequence[Any], written: Collection[int], weights: Collection[int]) -> list[Any]:
    """Compiled code may overwrite any input but a weight."""
    copied = [
        at
        for at, each in enumerate(inputs)
        if isinstance(each, torch.Tensor) and (at in written or each.untyped_storage()._cdata not in weights)
    ]
    on_gpu = [inputs[at] for at in copied if not is_on_host(inputs[at])]
    if on_gpu:
        device = on_gpu[0].device
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        needed = sum(each.numel() * each.element_size() for each in on_gpu)
        if 2 * needed > spare + torch.cuda.mem_get_info(device)[0]:
            raise torch.OutOfMemoryError
    with torch.no_grad():
        return [clone_preserve_strides(each) if at in copied else each for at, each in enumerate(inputs)]


@contextlib.contextmanager
def _same_random_numbers(device: int | None) -> Iterator[None]:
    with torch.random.fork_rng([torch.cuda.current_device() if device is None else device]):
        yield


def _are_same(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    def bits(tensor: Any) -> Any:
        return tensor.detach().view(_SAME_WIDTH.get(tensor.element_size(), tensor.dtype))

    pairs = [pair for pair in zip(ones, others, strict=True) if isinstance(pair[0], torch.Tensor)]
    # Integers beside attention's results are its generator's state, which a capture holds in another form.
    return all(
        torch.equal(bits(one), bits(other))
        for one, other in pairs
        if one.device == other.device and (one.is_floating_point() or one.numel() > 2)
    )
