"""Which torch calls make the host wait for the current stream. tests/device/streams has a GPU's answers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import Recording, emulating
from gpuemu_device.streams.clocks import Stream, current_stream
from gpuemu_device.torch_cuda.aten import Call, names
from gpuemu_device.torch_cuda.storage import known, on_device, unobserved

# The host needs a value, a size or a status.
_ALWAYS = names(
    """_local_scalar_dense equal allclose nonzero masked_select _unique _unique2 unique_dim unique_consecutive
    unique_dim_consecutive bincount _linalg_check_errors _linalg_svd _linalg_eigh linalg_eig linalg_lstsq
    _ctc_loss linalg_matrix_exp linalg_pinv masked_scatter_backward"""
)
_READ_BY_HOST = {"masked_fill": "value", "index_fill": "value", "normal": "std"}  # if that is a tensor
_INDEXING = names("index _unsafe_index index_put _index_put_impl")
MAY_WAIT = _ALWAYS | _INDEXING | {"repeat_interleave", "histc", *_READ_BY_HOST}
_MODES = ("default", "warn", "error")
_debug = {"mode": 0}


def set_debug_mode(debug_mode: int | str) -> None:
    if debug_mode not in (*_MODES, *range(len(_MODES))):
        raise RuntimeError("invalid value of debug_mode, expected one of `default`, `warn`, `error`")
    _debug["mode"] = _MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def debug_mode() -> int:
    return _debug["mode"]


def announce(session: Recording, stream: Stream) -> None:
    """Raises if the host may not wait now. It has yet to."""
    if debug_mode() == _MODES.index("error"):
        raise RuntimeError("called a synchronizing CUDA operation")
    if debug_mode():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    session.timeline.forbid_capture(stream)
    session.timeline.require_safe()


def is_capturing() -> bool:
    session = emulating()
    return session is not None and current_stream() in session.timeline.captures


def forbid_capture(what: str) -> None:
    """torch's own check, which leaves the capture valid."""
    if is_capturing():
        raise RuntimeError(
            f"{what} during CUDA graph capture. If you need this call to be captured, please file an issue. "
            "Current cudaStreamCaptureStatus: cudaStreamCaptureStatusActive"
        )


def require_pinned(session: Recording, stream: Stream, tensor: Any = None) -> None:
    """For the host's side of a copy. None is memory that torch has yet to allocate."""
    if stream in session.timeline.captures and not is_pinned(tensor):
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. "
            "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True."
        )


def is_pinned(tensor: Any) -> bool:
    allocation = None if tensor is None else known(tensor)
    return allocation is not None and allocation.pinned


def uploads(call: Call) -> list[Any]:
    """The host's tensors that an op, other than a copy, first copies to the device."""
    if call.operator.name not in _INDEXING or _is_masked_fill(call):
        return []
    return [each for each in call.tensors[1:] if each.numel() and not on_device(each)]


def needs_values(call: Call) -> bool:
    name = call.operator.name
    if name in _INDEXING:
        return any(map(_is_mask, call.args[1])) and not _is_masked_fill(call)
    if name == "repeat_interleave":
        return call.named.get("output_size") is None
    if name == "histc":
        return bool(call.named.get("min", 0) == call.named.get("max", 0))
    if name in _READ_BY_HOST:
        value = call.named.get(_READ_BY_HOST[name])
        return isinstance(value, torch.Tensor) and on_device(value)
    return name in _ALWAYS


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_masked_fill(call: Call) -> bool:
    """torch turns `x[mask] = number` into that."""
    indices = [each for each in call.args[1] if each is not None]
    if "put" not in call.operator.name or call.named.get("accumulate") or len(indices) != 1:
        return False
    value = call.args[2]
    return _is_mask(indices[0]) and on_device(indices[0]) and value.numel() == 1 and not on_device(value)


def _one_hot(original: Callable[..., Any], /, input: Any, num_classes: int = -1) -> Any:
    """For a CPU, torch reads the least and the greatest index. For a GPU it does not, and so can be captured."""
    with unobserved():
        is_plain = isinstance(input, torch.Tensor) and on_device(input) and input.dtype == torch.int64
    if not (emulating() and is_plain and num_classes > 0):
        return original(input, num_classes)
    return input.new_zeros((*input.shape, num_classes)).scatter_(-1, input.unsqueeze(-1), 1)


def patches() -> list[Patch]:
    return [around(torch.nn.functional, "one_hot", _one_hot)]
