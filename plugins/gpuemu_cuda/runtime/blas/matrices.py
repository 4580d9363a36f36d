"""Products and sums of matrices. They are stored by columns."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_cuda.runtime.blas.operands import Array, Operation, Values, operation, require
from gpuemu_cuda.runtime.calls import Failure
from gpuemu_cuda.runtime.exports import Int, Long, exports
from gpuemu_device.formats import numpy_dtype

_DATA_TYPES = {0: "float32", 1: "float64", 2: "float16", 3: "int8", 10: "int32", 14: "bfloat16"}
# By cublasComputeType_t, or in older code cudaDataType: the sums' type, and what float32 operands become.
_COMPUTE_TYPES = {
    **dict.fromkeys((2, 64, 65), ("float16", "")),
    **dict.fromkeys((0, 68, 69), ("float32", "")),
    **dict.fromkeys((1, 70, 71), ("float64", "")),
    **dict.fromkeys((10, 72, 73), ("int32", "")),
    74: ("float32", "float16"),
    75: ("float32", "bfloat16"),
    77: ("float32", "tf32"),
}
_PEDANTIC = (65, 69, 71, 73)
_MATH_MODES = {1: "float16", 3: "tf32"}
# The types of the sums, of A and B, and of C that go together.
_COMBINATIONS = {
    *((dtype, dtype, dtype) for dtype in ("float16", "float32", "float64")),
    *(("float32", dtype, dtype) for dtype in ("float16", "bfloat16")),
    *(("float32", dtype, "float32") for dtype in ("float16", "bfloat16", "int8")),
    ("int32", "int8", "int32"),
}
_TENSOR_CORE_DEPTH = 16  # terms that are added before a half sum is rounded


def matrix(
    name: str, address: int, dtype: str, rows: int, columns: int, leading: int, turn: int = 0
) -> Array:
    """`rows` and `columns` are those after the transposition that `turn` asks for."""
    require(0 <= turn <= 2, f"{turn} is no operation for {name}")
    require(min(rows, columns) >= 0, f"{name} is {rows} x {columns}")
    stored = max(1, columns if turn else rows)
    require(leading >= stored, f"ld{name.lower()} is {leading}, and must be at least {stored}")
    return Array(name, address, dtype, (rows, columns), (leading, 1) if turn else (1, leading))


@dataclass(frozen=True)
class Precision:
    sums: str
    operands: str = ""


def multiply_into(
    work: Operation, precision: Precision, alpha: Any, a: Array, b: Array, beta: Any, c: Array
) -> None:
    """C = alpha A B + beta C. What is multiplied by zero is not read."""
    if work.skips(math.prod(c.shape) * a.shape[1], (a, b) if alpha != 0 and a.shape[1] else (), c):
        return
    wide = numpy_dtype("float32" if precision.sums == "float16" else precision.sums)
    data = np.zeros(c.shape, wide)
    undefined: Any = np.zeros((1, 1), bool)
    if alpha != 0 and a.shape[1]:
        left, right = work.read(a), work.read(b)
        data = wide.type(alpha) * _product(work, precision, left.data, right.data, wide)
        undefined = left.undefined.any(axis=1, keepdims=True) | right.undefined.any(axis=0, keepdims=True)
    if beta != 0:
        old = work.read(c)
        data, undefined = data + wide.type(beta) * old.data.astype(wide), undefined | old.undefined
    work.write(c, Values(data, undefined))


def _product(work: Operation, precision: Precision, a: np.ndarray, b: np.ndarray, wide: Any) -> np.ndarray:
    if precision.operands and a.dtype == np.float32:
        work.narrow("dot_operand", precision.operands)
        a, b = _rounded(a, precision.operands), _rounded(b, precision.operands)
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    if precision.sums != "float16":
        return np.asarray(a @ b)
    work.narrow("accumulator", "float16")
    total = np.zeros((len(a), b.shape[1]), np.float16)
    for start in range(0, len(b), _TENSOR_CORE_DEPTH):
        terms = slice(start, start + _TENSOR_CORE_DEPTH)
        total = (total + a[:, terms] @ b[terms]).astype(np.float16)
    return total.astype(wide)


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != "tf32":
        return values.astype(numpy_dtype(dtype))
    bits = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(values), bits.view(np.float32), values)


def _precision(work: Operation, sums: str, operands: str = "") -> Precision:
    operands = operands or _MATH_MODES.get(work.handle.math_mode % 16, "")
    lacking = operands in ("tf32", "bfloat16") and work.call.visit.arch.capability < 80
    return Precision(sums, "" if lacking else operands)


def _mixed(work: Operation, compute: int, *types: int) -> tuple[Precision, str, str]:
    """Also the types of A and B, and of C."""
    if compute not in _COMPUTE_TYPES or not all(each in _DATA_TYPES for each in types):
        raise Unsupported(
            f"{work.call.name} at {work.call.where}: gpuemu does not emulate its data or compute type"
        )
    sums, operands = _COMPUTE_TYPES[compute]
    a, b, c = (_DATA_TYPES[each] for each in types)
    if a != b or (sums, a, c) not in _COMBINATIONS:
        raise Failure("CUBLAS_STATUS_NOT_SUPPORTED", f"{a} times {b} cannot be summed in {sums} into {c}")
    return Precision(sums) if compute in _PEDANTIC else _precision(work, sums, operands), a, c


def _gemm(
    work: Operation,
    types: tuple[Precision, str, str],
    turns: tuple[int, int],
    sizes: tuple[int, int, int],
    scalars: tuple[int, int],
    leading: tuple[int, int, int],
    batches: Iterable[Iterable[int]],
) -> None:
    (precision, given, made), (m, n, k) = types, sizes
    shapes = (
        matrix("A", 0, given, m, k, leading[0], turns[0]),
        matrix("B", 0, given, k, n, leading[1], turns[1]),
        matrix("C", 0, made, m, n, leading[2]),
    )
    if m and n:
        alpha, beta = (
            work.scalar("alpha", scalars[0], precision.sums),
            work.scalar("beta", scalars[1], precision.sums),
        )
        for addresses in batches:
            a, b, c = (replace(shape, address=int(at)) for shape, at in zip(shapes, addresses, strict=True))
            multiply_into(work, precision, alpha, a, b, beta, c)


def _plain(work: Operation) -> tuple[Precision, str, str]:
    return _precision(work, work.dtype), work.dtype, work.dtype


def _strided(types: tuple[Precision, str, str], count: int, *operands: tuple[int, int]) -> list[list[int]]:
    require(count >= 0, f"the batch has {count} products")
    sizes = [numpy_dtype(dtype).itemsize for dtype in (types[1], types[1], types[2])]
    return [
        [address + index * stride * size for (address, stride), size in zip(operands, sizes, strict=True)]
        for index in range(count)
    ]


def _listed(work: Operation, count: int, *tables: int) -> Iterable[Iterable[int]]:
    require(count >= 0, f"the batch has {count} products")
    arrays = (
        Array(f"{name}array", at, "uint64", (count,), (1,)) for name, at in zip("ABC", tables, strict=True)
    )
    return zip(*map(work.defined, arrays), strict=True) if count else ()


# The signatures are cuBLAS's, and read best with each operand's parameters together.
# fmt: off
@exports("cublasSgemm", "cublasDgemm", "cublasHgemm", after_fault="skipped")
@operation
def gemm(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, lda: Int, b: int, ldb: Int, beta: int, c: int, ldc: Int,
) -> None:
    _gemm(work, _plain(work), (ta, tb), (m, n, k), (alpha, beta), (lda, ldb, ldc), [(a, b, c)])


@exports("cublasSgemmBatched", "cublasDgemmBatched", "cublasHgemmBatched", after_fault="skipped")
@operation
def gemm_batched(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, lda: Int, b: int, ldb: Int, beta: int, c: int, ldc: Int, count: Int,
) -> None:
    _gemm(work, _plain(work), (ta, tb), (m, n, k), (alpha, beta), (lda, ldb, ldc), _listed(work, count, a, b, c))


@exports(*(f"cublas{letter}gemmStridedBatched" for letter in "SDH"), after_fault="skipped")
@operation
def gemm_strided(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, lda: Int, sa: Long, b: int, ldb: Int, sb: Long,
    beta: int, c: int, ldc: Int, sc: Long, count: Int,
) -> None:
    batches = _strided(types := _plain(work), count, (a, sa), (b, sb), (c, sc))
    _gemm(work, types, (ta, tb), (m, n, k), (alpha, beta), (lda, ldb, ldc), batches)


@exports("cublasSgemmEx", after_fault="skipped")
@operation
def gemm_single_mixed(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, at: Int, lda: Int, b: int, bt: Int, ldb: Int, beta: int, c: int, ct: Int, ldc: Int,
) -> None:
    _gemm(work, _mixed(work, 0, at, bt, ct), (ta, tb), (m, n, k), (alpha, beta), (lda, ldb, ldc), [(a, b, c)])


@exports("cublasGemmEx", after_fault="skipped")
@operation
def gemm_mixed(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, at: Int, lda: Int, b: int, bt: Int, ldb: Int,
    beta: int, c: int, ct: Int, ldc: Int, compute: Int,
) -> None:
    types = _mixed(work, compute, at, bt, ct)
    _gemm(work, types, (ta, tb), (m, n, k), (alpha, beta), (lda, ldb, ldc), [(a, b, c)])


@exports("cublasGemmBatchedEx", after_fault="skipped")
@operation
def gemm_batched_mixed(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, at: Int, lda: Int, b: int, bt: Int, ldb: Int,
    beta: int, c: int, ct: Int, ldc: Int, count: Int, compute: Int,
) -> None:
    types = _mixed(work, compute, at, bt, ct)
    _gemm(work, types, (ta, tb), (m, n, k), (alpha, beta), (lda, ldb, ldc), _listed(work, count, a, b, c))


@exports("cublasGemmStridedBatchedEx", after_fault="skipped")
@operation
def gemm_strided_mixed(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, at: Int, lda: Int, sa: Long, b: int, bt: Int, ldb: Int, sb: Long,
    beta: int, c: int, ct: Int, ldc: Int, sc: Long, count: Int, compute: Int,
) -> None:
    batches = _strided(types := _mixed(work, compute, at, bt, ct), count, (a, sa), (b, sb), (c, sc))
    _gemm(work, types, (ta, tb), (m, n, k), (alpha, beta), (lda, ldb, ldc), batches)


@exports("cublasSgeam", "cublasDgeam", after_fault="skipped")
@operation
def geam(
    work: Operation, handle: int, ta: Int, tb: Int, m: Int, n: Int,
    alpha: int, a: int, lda: Int, beta: int, b: int, ldb: Int, c: int, ldc: Int,
) -> None:
    dtype = work.dtype
    terms = ("alpha", alpha, matrix("A", a, dtype, m, n, lda, ta)), ("beta", beta, matrix("B", b, dtype, m, n, ldb, tb))
    target = matrix("C", c, dtype, m, n, ldc)
    if m and n:
        data, undefined = np.zeros((m, n), dtype), np.zeros((1, 1), bool)
        for name, address, array in terms:
            if (factor := work.scalar(name, address, dtype)) != 0:
                require(array.address != c or array.strides == target.strides, f"C is {array.name}, laid out otherwise")
                term = work.read(array)
                data, undefined = data + factor * term.data, undefined | term.undefined
        work.write(target, Values(data, undefined))
# fmt: on
