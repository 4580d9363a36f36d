"""The numbers in `arith.constant`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from gpuemu_device.formats import FLOATS, numpy_dtype
from gpuemu_triton.ir.model import Op, Type


def storage_dtype(type: Type) -> np.dtype[Any]:
    return numpy_dtype(FLOATS[type.element].dtype if type.is_float else f"int{type.itemsize * 8}")


def constant_value(op: Op) -> np.ndarray:
    """The constant in its own dtype: with no dimensions if all its elements are the same."""
    type = op.result.type
    dtype = storage_dtype(type)
    text = op.attributes["value"].split(" : ")[0].removeprefix("dense<").removesuffix(">")
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype).reshape(type.shape)
    numbers = np.array([_number(item, type, dtype) for item in re.findall(r"[^\[\], ]+", text)], dtype)
    return numbers.reshape(type.shape if text.startswith("[") else ())


def _number(text: str, type: Type, dtype: np.dtype[Any]) -> Any:
    if text in ("true", "false"):
        return text == "true"
    if type.is_float and not text.startswith("0x"):
        return float(text)
    return np.array(int(text, 0) % (1 << type.bits), f"u{dtype.itemsize}").view(dtype)
