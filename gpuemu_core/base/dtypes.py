"""Element types, by name, with the numbers that the oracle needs."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

import numpy as np

from gpuemu_core.base.errors import unknown

# A seed names its dtype by position here: only ever append.
NAMES = (
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "bool",
    "uint16",
    "uint32",
    "uint64",
)
DEFAULTS = NAMES[:3]

_ALIASES = {
    "float32": "fp32 f32 float single",
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "float64": "fp64 f64 double",
    "float8_e4m3fn": "fp8 float8 e4m3 fp8e4m3 fp8_e4m3 float8_e4m3 fp8e4nv",
    "float8_e5m2": "e5m2 fp8e5m2 fp8_e5m2 fp8e5",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64 long",
    "uint8": "u8",
    "bool": "bool_ boolean",
}
_SPELLINGS = {name: name for name in NAMES} | {
    alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()
}

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

FLOAT32_UNIT = 2.0**-24
# Tensor cores truncate to 10 mantissa bits, which is twice the error of rounding.
TF32_UNIT = 2.0**-10


def canonical(dtype: object) -> str:
    """Our name for a dtype given as text in any case, or as any framework's own object."""
    text = dtype if isinstance(dtype, str) else getattr(dtype, "name", getattr(dtype, "__name__", dtype))
    spelling = str(text).strip().lower().rpartition(".")[2]
    if spelling not in _SPELLINGS:
        raise unknown("dtype", text, [*NAMES, "fp32", "fp16", "bf16", "fp8", "half"])
    return _SPELLINGS[spelling]


def canonical_precision(precision: object) -> str:
    """A working precision: "tf32" or a float dtype."""
    if str(precision).strip().lower() == "tf32":
        return "tf32"
    name = canonical(precision)
    if not is_float(name):
        raise unknown("precision", precision, ["tf32", *filter(is_float, NAMES)])
    return name


@functools.cache
def to_numpy(name: str) -> np.dtype[Any]:
    scalar_type: type[np.generic] = getattr(np, name, None) or getattr(_ml_dtypes(), name)
    return np.dtype(scalar_type)


def itemsize(name: str) -> int:
    """In bytes. A process that holds no array can learn it without loading ml_dtypes."""
    return 1 if name == "bool" else int(re.findall(r"\d+", name)[0]) // 8


@functools.cache
def is_float(dtype: str | np.dtype[Any]) -> bool:
    return "float" in name_of(dtype)


@functools.cache
def is_differentiable(dtype: str | np.dtype[Any]) -> bool:
    return is_float(dtype) and not name_of(dtype).startswith("float8")


@functools.cache
def unit(dtype: str | np.dtype[Any]) -> float:
    """The largest relative error of rounding to this type."""
    return TF32_UNIT if name_of(dtype) == "tf32" else float(_finfo(name_of(dtype)).eps) / 2


@functools.cache
def largest(dtype: str | np.dtype[Any]) -> float:
    return float(_finfo(name_of(dtype)).max)


@functools.cache
def smallest(dtype: str | np.dtype[Any]) -> float:
    return float(_finfo(name_of(dtype)).smallest_subnormal)


def round_to(values: np.ndarray, name: str) -> np.ndarray:
    """Round to a dtype. Finite values stay finite."""
    if not is_float(name) or name == "float64":
        return np.asarray(values, dtype=to_numpy(name))
    limit = largest(name)
    inside = np.asarray(values)
    if not (
        inside.size
        and inside.dtype.kind == "f"
        and -limit <= float(inside.min()) <= float(inside.max()) <= limit
    ):
        inside = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
    # Libraries disagree on whether float64 to half rounds once or twice. From float32 they agree.
    with np.errstate(invalid="ignore"):
        return inside.astype(np.float32).astype(to_numpy(name), copy=False)


def widen(values: np.ndarray) -> np.ndarray:
    """Floats as float64, anything else as it is."""
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64, copy=False) if is_float(values.dtype) else values


def bits(values: np.ndarray) -> np.ndarray:
    """A view as unsigned integers, in which NaN equals itself."""
    return values.view(_UNSIGNED[values.itemsize])


@functools.cache
def name_of(dtype: str | np.dtype[Any]) -> str:
    """numpy's own `name` is worked out anew in Python each time."""
    return dtype if isinstance(dtype, str) else dtype.name


@functools.cache
def _finfo(name: str) -> Any:
    return (np if hasattr(np, name) else _ml_dtypes()).finfo(to_numpy(name))


def _ml_dtypes() -> Any:
    # On demand: it takes longer to load than all the rest, and most commands never touch an array.
    return importlib.import_module("ml_dtypes")
