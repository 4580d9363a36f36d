"""A short way for `torch.empty` and its like, which nearly every wrapper calls, when nothing need follow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuemu_device.recording import Recording
from gpuemu_device.torch_cuda import definedness, ordering
from gpuemu_device.torch_cuda.modes import DISPATCH_MODES, is_tracing
from gpuemu_device.torch_cuda.overrides import is_overridden
from gpuemu_device.torch_cuda.storage import on_device, place, unobserved

_OPERATORS = {
    torch.empty: torch.ops.aten.empty.memory_format,
    torch.empty_like: torch.ops.aten.empty_like.default,
    torch.Tensor.new_empty: torch.ops.aten.new_empty.default,
}


def is_plain(session: Recording, func: Any, given: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Not in a block, whose ops may be taped; nor where a stream, a graph, a sample or a library has a say."""
    if func not in _OPERATORS or session.request.spans != "case" or session.request.sample or "out" in kwargs:
        return False
    if DISPATCH_MODES.depth() != 1 or is_tracing() or is_overridden(_OPERATORS[func]):
        return False
    # A size may be given as a tensor, whose value the host would have to wait for.
    is_sized_plainly = len(given) == (func is not torch.empty)
    return (
        is_sized_plainly
        and all(type(each) is torch.Tensor for each in given)
        and ordering.has_one_stream(session)
    )


def allocate(session: Recording, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with torch._C._DisableTorchDispatch():
        result = func(*args, **kwargs)
    with unobserved():
        place(result)
        if on_device(result):
            definedness.poison(session, result)
    return result
