"""Arrays in safetensors files, half and fp8 types included."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import read_bytes

MAX_FILE_BYTES = 4 << 30

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def encode(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None) -> bytes:
    dense = {name: np.array(values, order="C", copy=None) for name, values in arrays.items()}
    return safetensors.numpy.save(dense, metadata=dict(metadata) if metadata else None)


def decode(data: bytes, source: object) -> dict[str, np.ndarray]:
    try:
        entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call,unused-ignore]
    except safetensors.SafetensorError as error:
        raise _unreadable(source, error) from None
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] not in _DTYPES:
            raise UsageError(f"{source}: {name!r} has dtype {entry['dtype']}, which gpuemu does not support")
        arrays[name] = np.frombuffer(entry["data"], dtypes.to_numpy(_DTYPES[entry["dtype"]])).reshape(
            entry["shape"]
        )
    return arrays


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    return decode(read_bytes(path, MAX_FILE_BYTES), path)


def read_metadata(path: Path) -> dict[str, str]:
    """Reads only the header, which also shows whether the file is whole."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:  # type: ignore[no-untyped-call,unused-ignore]
            return dict(file.metadata() or {})
    except (safetensors.SafetensorError, OSError) as error:
        raise _unreadable(path, error) from None


def _unreadable(source: object, error: Exception) -> UsageError:
    return UsageError(f"{source} is truncated, damaged or not a safetensors file ({error})")
