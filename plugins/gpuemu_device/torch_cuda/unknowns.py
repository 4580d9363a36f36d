"""Following the values that a sampled session did not compute through torch ops of ordinary size.

`definedness` calls an element defined unless a probe shows otherwise. Here the doubt goes the other way.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpuemu_device.buffers import DEFINED, TAINTED
from gpuemu_device.recording import Recording
from gpuemu_device.torch_cuda import definedness
from gpuemu_device.torch_cuda.aten import PADS, POOLS, Call, Effect, names
from gpuemu_device.torch_cuda.storage import allocation_of, known, view_of

_REARRANGING = PADS | names(
    """cat stack index index_select gather embedding flip roll repeat constant_pad_nd tril triu im2col
    pixel_shuffle slice_scatter select_scatter split_with_sizes_copy unbind_copy"""
)
# A NaN in any term makes a NaN of the result.
_SPREADING_NAN = POOLS | names(
    """convolution mm addmm bmm baddbmm mv dot sum mean prod var std var_mean std_mean logsumexp amax amin max
    min cumsum cumprod _softmax _safe_softmax _log_softmax native_layer_norm native_group_norm
    native_batch_norm hardswish _prelu_kernel glu linalg_vector_norm"""
)


def mask_of(tensor: Any) -> np.ndarray | None:
    """Which elements are not known; None if all are."""
    allocation = known(tensor)
    if allocation is None or allocation.buffer.defined:
        return None
    mask = np.asarray(view_of(tensor).states() != DEFINED)
    return mask if mask.any() else None


def run_and_follow(session: Recording, call: Call) -> tuple[Any, list[Any]] | None:
    """As in `definedness`. None, with nothing run, if there is no telling what the unknown values reach."""
    doubtful = [(each, mask) for each in call.read if session.lost and (mask := mask_of(each)) is not None]
    if not doubtful:
        return definedness.run_and_follow(session, call)
    name = call.operator.name
    floats = all(each.is_floating_point() for each, _ in doubtful)
    if call.operator.random or any(each.is_complex() for each in call.tensors):
        return None
    if call.effect is Effect.COPY or (call.operator.elementwise and (floats or call.effect is Effect.MOVE)):
        result = call.run()
        written = call.written(result)
        masks: list[Any] = [functools.reduce(np.logical_or, (mask for _, mask in doubtful))] * len(written)
    elif name in _REARRANGING and (floats or name in ("cat", "stack")) and not call.mutated:
        other = call.written(_run_with(call, doubtful, 0))
        result = _run_with(call, doubtful, 1)
        written = call.written(result)
        masks = [_bits(first) != _bits(second) for first, second in zip(written, other, strict=True)]
    elif name in _SPREADING_NAN and floats and call.named.get("ord") != 0:
        result = _run_with(call, doubtful, np.nan)
        written = call.written(result)
        masks = [each.isnan().numpy() if each.is_floating_point() else np.True_ for each in written]
    else:
        return None
    for tensor, mask in zip(written, masks, strict=True):
        allocation_of(tensor).poisoned = False
        if not tensor.is_complex():
            view_of(tensor).set_states(mask * np.uint8(TAINTED))
        else:
            allocation_of(tensor).buffer.forget()
    return result, written


def _run_with(call: Call, doubtful: list[tuple[Any, np.ndarray]], stand_in: float) -> Any:
    """The stand-in goes into the arguments themselves, where nothing of value is lost."""
    for tensor, mask in doubtful:
        allocation_of(tensor).poisoned = False
        view_of(tensor).values()[mask] = stand_in
    return call.run()


def _bits(tensor: Any) -> np.ndarray:
    return view_of(tensor).values().view(f"u{tensor.element_size()}")
