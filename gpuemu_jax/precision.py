"""How coarsely a correct JAX program may compute."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from gpuemu_core.sdk.basics import dtypes
from gpuemu_jax.interpreter.machine import equations_in

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def matmul_precision(backend: str, asked: object = None) -> str | None:
    """Unless told otherwise, JAX multiplies float32 matrices in tf32 on a GPU and in bfloat16 on a TPU."""
    spelling = str(asked or jax.config.jax_default_matmul_precision).upper()
    if "F16_" in spelling:  # An algorithm named outright, such as BF16_BF16_F32.
        return "bfloat16"
    if backend == "cpu" or re.search(r"HIGHEST|^FLOAT32|F32_F32_F32|F64", spelling):
        return None
    return "bfloat16" if backend == "tpu" else "tf32"


def products_in(jaxpr: Any, backend: str) -> str | None:
    """The coarsest format of the program's float32 products. One that has none gets no allowance for them."""
    return _coarsest(
        matmul_precision(backend, equation.params["precision"])
        for equation in equations_in(jaxpr)
        if equation.primitive.name in _PRODUCTS and any(x.aval.dtype == np.float32 for x in equation.invars)
    )


def products_of(call: Callable[[], object], backend: str) -> str | None:
    """As `products_in`, for code that may not be traceable, and then may do anything."""
    if backend == "cpu":
        return None
    try:
        return products_in(jax.make_jaxpr(call)(), backend)
    except (TypeError, IndexError):
        return matmul_precision(backend)


def narrowest_in(jaxpr: Any, backend: str) -> str | None:
    """The narrowest format that the program computes anything in."""
    types = {getattr(x.aval, "dtype", None) for equation in equations_in(jaxpr) for x in equation.outvars}
    names = [dtype.name for dtype in types if isinstance(dtype, np.dtype) and dtype.name in dtypes.DEFAULTS]
    return _coarsest([*names, products_in(jaxpr, backend)])


def _coarsest(formats: Iterable[str | None]) -> str | None:
    return max(filter(None, formats), key=dtypes.unit, default=None)
