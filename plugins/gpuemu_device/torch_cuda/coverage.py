"""Whether sampled launches would have reached all of a tensor that is too large to look through."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_core.sdk.kernels import SHORT_GRID
from gpuemu_device.buffers import DEFINED, UNWRITTEN
from gpuemu_device.pages import share_read
from gpuemu_device.recording import Recording
from gpuemu_device.torch_cuda.storage import known, view_of

# Blocks that share their work unevenly stay above this: the first, last and middle ones are all in a sample.
_TOO_LITTLE = 0.5


def require_covered(session: Recording, tensor: Any) -> None:
    allocation = known(tensor)
    if allocation is None or allocation.buffer.defined or not tensor.numel():
        return
    view, buffer = view_of(tensor), allocation.buffer
    last = view.offset + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    ends = [int(replace(view, offset=at, shape=(), strides=()).states()) for at in (view.offset, last)]
    history, details = allocation.history()
    share = buffer.projected / (tensor.numel() * view.itemsize) if buffer.projected is not None else 1.0
    if UNWRITTEN in ends:  # After a launch that left blocks out, nothing has this state.
        text = f"the {'first' if ends[0] == UNWRITTEN else 'last'} element of the result was never written"
    elif share >= _TOO_LITTLE:
        return
    else:
        text = f"{SHORT_GRID} writes only {share:.0%} of the result"
        if ends == [DEFINED, DEFINED]:
            raise session.found(Unsupported(text))
    # Not through `found`, which takes an unwritten element of a sample for one that was skipped.
    session.raised.append(fault := KernelFault("unwritten", text + history, details))
    raise fault


def require_read(session: Recording, name: str, tensor: Any) -> None:
    allocation = known(tensor)
    if allocation and 0 < (share := share_read(allocation.buffer)) < _TOO_LITTLE:
        raise session.found(Unsupported(f"{SHORT_GRID} reads only {share:.0%} of {name}"))
