"""Arrays as other programs save them: safetensors, .npy, .npz and raw bytes. Nothing is unpickled."""

from __future__ import annotations

import io
import math
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.op import MAX_ELEMENTS
from gpuemu_core.store import tensors

MAX_BYTES = 8 * MAX_ELEMENTS + (1 << 20)
UNNAMED = ""  # the key of a .npy file's only array
_NPY, _ZIP = npy.MAGIC_PREFIX, b"PK\x03\x04"
_MAX_AXES = 32
_MAX_MEMBERS = 256
# What numpy writes for float8_e5m2, and cannot read back.
_E5M2 = re.compile(rb"(?<='descr': ')[<|]f1(?=')")


def read_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file")
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def decode(data: bytes, source: object, limit: int = MAX_BYTES) -> dict[str, np.ndarray]:
    """The arrays by name, whichever of the formats this is. `limit` bounds what an archive unpacks to."""
    if not data:
        raise UsageError(f"{source} is empty")
    if data.startswith(_NPY):
        return {UNNAMED: _decode_npy(data, source)}
    if data.startswith(_ZIP):
        return _decode_npz(data, source, limit)
    try:
        return tensors.decode(data, source)
    except UsageError:
        raise
    except ValueError as error:  # a shape that safetensors allows and numpy does not
        raise UsageError(f"{source} is damaged: {error}") from None


def decode_raw(data: bytes, source: object, shape: Sequence[int] | None, dtype: str) -> np.ndarray:
    """Little-endian elements in C order, with no header."""
    if shape is None:
        raise UsageError(f"{source}: the op does not fix this shape, so save it as safetensors or .npy")
    kind = dtypes.to_numpy(dtype)
    if len(data) != (needed := math.prod(shape) * kind.itemsize):
        raise UsageError(f"{source} has {len(data)} bytes, but {dtype}{list(shape)} takes {needed}")
    return np.frombuffer(data, kind).reshape(shape)


def encode_npy(values: np.ndarray) -> bytes:
    """The types that .npy lacks go as unsigned integers of the same bits, which every reader takes."""
    standard = values.dtype.name != "bfloat16" and not values.dtype.name.startswith("float8")
    file = io.BytesIO()
    np.save(file, np.asarray(values if standard else dtypes.bits(values), order="C"), allow_pickle=False)
    return file.getvalue()


def as_meant(values: np.ndarray, allowed: Sequence[str], label: str) -> np.ndarray:
    """The array in an allowed dtype, if it holds one's bits or exactly its values; else as it is."""
    if values.dtype.name in allowed:
        return values
    floats = [dtypes.to_numpy(name) for name in allowed if dtypes.is_float(name)]
    if is_raw(values):
        fitting = [kind for kind in floats if kind.itemsize == values.itemsize]
        if fitting:
            return values.view(fitting[0])
        if values.dtype.kind == "V":
            wanted = " or ".join(allowed)
            raise UsageError(f"{label} holds raw {8 * values.itemsize}-bit elements, which are not {wanted}")
        if "bool" in allowed and values.itemsize == 1 and dtypes.bits(values).max(initial=0) <= 1:
            return values.astype(bool)
        return values
    return next((narrow for kind in floats if (narrow := exactly(values, kind)) is not None), values)


def is_raw(values: np.ndarray) -> bool:
    """Whether these could be the bits of a half or fp8 type."""
    return values.itemsize <= 2 and values.dtype.kind in "iuV" and not dtypes.is_float(values.dtype)


def exactly(values: np.ndarray, kind: np.dtype[Any]) -> np.ndarray | None:
    """Floats in a narrower type if nothing is lost, as after torch's `.float().numpy()`."""
    if not dtypes.is_float(values.dtype) or values.itemsize <= kind.itemsize:
        return None
    with np.errstate(all="ignore"):
        narrow = values.astype(kind)
        return narrow if np.array_equal(dtypes.widen(narrow), dtypes.widen(values), equal_nan=True) else None


def _decode_npy(data: bytes, source: object) -> np.ndarray:
    """numpy reads the header alone: its loader would allocate whatever size that states."""
    head, is_e5m2 = _E5M2.subn(b"|V1", data[: 2**14], count=1)
    file = io.BytesIO(head)
    readers = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, kind = readers[npy.read_magic(file)[0]](file)
    except (
        ValueError,
        SyntaxError,
        TypeError,
        LookupError,
        RecursionError,
        MemoryError,
        tokenize.TokenError,
    ):
        raise UsageError(f"{source} is truncated or damaged: its .npy header cannot be read") from None
    if kind.hasobject:
        raise UsageError(f"{source} holds pickled objects, which are never loaded; save a plain array")
    if kind.names or kind.name not in (*dtypes.NAMES, "void8", "void16") or kind.shape:
        raise UsageError(f"{source} has dtype {str(kind)[:60]!r}, which is not a type of real number")
    if len(shape) > _MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise UsageError(f"{source} is damaged: its shape is not a short list of sizes")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise UsageError(f"{source} has shape {list(shape)}; the limit is {MAX_ELEMENTS:,} elements")
    needed, held = math.prod(shape) * kind.itemsize, len(data) - file.tell()
    if held != needed:
        problem = "is truncated" if held < needed else "has bytes left over"
        raise UsageError(f"{source} {problem}: shape {list(shape)} takes {needed} bytes, and it has {held}")
    values = np.frombuffer(data, kind, offset=file.tell()).reshape(shape, order="F" if fortran else "C")
    native = values.astype(kind.newbyteorder("="), order="C")
    return native.view(dtypes.to_numpy("float8_e5m2")) if is_e5m2 else native


def _decode_npz(data: bytes, source: object, limit: int) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if not all(member.filename.endswith(".npy") for member in members):
                raise UsageError(
                    f"{source} is not an .npz of arrays; torch.save pickles, so use safetensors or numpy.save"
                )
            if len(members) > _MAX_MEMBERS or sum(member.file_size for member in members) > limit:
                raise UsageError(f"{source} unpacks to more than {_MAX_MEMBERS} arrays or {limit:,} bytes")
            if any(
                member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members
            ):
                raise UsageError(f"{source} is compressed in a way that numpy does not use")
            arrays = {}
            for member in members:
                with archive.open(member) as file:
                    # Asking for the stated size bounds the work, should the archive understate it.
                    content = file.read(member.file_size)
                name = member.filename.removesuffix(".npy")
                arrays[name] = _decode_npy(content, f"{name!r} in {source}")
            return arrays
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise UsageError(f"{source} is truncated or damaged ({error})") from None
