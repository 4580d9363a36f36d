"""Matrix products of 8-bit operands with float scales."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuemu_core.model.op import Op
from gpuemu_core.model.structured_values import Quantised, Scales
from gpuemu_core.ops.define import Array, builtin

_BLOCK = 128
_FORMATS = {"int8": "int8", "fp8": "float8_e4m3fn | float8_e5m2"}
_OUTPUT = "[M, N]: float16 | bfloat16 | float32"


def _scaled_matmul(a: Array, b: Array, scale_a: Array, scale_b: Array, bias: Array) -> Array:
    # Scaled first, as a kernel may: whole numbers that cancel exactly then earn a budget too.
    product = (a * scale_a) @ (b * scale_b)
    return product if bias is None else product + bias


def _block_matmul(a: Array, b: Array, scale_a: Array, scale_b: Array) -> Array:
    rows, depth = np.arange(len(b)) // _BLOCK, np.arange(b.shape[1]) // _BLOCK
    return (a * scale_a[:, depth]) @ (b * scale_b[rows][:, depth]).T


def _define(name: str, inputs: str, reference: Any, summary: str, **options: Any) -> Op:
    return builtin(
        name,
        f"{inputs} -> {_OUTPUT}",
        reference,
        None,
        summary,
        cost="M * N * K // 16 + 4 * (M + N) * K",
        domains={"a": Quantised(), "b": Quantised(), "scale_a": Scales(), "scale_b": Scales()},
        # Hopper's tensor cores sum fp8 products in about 14 bits, which no IR shows.
        precision="bfloat16" if name.startswith("fp8") else None,
        **options,
    )


def _scaled(kind: str, suffix: str, of_a: str, of_b: str, summary: str) -> Op:
    operands = f"a[M, K]: {_FORMATS[kind]}, b[K, N]: {_FORMATS[kind]}"
    return _define(
        f"{kind}_scaled_matmul{suffix}",
        f"{operands}, scale_a[{of_a}]: float32, scale_b[{of_b}]: float32, bias[N] = None",
        _scaled_matmul,
        f"(a @ b)·scale_a·scale_b + bias, {summary}",
    )


OPS = (
    *(_scaled(kind, "", "M, 1", "1, N", "with a scale for each row and column") for kind in _FORMATS),
    *(_scaled(kind, "_per_tensor", "1", "1", "with one scale for each operand") for kind in _FORMATS),
    _define(
        "fp8_block_matmul",
        f"a[M, K]: {_FORMATS['fp8']}, b[N, K]: {_FORMATS['fp8']}, scale_a[M, cdiv(K, {_BLOCK})]: float32,"
        f" scale_b[cdiv(N, {_BLOCK}), cdiv(K, {_BLOCK})]: float32",
        _block_matmul,
        f"a @ bᵀ with a scale for each 1×{_BLOCK} tile of a and {_BLOCK}×{_BLOCK} tile of b",
        dims={"K": [_BLOCK * count for count in (1, 2, 3, 5, 8)]},
    ),
)
